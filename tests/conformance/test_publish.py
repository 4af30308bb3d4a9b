"""`--publish`"""

import os
import socket

import pytest

from support.command import PATIENCE, finish
from support.host import read_until
from support.listeners import listen

# It answers one connection with what it was sent, and exits at once.
ECHO_ONCE = """
import socket
with socket.create_server(("127.0.0.1", 7000)) as server:
    print("ready", flush=True)
    connection, _ = server.accept()
    connection.sendall(connection.makefile("rb").read())
"""


def published_address(process):
    host, _, port = read_until(process.stderr, b"\n").decode().split()[-1].partition(":")
    return host, int(port)


@pytest.fixture
def canary(tmp_path):
    with listen("tcp", tmp_path) as listener:
        yield listener


def test_a_published_port_carries_any_tcp_to_the_last_byte_and_never_leads_to_the_host(box, backend, canary):
    if backend == "remote":
        assert "`remote`" in box.refusal("--publish", "0:7000", "--", "true")
        return
    ports = ["--publish", "0:7000", "--publish", f"0:{canary.server.getsockname()[1]}"]
    with box.start(*ports, "--report", "--", "python3", "-c", ECHO_ONCE) as process:
        address, unused = published_address(process), published_address(process)
        assert address[0] == "127.0.0.1"
        read_until(process.stdout, b"ready\n")
        with pytest.raises(ConnectionResetError), socket.create_connection(unused, PATIENCE) as refused:
            refused.recv(1)
        data = os.urandom(2 << 20)
        with socket.create_connection(address, PATIENCE) as client:
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read() == data
        done = finish(process)
    assert done.status == 0, done
    assert not canary.was_reached()
    assert f"publishes   port 7000 at 127.0.0.1:{address[1]}" in done.stderr
