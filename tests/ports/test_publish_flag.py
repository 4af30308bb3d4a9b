"""What `--publish` takes, and what it keeps from the workload. tests/conformance has its ordinary use."""

import socket
from contextlib import ExitStack, suppress

import pytest

from conformance.test_publish import ECHO_ONCE, published_address
from support.command import PATIENCE, finish
from support.host import read_until
from support.server import one_user

pytestmark = one_user

PRINT_ALL = ECHO_ONCE.replace(
    'connection.sendall(connection.makefile("rb").read())', "print(connection.makefile().read())"
)
# It closes each connection first.
ECHO_EACH = """
import socket
with socket.create_server(("127.0.0.1", 7000), backlog=512) as server:
    print("ready", flush=True)
    for _ in range(300):
        with server.accept()[0] as connection:
            connection.sendall(connection.recv(1))
"""
# It exits with more unsent than the buffers on the host can take.
FILL_BUFFERS = """
import contextlib, socket
with socket.create_server(("127.0.0.1", 7000)) as server:
    print("ready", flush=True)
    connection, _ = server.accept()
    connection.settimeout(0.3)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while True:
            sent += connection.send(bytes(1 << 16))
    print(sent)
"""


@pytest.mark.parametrize("value", ["0", "65536", "http", "1:2:3", "53/udp", "80:"])
def test_a_bad_mapping_is_refused(shutfast, value):
    assert "--publish" in shutfast.refusal("--publish", value, "--", "true")


@pytest.mark.parametrize("value", ["0.0.0.0:80:80", "0.0.0.0:80", "[::]:80"])
def test_another_address_is_refused(shutfast, value):
    assert "only on 127.0.0.1" in shutfast.refusal("--publish", value, "--", "true")


def test_connections_past_the_limit_wait_their_turn(shutfast):
    with (
        shutfast.start("--publish", "0:7000", "--", "python3", "-c", ECHO_EACH) as process,
        ExitStack() as stack,
    ):
        address = published_address(process)
        read_until(process.stdout, b"ready\n")
        clients = [stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(300)]
        for client in clients:
            client.sendall(b"x")
        for client in clients:
            assert (client.recv(1), client.recv(1)) == (b"x", b"")
            client.close()
        assert finish(process).status == 0


def test_an_answer_that_is_cut_short_ends_with_a_reset(shutfast):
    with shutfast.start("--publish", "0:7000", "--", "python3", "-c", FILL_BUFFERS) as process:
        address = published_address(process)
        read_until(process.stdout, b"ready\n")
        with socket.create_connection(address, PATIENCE) as client, client.makefile("rb") as answer:
            sent = int(finish(process).output)
            # If the relay was held up, the server may have stopped while the buffers could still take it all.
            with suppress(ConnectionResetError):
                assert len(answer.read()) == sent


def test_a_port_in_use_is_refused_and_the_default_is_the_same_number(shutfast):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}" in shutfast.refusal("--publish", port, "--", "true")
    [published] = shutfast.enforcement("--publish", "127.0.0.1::80/tcp")["grants"]["ports"]
    assert (published["port"], published["address"].rpartition(":")[0]) == (80, "127.0.0.1")
    assert "ports" not in shutfast.enforcement()["grants"]


def test_no_port_is_published_that_would_lead_to_the_host_or_the_proxy(shutfast):
    assert "waived" in shutfast.refusal("--publish", "0:80", "--waive", "network", "--", "true")
    assert "`host`" in shutfast.refusal(
        "--publish", "0:80", "--backend", "host", "--unsafe-host", "--", "true"
    )
    assert "proxy" in shutfast.refusal("--publish", "0:31280", "--allow-host", "a.invalid", "--", "true")


@pytest.mark.parametrize(("name", "arrives"), [("shutfast_console", False), ("session", True)])
def test_the_consoles_cookie_never_reaches_a_published_port(shutfast, name, arrives):
    with shutfast.start("--publish", "0:7000", "--", "python3", "-c", PRINT_ALL) as process:
        address = published_address(process)
        read_until(process.stdout, b"ready\n")
        with socket.create_connection(address, PATIENCE) as client:
            client.sendall(f"GET /console HTTP/1.1\r\nCookie: {name}={'5e' * 32}\r\n\r\n".encode())
        assert ("5e" * 32 in finish(process).output) == arrives
