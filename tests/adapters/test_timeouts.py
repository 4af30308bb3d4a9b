"""No client has a timeout of its own. They all wait at once, while the suites get under way."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from support import REPOSITORY
from support.environments import environment
from support.needs import SYSTEM_PATH
from support.server import Server, one_user

# Libraries set a default timeout, which would end every quiet wait.
START = """
import asyncio, socket, shutfast
socket.setdefaulttimeout(1)
SLOW = "sleep 35; echo woke"
"""
CLIENT = {
    "run": "print(shutfast.run(SLOW, language='sh').stdout)",
    "stream": "shutfast.Sandbox().run(SLOW, language='sh', on_stdout=print)",
    "async": "print(asyncio.run(shutfast.AsyncSandbox().run(SLOW, language='sh')).stdout)",
}
ADAPTERS = {
    "autogen": """
from autogen_core import CancellationToken, code_executor
from shutfast.autogen import ShutfastExecutor
blocks = [code_executor.CodeBlock(SLOW, "sh")]
print(asyncio.run(ShutfastExecutor().execute_code_blocks(blocks, CancellationToken())).output)
""",
    "deepagents": """
from shutfast.deepagents import ShutfastBackend
print(ShutfastBackend().execute(SLOW).output)
""",
    "praisonai": """
from shutfast.praisonai import ShutfastSandbox
print(asyncio.run(ShutfastSandbox().run_command(SLOW)).stdout)
""",
    "dbgpt": """
import shutfast.dbgpt
shutfast.dbgpt.install()
from dbgpt_sandbox.sandbox.execution_layer import LocalRuntime
from dbgpt_sandbox.sandbox.execution_layer.base import SessionConfig
session = asyncio.run(LocalRuntime().create_session("slow", SessionConfig(language="bash", timeout=60)))
print(asyncio.run(session.execute(SLOW)).output)
""",
}


@one_user
@pytest.mark.usefixtures("suites")
def test_a_long_run_meets_no_hidden_limit_in_any_client(binary, public_folder, scratch, shutfast):
    private = {"PYTHONPATH": str(REPOSITORY / "python"), "SHUTFAST_BIN": str(binary), "PATH": SYSTEM_PATH}
    private["HOME"] = str(scratch.path)
    calls = {name: (environment(name, public_folder), source, private) for name, source in ADAPTERS.items()}
    with ExitStack() as stack:
        server = stack.enter_context(Server(shutfast, scratch)).start()
        shared = private | {"SHUTFAST_URL": server.url, "SHUTFAST_TOKEN": server.client().token}
        for name, source in CLIENT.items():
            calls[f"{name}, private"] = sys.executable, source, private
            calls[f"{name}, shared"] = sys.executable, source, shared
        started = {
            name: stack.enter_context(
                subprocess.Popen(
                    [python, "-c", START + source], env=env, cwd=scratch.path, stdout=subprocess.PIPE
                )
            )
            for name, (python, source, env) in calls.items()
        }
        printed = {name: process.stdout.read().strip() for name, process in started.items()}
    assert printed == dict.fromkeys(calls, b"woke")
