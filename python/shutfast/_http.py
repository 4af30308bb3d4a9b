"""Calls to a server. A run's only deadline is the one that its policy gives it."""

from __future__ import annotations

# Or the first host name would load it, and by then code may have left a module in its way.
import encodings.idna  # noqa: F401
import http.client
import json
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any
from urllib.parse import urlencode, urlsplit

from shutfast._errors import InvalidRequestError, ServerUnavailableError, ShutfastError, error_from
from shutfast._options import without_credentials
from shutfast._threads import interrupted_by

_BLOCK_BYTES = 1 << 18


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", blocksize=_BLOCK_BYTES)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


@dataclass(frozen=True)
class Endpoint:
    """A server, and the token to show it. Each call has its own connection: hanging up cancels one run."""

    name: str
    remedy: str
    connection: Callable[[], http.client.HTTPConnection]
    prefix: str
    token: str = field(repr=False)
    patience: float | None = None

    def impatient(self, seconds: float) -> Endpoint:
        """For tidying up, where giving up does no harm."""
        return replace(self, patience=seconds)

    def call(self, method: str, route: str, body: Any = None, **query: str) -> Any:
        with self.open(method, route, body, **query) as reply:
            return reply.json()

    @contextmanager
    def open(
        self, method: str, route: str, body: Mapping[str, Any] | bytes | IO[bytes] | None = None, **query: str
    ) -> Iterator[Reply]:
        headers = {"Authorization": f"Bearer {self.token}"}
        if isinstance(body, Mapping):
            body, headers["Content-Type"] = _encoded(body), "application/json"
        # File names need not be UTF-8.
        target = self.prefix + route + (f"?{urlencode(query, errors='surrogateescape')}" if query else "")
        with closing(self.connection()) as connection:
            # Always set, or `socket.setdefaulttimeout` would decide.
            connection.timeout = self.patience
            with self.reporting("could not be reached"):
                connection.connect()
            wire = connection.sock
            with interrupted_by(lambda: _hang_up(wire)):
                with self.reporting():
                    # A server that refuses a large body stops reading it, and has still said why.
                    with suppress(ConnectionError):
                        connection.request(method, target, body, headers)
                    response = connection.getresponse()
                with response:
                    reply = Reply(self, response)
                    if response.status >= 300:
                        reply.json()
                        raise reply.foreign()
                    yield reply

    @contextmanager
    def reporting(self, what: str = "went away during a call") -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            raise ServerUnavailableError(f"{self.name} {what}: {error!r}", self.remedy) from error


@dataclass(frozen=True)
class Reply:
    endpoint: Endpoint
    response: http.client.HTTPResponse

    @property
    def is_stream(self) -> bool:
        return self.response.headers.get_content_type() == "text/event-stream"

    def blocks(self) -> Iterator[bytes]:
        with self.endpoint.reporting():
            while block := self.response.read(_BLOCK_BYTES):
                yield block
            if self.response.length:
                raise http.client.IncompleteRead(b"", self.response.length)

    def json(self) -> Any:
        return None if self.response.status == 204 else self._parsed(b"".join(self.blocks()))

    def events(self) -> Iterator[tuple[str, Any]]:
        """Never ends quietly: the reader stops at the event that it was waiting for."""
        name = ""
        with self.endpoint.reporting():
            for line in self.response:
                if line.startswith(b"event:"):
                    name = line[6:].strip().decode()
                elif line.startswith(b"data:") and line.endswith(b"\n"):
                    yield name, self._parsed(line[5:])
            raise http.client.IncompleteRead(b"")

    def foreign(self) -> ShutfastError:
        status = f"{self.response.status} {self.response.reason}"
        message = f"{self.endpoint.name} answered {status}, but not as shutfast does"
        return ServerUnavailableError(message, self.endpoint.remedy)

    def _parsed(self, text: bytes) -> Any:
        try:
            body = json.loads(text)
            error = error_from(body["error"]) if "error" in body else None
        except (ValueError, TypeError, KeyError):
            raise self.foreign() from None
        if error:
            raise error
        return body


def _encoded(body: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except TypeError as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}", "give text there") from None
    except UnicodeEncodeError:
        message = "the request has text that is not valid Unicode"
        raise InvalidRequestError(message, "pass binary data as bytes, in `stdin` or `files`") from None


def _hang_up(wire: socket.socket) -> None:
    with suppress(OSError):
        # Beneath TLS, whose own shutdown is not safe beside a thread that is reading.
        socket.socket.shutdown(wire, socket.SHUT_RDWR)


def at_socket(path: str, token: str) -> Endpoint:
    remedy = "make a new sandbox, which starts another"
    return Endpoint("the private server", remedy, lambda: _UnixConnection(path), "", token)


def at_url(url: str, token: str) -> Endpoint:
    example = "write it like http://127.0.0.1:7878"
    without_credentials("url", url)
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        # The parser's message quotes part of the URL, which could be a password.
        raise InvalidRequestError("the host or port in the server's URL is malformed", example) from None
    if parts.scheme not in ("http", "https") or not host:
        raise InvalidRequestError("the server's URL must start with http:// or https:// and a host", example)
    if "@" in parts.netloc or parts.fragment:
        raise InvalidRequestError("the server's URL has a user or a fragment", "give the token as `token`")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequestError("the token has characters that no token has", "copy it again")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    return Endpoint(
        f"the server at {parts.geturl()}",
        "check the URL, and that `shutfast serve` is running there",
        lambda: kind(host, port or kind.default_port, blocksize=_BLOCK_BYTES),
        parts.path.rstrip("/").removesuffix("/v1"),
        token,
    )
