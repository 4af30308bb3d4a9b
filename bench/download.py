"""A 1 GB download by curl through the proxy's tunnel, beside the same over plain loopback."""

import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bench import footprint
from bench.figures import MB, Figure
from bench.rig import Rig
from bench.spawn import ENVIRONMENT
from bench.timing import alternate

BLOCK = 10 * MB
BLOCKS = 100


@contextmanager
def source() -> Iterator[str]:
    """Answers any request with 1 GB, as fast as a server can. Gives its host and port."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryFile() as content:
        content.write(os.urandom(BLOCK))
        content.flush()

        def serve() -> None:
            while True:
                with listener.accept()[0] as client:
                    client.recv(65536)
                    client.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {BLOCK * BLOCKS}\r\n\r\n".encode())
                    for _ in range(BLOCKS):
                        client.sendfile(content, 0)

        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def milliseconds(command: list[str]) -> float:
    """As curl reports them, so that no start is counted."""
    return 1000 * float(subprocess.check_output(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL))


def measure(rig: Rig) -> list[Figure]:
    with source() as host:
        curl = ["/usr/bin/curl", "--silent", "--fail", "--output", os.devnull, "-w", "%{time_total}", host]
        tunnelled = rig.shutfast([*curl, "--proxytunnel"], ["--allow-host", host])
        timers = {"tunnel": lambda: milliseconds(tunnelled), "direct": lambda: milliseconds(curl)}
        spreads = alternate(timers, rig.rounds)
        peak = sum(footprint.watch(tunnelled, least_output=1)) / MB
    return [
        Figure(
            "speed, tunnel / direct",
            spreads["direct"].median / spreads["tunnel"].median,
            "x",
            spreads=spreads,
            at_least=0.5,
        ),
        Figure("peak resident", peak, "MB"),
    ]
