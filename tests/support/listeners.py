"""Canary sockets on the host."""

import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.files import unique

KINDS = ["tcp", "udp", "unix-abstract", "unix-path", "unix-datagram"]


@dataclass(frozen=True)
class Listener:
    server: socket.socket

    @property
    def dial(self) -> str:
        """Python statements that send this listener one byte."""
        return (
            f"client = socket.socket(socket.{self.server.family.name}, socket.{self.server.type.name})\n"
            f"client.connect({self.server.getsockname()!r})\n"
            "client.send(b'x')\n"
        )

    def was_reached(self) -> bool:
        return bool(select.select([self.server], [], [], 0.05)[0])


@contextmanager
def reserved_port() -> Iterator[int]:
    """A loopback port that the kernel gives to no one else. A server with SO_REUSEADDR can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def listen(kind: str, folder: Path) -> Iterator[Listener]:
    """Listens on loopback, on an abstract name, or on a path in `folder`."""
    path = folder / "socket"
    family, style, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix-abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{unique()}"),
        "unix-path": (socket.AF_UNIX, socket.SOCK_STREAM, str(path)),
        "unix-datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, str(path)),
    }[kind]
    with socket.socket(family, style) as server:
        server.bind(address)
        if path.exists():
            path.chmod(0o777)
        if style == socket.SOCK_STREAM:
            server.listen()
        yield Listener(server)
