"""The official client, on both transports and in both handshake modes."""

import asyncio
import base64
import os
import runpy
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from support import REPOSITORY
from support.server import one_user

REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}
# The client starts the command itself, and cannot change user.
BECOME = "import os, sys; os.setgid({0.gid}); os.setuid({0.uid}); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.fixture(params=["stdio", "http"])
def connect(request, user, binary, chart_python):
    @asynccontextmanager
    async def over_http(mode="auto"):
        async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {api.token}"}, timeout=90) as http:
            transport = streamable_http_client(f"{api.url}/mcp", http_client=http)
            async with Client(transport, mode=mode) as client:
                yield client

    if request.param == "http":
        api = request.getfixturevalue("api")
        return over_http
    words = ["-c", BECOME.format(user), str(binary), "mcp", "--python", chart_python]
    return lambda mode="auto": Client(
        StdioServerParameters(command=chart_python, args=words, cwd="/"), mode=mode
    )


def texts(result):
    return [block.text for block in result.content if block.type == "text"]


@pytest.mark.parametrize("mode", REVISIONS)
def test_the_official_client_runs_code_and_handles_files(connect, scratch, mode):
    canary, binary = scratch.canary(), base64.b64encode(b"\xff\x00").decode()

    async def talk():
        async with connect(mode) as client:

            def call(tool, **arguments):
                return client.call_tool(tool, arguments)

            assert client.protocol_version == REVISIONS[mode]
            names = [tool.name for tool in (await client.list_tools()).tools]
            assert names == [
                "run_code",
                "read_file",
                "write_file",
                "edit_file",
                "list_files",
                "install_packages",
                "delete_sandbox",
            ]

            await call("write_file", path="in/a.txt", content="六\n")
            await call("write_file", path="in/b.bin", content_base64=binary)
            listed = (await call("list_files", path="in")).structured_content["entries"]
            assert [(entry["name"], entry["size"]) for entry in listed] == [("a.txt", 4), ("b.bin", 2)]
            assert texts(await call("read_file", path="/workspace/in/a.txt")) == ["六\n"]
            assert (await call("read_file", path="in/b.bin")).content[0].resource.blob == binary

            await call("run_code", code="kept = len(open('in/a.txt').read()) * 3")
            ran = await call("run_code", code="print('said'); kept * 7")
            assert (ran.is_error, texts(ran)) == (False, ["said\n", "42"])
            assert ran.structured_content["enforcement"]["isolation"] == "full"
            outside = await call("run_code", code=f"cat {canary.path}", language="bash")
            assert (outside.is_error, texts(outside)[-1]) == (True, "exit code 1")
            assert (await call("read_file", path=str(canary.path))).is_error

            assert (await call("read_file", path="in/a.txt", sandbox="other")).is_error
            await call("delete_sandbox")
            afresh = await call("run_code", code="ls", language="sh")
            assert texts(afresh) == ["shutfast: this was the first use of a new sandbox\n"]

    asyncio.run(talk())


@one_user
def test_a_chart_comes_back_as_an_image(connect):
    async def talk():
        async with connect() as client:
            code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.savefig('chart.png')"
            return [
                await client.call_tool("run_code", {"code": code}),
                await client.call_tool("read_file", {"path": "chart.png"}),
            ]

    for result in asyncio.run(talk()):
        assert result.structured_content is None
        [image] = [block for block in result.content if block.type == "image"]
        assert image.mime_type == "image/png"
        assert base64.b64decode(image.data).startswith(b"\x89PNG")


@one_user
def test_the_model_is_told_what_went_wrong(connect):
    async def talk():
        async with connect() as client:
            for tool, arguments, cause in [
                ("run_code", {}, "`code`"),
                ("run_code", {"code": "1", "backend": "host"}, "`backend`"),
                ("run_code", {"code": "1", "language": "cobol"}, "choose one of python"),
                ("run_code", {"code": "sleep 30", "language": "sh", "timeout": 0.2}, "time limit"),
                ("run_code", {"code": "print('x' * 10**6); 1 / 0"}, "bytes are left out"),
                ("write_file", {"path": "a"}, "`content`"),
                ("list_files", {"sandbox": "x" * 129}, "128 bytes"),
            ]:
                result = await client.call_tool(tool, arguments)
                assert result.is_error
                assert cause in "".join(texts(result))
            with pytest.raises(MCPError, match="no tool"):
                await client.call_tool("format_disk", {})

    asyncio.run(talk())


def test_the_mcp_example(binary, monkeypatch, capfd):
    monkeypatch.setenv("PATH", f"{binary.parent}:{os.environ['PATH']}")
    runpy.run_path(str(REPOSITORY / "examples/mcp/call_tools.py"))
    printed = capfd.readouterr().out
    assert "North" in printed
    assert printed.endswith("isolation: full\n")
