"""Malformed and oversized requests get a well-formed error, and cost other tenants nothing."""

import resource
import select
from contextlib import ExitStack, suppress

import pytest

from support.client import Reply
from support.command import printed
from support.needs import need
from support.server import one_user

pytestmark = one_user

TRUE = {"command": ["true"]}
BODIES = {
    "empty": b"",
    "cut": b'{"code": "1',
    "list": b"[]",
    "not-utf8": b'{"code": "\xff"}',
    "lone-surrogate": b'{"code": "\\ud800"}',
    "trailing": b'{"code": "1"} x',
    "twice": b'{"code": "1", "code": "2"}',
    "deep": b'{"limits": {"timeout": ' + b"[" * 100_000,
    "nothing-to-run": {},
    "two-things-to-run": TRUE | {"code": "1"},
    "no-program": {"command": []},
    "command-as-text": {"command": "true"},
    "nul-in-argument": {"command": ["echo", "a\0b"]},
    "unknown-language": {"code": "1", "language": "cobol"},
    "two-inputs": TRUE | {"stdin": "a", "stdin_base64": "YQ=="},
    "bad-base64": TRUE | {"stdin_base64": "!"},
    "bad-variable": TRUE | {"env": {"A=B": "c"}},
    "nul-in-variable": TRUE | {"env": {"A": "b\0"}},
    "two-contents": TRUE | {"files": [{"path": "a", "content": "a", "content_base64": "YQ=="}]},
    "unknown-in-file": TRUE | {"files": [{"path": "a", "content": "", "owner": "root"}]},
    "negative-limit": TRUE | {"limits": {"timeout": -1}},
    "huge-limit": TRUE | {"limits": {"timeout": 1e300, "memory": "99999999999999999999G"}},
}


@pytest.mark.parametrize("kind", BODIES)
def test_a_malformed_body_is_refused_and_starts_nothing(server, api, box, kind):
    for runner in api.fresh, box:
        api.post(f"{runner.route}/runs", BODIES[kind]).refusal("invalid_request")
    assert server.details("run_started", "--tenant", api.tenant) == []


def test_json_needs_no_content_type(api):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert printed(api.post("/v1/runs", b'{"code": "print(6 * 7)"}', headers=headers).ok()) == "42"


def test_fields_have_their_stated_sizes(api):
    def files(count):
        return [{"path": str(number), "content": ""} for number in range(count)]

    api.fresh.submit(**TRUE, source="x" * 257).refusal("invalid_request", "too_large")
    api.fresh.submit(**TRUE, files=files(1001)).refusal("invalid_request", "too_large")
    assert printed(api.fresh.sh("ls | wc -l", source="x" * 256, files=files(1000))) == "1000"


def test_an_unknown_route_method_or_id_is_an_error_like_any_other(api):
    api.get("/v1/nowhere").refusal("not_found")
    api.call("PATCH", "/v1/runs").refusal("method_not_allowed")
    for odd in "..%2F..%2Fetc", "%00", "%FF", "x" * 5000:
        api.get(f"/v1/sandboxes/{odd}").refusal("not_found", "invalid_request")
        api.get(f"/v1/runs/{odd}").refusal("not_found", "invalid_request")


def test_a_body_announced_as_too_large_is_refused_unread(server, api):
    with api.begin("POST", "/v1/runs", (64 << 20) + 1) as connection:
        Reply.read(connection).refusal("too_large")
    with server.anonymous.begin("POST", "/v1/runs", 1000) as connection:
        Reply.read(connection).refusal("unauthorized")


def test_a_body_that_turns_out_too_large_is_refused_while_others_are_served(api, stranger):
    served = []

    def body(megabytes):
        yield b'{"command": ["true"]'
        served.append(printed(stranger.fresh.sh("echo served")))
        yield from [b" " * (1 << 20)] * megabytes
        yield b"}"

    api.post("/v1/runs", body(66)).refusal("too_large")
    api.post("/v1/runs", body(63)).ok()
    assert served == ["served"] * 2


@pytest.mark.parametrize(
    "sent",
    [
        b"\x00\xff not http\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nBig: " + b"x" * 70_000 + b"\r\n\r\n",
        b"POST /v1/runs HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nxx",
    ],
    ids=["garbage", "huge-header", "two-lengths"],
)
def test_what_is_not_http_ends_its_connection(api, sent):
    said = b""
    with api.connect() as connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        connection.sendall(sent)
        said = stream.read()
    assert said == b"" or said.startswith(b"HTTP/1.1 4")
    assert api.get("/healthz", headers={"Big": "x" * 60_000}).status == 200


def test_a_broken_chunk_changes_no_file(api, box):
    head = f"PUT {box.route}/files?path=file HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n"
    with api.connect() as connection:
        connection.sendall(f"{head}Authorization: Bearer {api.token}\r\n\r\n1\r\nx\r\nzz\r\n".encode())
        Reply.read(connection).refusal("invalid_request")
    box.get("file").refusal("not_found")


def test_silent_connections_cannot_crowd_out_a_tenant(own_server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    need(hard >= 16384, "room for 16,384 open files")
    api = own_server.start().client()
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        run = api.sandbox().start("sleep 300")
        trusted = stack.enter_context(api.begin("GET", f"/v1/runs/{run}?wait=5m", 0))
        silent = []
        for number in range(8300):
            silent.append(stack.enter_context(api.connect()))
            if number % 100 == 0:
                # Lets the server catch up, so that its backlog never overflows.
                api.get("/healthz")
        assert printed(api.fresh.sh("echo served")) == "served"
        poll = select.poll()
        for connection in trusted, silent[0], silent[-1]:
            poll.register(connection, select.POLLIN)
        assert [descriptor for descriptor, _ in poll.poll(0)] == [silent[0].fileno()]
