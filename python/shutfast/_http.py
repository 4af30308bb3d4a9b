"""Calls to a server. A run's only deadline is the one that its policy gives it. No call is sent twice."""

from __future__ import annotations

# The first host name would otherwise load this, and by then code may have left a module in its way.
import encodings.idna  # noqa: F401
import json
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import IO, Any
from urllib.parse import urlencode, urlsplit

import httpx

from shutfast._connections import NETWORK_ERRORS, Connection, ConnectionPool, Request
from shutfast._errors import InvalidRequestError, ServerUnavailableError, ShutfastError, error_from
from shutfast._modes import BLOCKING, Mode, run_blocking
from shutfast._options import refuse_credentials

Body = Mapping[str, Any] | bytes | IO[bytes] | None

_MAX_SHARED_POOLS = 16


@dataclass(frozen=True)
class Endpoint:
    """A server, and the token to send it. A call has a connection to itself, and ending that cancels it."""

    name: str
    remedy: str
    pool: ConnectionPool
    origin: str
    prefix: str
    token: str = field(repr=False)
    timeout: float | None = None

    def with_timeout(self, seconds: float) -> Endpoint:
        """For calls that may be given up without harm, such as clean-up."""
        return replace(self, timeout=seconds)

    def call(self, method: str, route: str, body: Body = None, **query: str) -> Any:
        """Blocks until the server has answered, and returns its JSON."""
        return run_blocking(self.request(BLOCKING, method, route, body, **query))

    async def request(self, mode: Mode, method: str, route: str, body: Body = None, /, **query: str) -> Any:
        async with self.stream(mode, method, route, body, **query) as reply:
            return await reply.json()

    @asynccontextmanager
    async def stream(
        self, mode: Mode, method: str, route: str, body: Body = None, /, **query: str
    ) -> AsyncIterator[Reply]:
        """Gives a successful reply whose body is still to be read. Raises the server's error otherwise."""
        request = self._build_request(method, route, body, query)
        connection = await self.pool.acquire(mode)
        is_reusable = False
        try:
            with mode.using(connection.shut_down):
                try:
                    response = await connection.send(request)
                except NETWORK_ERRORS as error:
                    raise self.unavailable(error) from error
                reply = Reply(self, connection, response)
                if response.status_code >= 300:
                    await reply.json()
                    raise reply.not_shutfast()
                yield reply
            is_reusable = reply.is_complete
        finally:
            # After an error the server may be about to close the connection, so that one is not kept.
            if is_reusable:
                await connection.release()
            else:
                await connection.abort()

    def unavailable(self, error: Exception) -> ServerUnavailableError:
        never_connected = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        what = "could not be reached" if never_connected else "went away during a call"
        return ServerUnavailableError(f"{self.name} {what}: {error!r}", self.remedy)

    def _build_request(self, method: str, route: str, body: Body, query: Mapping[str, str]) -> Request:
        headers = {"Authorization": f"Bearer {self.token}".rstrip()}
        if isinstance(body, Mapping):
            headers["Content-Type"] = "application/json"
            body = encode_json(body)
        target = self.prefix + route
        if query:
            # File names need not be UTF-8.
            target += "?" + urlencode(query, errors="surrogateescape")
        return Request(method, self.origin + route, target.encode(), headers, body, self.timeout)


