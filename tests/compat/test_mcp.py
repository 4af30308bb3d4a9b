"""MCP's transports. Its tools are tested through the official client, in clients/test_mcp.py."""

import json
import signal
from contextlib import contextmanager

import pytest

from compat.protocols import Mcp
from support.command import REFUSED
from support.files import unique
from support.host import WAIT, read_until, wait_until
from support.server import one_user

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


class Stdio:
    def __init__(self, process):
        self.process = process
        self.send(id=0, method="initialize", params=HELLO)
        assert self.answer()["serverInfo"]["name"] == "shutfast"
        self.send(method="notifications/initialized")

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def start(self, number, script):
        call = {"name": "run_code", "arguments": {"code": script, "language": "bash"}}
        self.send(id=number, method="tools/call", params=call)

    def answer(self):
        return json.loads(read_until(self.process.stdout, b"\n"))["result"]


@pytest.fixture
def passing(scratch):
    """Where the command keeps its state."""
    return scratch.folder("t")


@pytest.fixture
def stdio(shutfast, passing):
    @contextmanager
    def start(*flags):
        with shutfast.with_env(TMPDIR=passing).spawn("mcp", *flags) as process:
            yield Stdio(process)

    return start


@one_user
@pytest.mark.parametrize("origin", ["http://example.test", "null", "{}"])
def test_a_web_page_cannot_call_mcp(api, origin):
    session = Mcp(api)
    reply = session.call("POST", *session.request("touch marker"), {"Origin": origin.format(api.url)})
    assert (reply.status, Mcp.refusal(reply)[0]) == (403, "denied")
    assert session.sh("ls") == ""


@one_user
def test_each_token_has_its_own_sandbox_names(server, api):
    Mcp(api, "default").sh("touch mine")
    assert Mcp(server.client(api.tenant), "default").sh("ls") == ""
    assert Mcp(api, "default").sh("ls") == "mine"


@one_user
def test_the_log_has_nothing_that_an_mcp_client_sent(own_server):
    session, secret = Mcp(own_server.start().client()), unique()
    assert secret in session.tool(secret).ok()["error"]["message"]
    own_server.stop()
    assert "POST /mcp" in own_server.log_file.read_text()
    assert secret not in own_server.log_file.read_text()


@one_user
def test_an_mcp_message_is_bounded(api):
    session = Mcp(api)
    for content in "x" * (16 << 20), [0] * 200_001:
        reply = session.tool("write_file", path="a", content=content)
        assert (reply.status, Mcp.refusal(reply)[0]) == (413, "too_large")
    assert not session.tool("write_file", path="a", content="x" * 5_000_000).ok()["result"]["isError"]
    assert Mcp.refusal(session.tool("read_file", path="a"))[0] == "too_large"


def test_the_mcp_command_takes_the_policy_flags(stdio, scratch, workspace):
    shown, hidden = scratch.canary("shown/canary"), scratch.canary("hidden/canary")
    with stdio("--workspace", workspace, "--read", shown.path.parent, "--env", "A=set") as client:
        client.start(1, f"cat {shown.path} {hidden.path} > copy; echo $A")
        assert client.answer()["structuredContent"]["stdout"] == "set\n"
    assert (workspace / "copy").read_text() == shown.secret


def test_the_mcp_command_refuses_what_it_cannot_prove(shutfast):
    done = shutfast.call("mcp", "--backend", "host")
    assert (done.status, done.stdout) == (REFUSED, "")
    assert "--unsafe-host" in done.stderr


@pytest.mark.parametrize("ending", ["input", "signal"])
def test_the_mcp_command_leaves_nothing_behind(stdio, passing, sleeper, ending):
    with stdio() as client:
        client.start(1, f"setsid {sleeper} &")
        client.answer()
        sleeper.wait_for(1)
        assert list(passing.iterdir())
        client.process.stdin.close() if ending == "input" else client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(WAIT) == 0
    assert (sleeper.pids(), list(passing.iterdir())) == ([], [])


def test_the_mcp_command_meets_the_gate_and_waits_for_the_person(stdio, shutfast, scratch, passing):
    def approvals():
        listed = shutfast.call("approvals", "list", "--all", "--json", "--state", state).output
        return [json.loads(line) for line in listed.splitlines()]

    def wait_for(*statuses):
        wait_until(lambda: tuple(each["status"] for each in approvals()) == statuses, f"they are {statuses}")

    config = scratch.file(
        "etc/gate.toml", 'profiles.strict = { gate = { deny = ["rm -r"], ask = ["touch"] } }'
    )
    with stdio("--config", config, "--profile", "strict") as client:
        [state] = passing.iterdir()
        client.start(1, "rm -rf x")
        assert client.answer()["structuredContent"]["error"]["code"] == "denied"
        client.start(2, "touch cancelled")
        wait_for("pending")
        client.send(method="notifications/cancelled", params={"requestId": 2})
        wait_for("withdrawn")
        client.start(3, "touch approved; ls")
        wait_for("withdrawn", "pending")
        assert shutfast.call("approvals", "approve", approvals()[1]["id"], "--state", state).status == 0
        assert client.answer()["structuredContent"]["stdout"] == "approved\n"
