"""AutoGen's MCP tools, which make a Pydantic model of each schema."""

import asyncio

import pytest
from autogen_core import CancellationToken
from autogen_ext.tools.mcp import StdioServerParams, create_mcp_server_session, mcp_server_tools

from support.users import CURRENT


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_autogen_loads_and_calls_the_tools(user, binary):
    async def talk():
        server = StdioServerParams(command=str(binary), args=["mcp"], read_timeout_seconds=60)
        async with create_mcp_server_session(server) as session:
            await session.initialize()
            tools = {tool.name: tool for tool in await mcp_server_tools(server, session)}

            async def call(name, **arguments):
                return (await tools[name].run_json(arguments, CancellationToken()))[0].text

            assert tools["install_packages"].schema["parameters"]["required"] == ["packages"]
            await call("write_file", path="a.py", content="6 * 6")
            await call("edit_file", path="a.py", old_string="* 6", new_string="* 7")
            assert await call("run_code", code="eval(open('a.py').read())", timeout=20) == "42"
            assert await call("run_code", code="echo a*", language="sh") == "a.py\n"

    asyncio.run(talk())
