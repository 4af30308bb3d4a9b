"""MCP's transports. Its tools are tested through the official client, in clients/test_mcp.py,
and in test_mcp_tools.py."""

import json
import signal

import pytest

from compat.mcp_stdio import HELLO
from compat.protocols import Mcp
from support.command import REFUSED
from support.files import unique
from support.host import WAIT, wait_until
from support.server import one_user

BAD_MESSAGES = [
    (b"not json", None, -32700),
    (b'{"jsonrpc": "2.0", "id": 1', None, -32700),
    (b"\xff\xfe", None, -32700),
    (b'{"jsonrpc": "2.0", "method": "ping", "params": {"a": "\\ud800"}, "id": 2}', 2, -32700),
    (b"42", None, -32600),
    (b"[]", None, -32600),
    (b'[{"jsonrpc": "2.0", "id": 3, "method": "ping"}]', None, -32600),
    (b'{"id": "a", "method": "ping"}', "a", -32600),
    (b'{"jsonrpc": "2.0", "id": 4}', 4, -32600),
    (b'{"jsonrpc": "2.0", "id": null, "method": "ping"}', None, -32600),
    (b'{"jsonrpc": "2.0", "id": 5, "method": "absent"}', 5, -32601),
    (b'{"jsonrpc": "2.0", "id": 6, "method": "tools/call"}', 6, -32602),
    (b'{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": 1}}', 7, -32602),
    (b'{"jsonrpc": "2.0", "id": 8, "method": "tools/call", "params": [1]}', 8, -32602),
]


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


@one_user
def test_a_bad_line_gets_its_error_and_the_session_goes_on(stdio):
    too_long = b'{"jsonrpc": "2.0", "method": "ping", "params": {"a": "%s"}, "id": 9}' % (b"x" * (16 << 20))
    with stdio() as client:
        for line, number, code in [*BAD_MESSAGES, (too_long, 9, -32600), (b"x" * (65 << 20), None, -32600)]:
            client.process.stdin.write(line + b"\r\n")
            client.process.stdin.flush()
            reply = client.reply()
            assert (reply["id"], reply["error"]["code"]) == (number, code), line[:100]
        assert client.call("run_code", code="1+1")["structuredContent"]["value"] == "2"


@one_user
def test_nothing_before_the_handshake_ends_the_session(shutfast):
    unanswered = [
        {"id": 1, "result": {}},
        {"id": None, "error": {"code": -32700}},
        {"method": "a", "params": 1},
    ]
    lines = ["not json", " ", *(json.dumps({"jsonrpc": "2.0", **each}) for each in unanswered)]
    lines.append("\ufeff" + json.dumps({"jsonrpc": "2.0", "id": 2, "method": "initialize", "params": HELLO}))
    error, hello = map(json.loads, shutfast.call("mcp", stdin="\n".join(lines)).output.splitlines())
    assert (error["error"]["code"], hello["result"]["serverInfo"]["name"]) == (-32700, "shutfast")


@one_user
def test_a_bad_request_over_http_gets_the_same_error(api):
    session = Mcp(api)
    for body, number, code in BAD_MESSAGES:
        reply = session.call("POST", "/mcp", body, {"Content-Type": "application/json"}).json
        assert (reply["id"], reply["error"]["code"]) == (number, code), body