class Reply:
    def __init__(self, endpoint: Endpoint, connection: Connection, response: httpx.Response) -> None:
        self._endpoint = endpoint
        self._connection = connection
        self._response = response
        self._unparsed = bytearray()
        self.is_complete = False

    @property
    def is_event_stream(self) -> bool:
        content_type: str = self._response.headers.get("Content-Type", "")
        return content_type.lower().startswith("text/event-stream")

    async def read_block(self) -> bytes:
        """The next part of the body, or nothing at its end."""
        try:
            block = await self._connection.read()
        except NETWORK_ERRORS as error:
            raise self._endpoint.unavailable(error) from error
        self.is_complete = not block
        return block

    async def json(self) -> Any:
        blocks = []
        while block := await self.read_block():
            blocks.append(block)
        return None if self._response.status_code == 204 else self._parse(b"".join(blocks))

    async def next_event(self) -> tuple[str, Any]:
        """The name and data of a server-sent event. Raises at the end of the stream."""
        name = ""
        while True:
            line = await self._read_line()
            if line.startswith(b"event:"):
                name = line.removeprefix(b"event:").strip().decode()
            elif line.startswith(b"data:"):
                return name, self._parse(line.removeprefix(b"data:"))

    async def discard_rest(self) -> None:
        """Reads to the end, so that the connection can be kept."""
        # The caller has its answer, and a connection that fails now is merely not kept.
        with suppress(ServerUnavailableError):
            while await self.read_block():
                pass

    def not_shutfast(self) -> ShutfastError:
        status = f"{self._response.status_code} {self._response.reason_phrase}"
        message = f"{self._endpoint.name} answered {status}, but not as shutfast does"
        return ServerUnavailableError(message, self._endpoint.remedy)

    async def _read_line(self) -> bytes:
        """httpx's own lines also end at characters such as U+2028, which JSON may hold unescaped."""
        searched = 0
        while (end := self._unparsed.find(b"\n", searched)) < 0:
            searched = len(self._unparsed)
            block = await self.read_block()
            if not block:
                raise self._endpoint.unavailable(EOFError("the stream ended before the result"))
            self._unparsed += block
        line = bytes(self._unparsed[:end])
        del self._unparsed[: end + 1]
        return line

    def _parse(self, text: bytes) -> Any:
        try:
            body = json.loads(text)
            error = error_from(body["error"]) if "error" in body else None
        except (ValueError, TypeError, KeyError):
            raise self.not_shutfast() from None
        if error:
            raise error
        return body


def encode_json(body: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except TypeError as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}", "give text there") from None
    except UnicodeEncodeError:
        message = "the request has text that is not valid Unicode"
        raise InvalidRequestError(message, "pass binary data as bytes, in `stdin` or `files`") from None


def socket_endpoint(path: str, token: str) -> Endpoint:
    return Endpoint(
        name="the private server",
        remedy="make a new sandbox, which starts another",
        pool=ConnectionPool(socket_path=path),
        origin="http://localhost",
        prefix="",
        token=token,
    )


def url_endpoint(url: str, token: str) -> Endpoint:
    parsed = _parse_url(url.strip())
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidRequestError("the token has characters that no token has", "copy it again")
    origin = f"{parsed.scheme}://{parsed.netloc.decode()}"
    return Endpoint(
        name=f"the server at {url.strip()}",
        remedy="check the URL, and that `shutfast serve` is running there",
        pool=_shared_pool(origin, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
        origin=origin,
        prefix=parsed.raw_path.decode().rstrip("/").removesuffix("/v1"),
        token=token,
    )


def _parse_url(url: str) -> httpx.URL:
    example = "write it like http://127.0.0.1:7878"
    refuse_credentials("url", url)
    try:
        parts = urlsplit(url)
        # Unlike httpx, this property checks the port's range.
        _ = parts.port
        parsed = httpx.URL(url)
    except (ValueError, httpx.InvalidURL):
        # The parser's message quotes part of the URL, which could be a password.
        raise InvalidRequestError("the host or port in the server's URL is malformed", example) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InvalidRequestError("the server's URL must start with http:// or https:// and a host", example)
    if "@" in parts.netloc or parts.fragment:
        raise InvalidRequestError("the server's URL has a user or a fragment", "give the token as `token`")
    return parsed


@lru_cache(_MAX_SHARED_POOLS)
def _shared_pool(origin: str, certificate_file: str | None, certificate_folder: str | None) -> ConnectionPool:
    """Keeps connections between one-shot runs. A change of trusted certificates gets a new pool."""
    # This trusts the system's certificates, where httpx's default is the bundle in certifi.
    tls = ssl.create_default_context() if origin.startswith("https:") else None
    return ConnectionPool(tls=tls)
