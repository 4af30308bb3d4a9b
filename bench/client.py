"""A keep-alive HTTP client on a bare socket, so that the client is not what is measured."""

import json
import socket
from collections.abc import Iterable, Iterator
from typing import Any

from bench.errors import BenchError

BLOCK = 1 << 20
PATIENCE_SECONDS = 120


class Client:
    def __init__(self, port: int, token: str) -> None:
        self._token = token
        # `create_connection` would import a codec, which an ordinary user may be unable to read.
        self._socket = socket.socket()
        self._socket.settimeout(PATIENCE_SECONDS)
        self._socket.connect(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def head(self, method: str, route: str, length: int = 0) -> bytes:
        return (
            f"{method} {route} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {self._token}\r\nContent-Length: {length}\r\n\r\n"
        ).encode()

    def request(self, route: str, fields: dict[str, Any]) -> bytes:
        """A whole POST, built ahead of the clock."""
        body = json.dumps(fields).encode()
        return self.head("POST", route, len(body)) + body

    def post(self, route: str, fields: dict[str, Any]) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(b"".join(self.exchange([self.request(route, fields)])))
        return answer

    def exchange(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        """Sends a request, and yields the body of its answer, which must be a success."""
        try:
            for piece in pieces:
                self._socket.sendall(piece)
            status = self._input.readline()
            if not status.startswith(b"HTTP/1.1 2"):
                raise BenchError(f"the server answered {status!r}: {b''.join(self._body())!r}")
            yield from self._body()
        except OSError as error:
            raise BenchError(f"the connection to the server failed: {error}") from error

    def _body(self) -> Iterator[bytes]:
        headers = {}
        while line := self._input.readline().strip():
            name, _, value = line.lower().partition(b":")
            headers[name] = value.strip()
        if headers.get(b"transfer-encoding") != b"chunked":
            yield from self._exactly(int(headers.get(b"content-length", 0)))
            return
        while size := self._input.readline().strip():
            yield from self._exactly(int(size, 16))
            self._input.readline()
            if int(size, 16) == 0:
                return
        raise BenchError("the server's answer was cut off")

    def _exactly(self, count: int) -> Iterator[bytes]:
        while count:
            piece = self._input.read(min(count, BLOCK))
            if not piece:
                raise BenchError("the server's answer was cut off")
            count -= len(piece)
            yield piece
