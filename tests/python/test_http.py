"""Kept connections, and the defaults of httpx that must not apply."""

import asyncio
import hashlib
import json
import logging
import os
import select
import socket
import threading
import time
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import shutfast
from shutfast import AsyncSandbox, Sandbox, ServerUnavailableError, TooLargeError
from support.certificates import certify
from support.command import PATIENCE
from support.files import unique
from support.host import wait_until

TOKEN = "the-token"
SANDBOX = {
    "id": "sbx_1",
    "created_at": "2030-01-01T00:00:00Z",
    "expires_at": "2030-01-02T00:00:00Z",
    "enforcement": {"grants": {"write": []}},
    "limits": {},
}
RESULT = {
    "id": "run_1",
    "outcome": "exited",
    "exit_code": 0,
    "stdout": "",
    "stderr": "",
    "truncated": False,
    "duration_ms": 1,
    "notes": [],
    "state_lost": False,
    "usage": {},
    "results": [],
    "enforcement": {},
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        if self.path.endswith("/runs"):
            self.server.runs.append((self.client_address, self.path, self.headers))
            self.server.on_run(self)
        else:
            self.answer(SANDBOX)

    do_DELETE = do_GET = do_POST

    def do_PUT(self):
        self.server.on_upload(self)

    def answer(self, body=RESULT, status=200, **headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        """The tests read `requests` instead."""


class MockServer(ThreadingHTTPServer):
    """Records each request. `on_run` answers those for a run, and `on_upload` those that write a file."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.runs = []
        self.on_run = Handler.answer
        self.on_upload = Handler.hang_up
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def connection_count(self):
        """How many connections have carried a run."""
        return len({address for address, _, _ in self.runs})


@pytest.fixture
def mock(monkeypatch):
    with MockServer() as server:
        monkeypatch.setenv("SHUTFAST_URL", server.url)
        monkeypatch.setenv("SHUTFAST_TOKEN", TOKEN)
        yield server


@pytest.fixture
def bystander():
    """A second server, which no request should reach."""
    with MockServer() as server:
        yield server


@pytest.fixture(params=["unix", "tcp", "tls"])
def real_server(request, serving, scratch, monkeypatch):
    """Points the package at a real server, over each transport. The private server has a Unix socket."""
    if request.param == "tcp":
        serving()
    if request.param == "tls":
        chain, key = certify(scratch, "server")
        monkeypatch.setenv("SSL_CERT_FILE", str(chain))
        serving(f"[server]\ntls_certificate = '{chain}'\ntls_key = '{key}'")


@pytest.fixture(params=["blocking", "async"])
def call(request):
    """Calls a method of one sandbox, which starts at the first call."""
    if request.param == "blocking":
        box = Sandbox()
        yield lambda method, *arguments, **options: getattr(box, method)(*arguments, **options)
        box.close()
        return
    box = AsyncSandbox()
    with asyncio.Runner() as runner:
        yield lambda method, *arguments, **options: runner.run(getattr(box, method)(*arguments, **options))
        runner.run(box.close())


def test_a_connection_is_kept_between_calls(mock, call):
    for _ in range(3):
        assert call("run", "1").ok
    assert mock.connection_count == 1


def test_one_shot_runs_share_a_connection_and_not_a_token(mock):
    for token in "first", "second":
        shutfast.run("1", token=token)
    assert [headers["Authorization"] for _, _, headers in mock.runs] == ["Bearer first", "Bearer second"]
    assert mock.connection_count == 1


def test_a_real_server_gets_runs_streams_and_files_on_one_connection(real_server, call, caplog):
    call("run", "1")
    with caplog.at_level(logging.DEBUG, "httpcore"):
        pieces = []
        call("run", "print('a\u2028b\x85c')", on_stdout=pieces.append)
        call("write_file", "file", bytes(3 << 20))
        assert call("read_file", "file") == bytes(3 << 20)
    assert "".join(pieces) == "a\u2028b\x85c\n"
    assert "send_request_headers" in caplog.text
    assert "connect_" not in caplog.text
    call("close")


def test_a_long_async_upload_that_does_not_fit_is_too_large(real_server, scratch):
    sparse = scratch.file("sparse")
    # No machine sends this much in the seconds for which the server reads on after a refusal.
    os.truncate(sparse, 256 << 30)

    async def main():
        async with AsyncSandbox(disk="8M") as box:
            with pytest.raises(TooLargeError):
                await asyncio.wait_for(box.upload(sparse, "file"), PATIENCE)
            return await box.list_files()

    assert asyncio.run(main()) == []


@pytest.mark.parametrize("has_pollrdhup", [True, False])
@pytest.mark.parametrize("shuts_down", [True, False])
@pytest.mark.parametrize("source", ["file", "bytes"])
def test_a_refused_async_upload_stops_and_never_looks_complete(
    mock, scratch, monkeypatch, source, shuts_down, has_pollrdhup
):
    size = 64 << 20
    sparse = scratch.file("sparse")
    os.truncate(sparse, size)
    received = Future()

    def refuse(handler):
        handler.answer({"error": {"code": "too_large", "message": "full", "remedy": "send less"}}, 413)
        if shuts_down:
            handler.connection.shutdown(socket.SHUT_WR)
        received.set_result(handler.rfile.read())

    async def main():
        async with AsyncSandbox() as box:
            await (box.upload(sparse, "file") if source == "file" else box.write_file("file", bytes(size)))

    if not has_pollrdhup:
        monkeypatch.delattr(select, "POLLRDHUP")
    mock.on_upload = refuse
    with pytest.raises(TooLargeError):
        asyncio.run(main())
    body = received.result(PATIENCE)
    assert len(body) < size // 2
    assert body[-5:] != b"0\r\n\r\n"


def test_a_large_async_write_is_not_copied_or_stopped_by_an_interim_response(mock):
    content = os.urandom(1 << 20) * 32 + b"end"
    digest = hashlib.sha256()

    def accept(handler):
        handler.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        remaining = int(handler.headers["Content-Length"])
        while block := handler.rfile.read(min(remaining, 1 << 16)):
            digest.update(block)
            remaining -= len(block)
        handler.answer({})

    async def peak_bytes_of_writing():
        async with AsyncSandbox() as box:
            tracemalloc.start()
            try:
                await asyncio.wait_for(box.write_file("file", content), PATIENCE)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    mock.on_upload = accept
    assert asyncio.run(peak_bytes_of_writing()) < len(content) // 2
    assert digest.digest() == hashlib.sha256(content).digest()


def test_no_proxy_from_the_environment_sees_the_token(mock, bystander, call, monkeypatch):
    for name in "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, bystander.url)
        monkeypatch.setenv(name.lower(), bystander.url)
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.delenv(name, raising=False)
    assert call("run", "1").ok
    assert (len(mock.runs), bystander.requests) == (1, [])


def test_neither_netrc_nor_a_cookie_changes_the_credentials(mock, call, scratch, monkeypatch):
    netrc = scratch.file("home/.netrc", "machine 127.0.0.1 login me password other\n", mode=0o600)
    monkeypatch.setenv("HOME", str(netrc.parent))
    monkeypatch.setenv("NETRC", str(netrc))
    mock.on_run = lambda handler: handler.answer(**{"Set-Cookie": "session=1"})
    for _ in range(2):
        call("run", "1")
    for _, _, headers in mock.runs:
        assert (headers.get_all("Authorization"), headers["Cookie"]) == ([f"Bearer {TOKEN}"], None)


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_is_followed(mock, bystander, call, status):
    for server in bystander, mock:
        location = f"{server.url}/moved/runs"
        mock.on_run = lambda handler, location=location: handler.answer({}, status, Location=location)
        with pytest.raises(ServerUnavailableError, match=f"answered {status}"):
            call("run", "1")
    assert (len(mock.runs), bystander.requests) == (2, [])


def test_a_quiet_run_outlasts_the_default_timeout_of_httpx(mock):
    def answer_late(handler):
        time.sleep(6)
        handler.answer()

    async def main():
        async with AsyncSandbox() as box:
            return await asyncio.gather(box.run("1"), asyncio.to_thread(shutfast.run, "1"))

    mock.on_run = answer_late
    assert [result.ok for result in asyncio.run(main())] == [True, True]


@pytest.mark.parametrize("client", ["threads", "tasks"])
def test_more_runs_go_at_once_than_the_default_pool_of_httpx_holds(mock, client):
    count = 150
    everyone = threading.Barrier(count, timeout=PATIENCE)

    def answer_together(handler):
        everyone.wait()
        handler.answer()

    async def with_tasks():
        async with AsyncSandbox() as box:
            return await asyncio.gather(*(box.run("1") for _ in range(count)))

    mock.on_run = answer_together
    if client == "tasks":
        results = asyncio.run(with_tasks())
    else:
        with Sandbox() as box, ThreadPoolExecutor(count) as pool:
            results = list(pool.map(box.run, ["1"] * count))
    assert [result.ok for result in results] == [True] * count


def test_a_run_is_not_sent_again_when_a_kept_connection_fails(mock, call):
    call("run", "1")
    mock.on_run = Handler.hang_up
    with pytest.raises(ServerUnavailableError, match="went away"):
        call("run", "2")
    assert (len(mock.runs), mock.connection_count) == (2, 1)
    mock.on_run = Handler.answer
    assert call("run", "3").ok


def test_a_connection_that_the_server_closed_while_idle_is_replaced(mock, call):
    call("run", "1")
    mock.requests[-1].hang_up()
    wait_until(lambda: mock.requests[-1].connection.fileno() < 0, "the server has closed the connection")
    assert call("run", "2").ok
    assert (len(mock.runs), mock.connection_count) == (2, 2)


def test_a_path_in_the_url_is_a_prefix_of_each_route(mock):
    shutfast.run("1", url=f"{mock.url}/behind é/v1/")
    assert [path for _, path, _ in mock.runs] == ["/behind%20%C3%A9/v1/runs"]


def test_the_logs_of_httpx_hold_no_secret(shared, call, caplog, monkeypatch):
    token = shared.client("acme").token
    monkeypatch.setenv("SHUTFAST_TOKEN", token)
    secret = unique()
    with caplog.at_level(logging.DEBUG):
        call("run", f"print('{secret}')", env={"KEY": secret}, stdin=secret)
        call("write_file", secret, secret)
        call("read_file", secret)
    assert "HTTP Request: PUT" in caplog.text
    assert token not in caplog.text
    assert secret not in caplog.text


def test_a_forked_child_does_not_use_its_parents_connections(mock, program):
    program("""
        import asyncio, os, sys, shutfast, shutfast._connections
        # The parent keeps its connections however long the child takes.
        shutfast._connections._IDLE_TIMEOUT = 90
        box = shutfast.Sandbox()
        async_box = shutfast.AsyncSandbox()
        loop = asyncio.new_event_loop()
        box.run("1")
        loop.run_until_complete(async_box.run("1"))
        if os.fork() == 0:
            box.run("1")
            asyncio.run(async_box.run("1"))
            sys.exit()
        assert os.wait()[1] == 0
        box.run("1")
        loop.run_until_complete(async_box.run("1"))
    """)
    addresses = [address for address, _, _ in mock.runs]
    assert len(set(addresses[:4])) == 4
    assert addresses[4:] == addresses[:2]


def test_no_connection_is_left_for_the_garbage_collector(either, program):
    printed = program("""
        import asyncio, gc, sys, warnings, shutfast
        warnings.simplefilter("always", ResourceWarning)
        sys.stderr = sys.stdout

        def give_up(_):
            raise KeyError

        async def main():
            await asyncio.gather(box.run("1"), box.list_files())
            try:
                await box.run("echo 1; sleep 20", language="sh", on_stdout=give_up)
            except KeyError:
                print("ended")

        box = shutfast.AsyncSandbox()
        for _ in range(2):
            asyncio.run(main())
        asyncio.run(box.close())
        gc.collect()
    """)
    assert printed == "ended\nended\n"


@pytest.mark.parametrize(("writable", "sent"), [([], [3, 1, 1]), (["/data"], [3])])
def test_a_batch_sends_no_run_with_effects_again_when_its_answers_are_lost(mock, monkeypatch, writable, sent):
    report = {"isolation": "full", "waived": [], "grants": {"write": writable}}
    runtime = {"default_profile": "default", "profiles": {"default": {"enforcement": report, "limits": {}}}}
    sizes = []

    def lose_the_answers(handler):
        sizes.append(len(json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["runs"]))
        handler.hang_up()

    monkeypatch.setattr(Handler, "do_GET", lambda handler: handler.answer(runtime))
    monkeypatch.setattr(Handler, "do_POST", lose_the_answers)
    results = shutfast.run_batch(["pass"] * 3, concurrency=1)
    assert [type(result) for result in results] == [ServerUnavailableError] * 3
    assert sizes == sent
