"""Kept HTTP connections to one server, for threads and for event loops.

Each connection is an httpx client that serves one call at a time. One client with a large pool would scan
all its connections on every call, and would give no way to end one call's connection from outside.
"""

from __future__ import annotations

import importlib
import os
import re
import select
import socket
import ssl
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import IO, TYPE_CHECKING, Any

import httpcore
import httpx

from shutfast._modes import ASYNC, Mode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# anyio lets some errors of the socket and of TLS through unwrapped.
NETWORK_ERRORS = (httpx.TransportError, OSError)

_UPLOAD_BLOCK_BYTES = 1 << 20
_MAX_IDLE_CONNECTIONS = 64
# The server closes a connection after ten idle seconds, and many reverse proxies after five. A request that
# crosses with such a close fails, because sending it again could run the code twice.
_IDLE_TIMEOUT = 4
_CONNECTED_EVENTS = {
    "connection.connect_tcp.complete",
    "connection.connect_unix_socket.complete",
    "connection.start_tls.complete",
}
_INTERIM_RESPONSE = re.compile(rb"HTTP/1\.[01] 1")
# With `trust_env`, a proxy from the environment would see the token. `Request.timeout` is the only timeout.
_CLIENT_SETTINGS: dict[str, Any] = {"trust_env": False, "follow_redirects": False, "timeout": None}

# Most calls repeat a recent URL, and parsing it is a tenth of a call's work.
_parse_url = lru_cache(maxsize=256)(httpx.URL)


@dataclass(frozen=True, repr=False)
class Request:
    method: str
    # httpx logs this at the INFO level, so it has no query.
    url: str
    # The path and query that are sent.
    target: bytes
    headers: dict[str, str]
    body: bytes | IO[bytes] | None
    timeout: float | None

    def for_httpx(self, content: Any, trace: object) -> httpx.Request:
        timeout = httpx.Timeout(self.timeout).as_dict()
        extensions = {"target": self.target, "trace": trace, "timeout": timeout}
        return httpx.Request(
            self.method, _parse_url(self.url), headers=self.headers, content=content, extensions=extensions
        )


class _SocketTracker:
    """Learns a client's socket from httpcore's trace events, in order to watch it and shut it down.

    The server cancels a run when its connection ends. Closing the socket does not end the connection while
    a forked child has a copy of it, and a shutdown does.
    """

    def __init__(self) -> None:
        self._stream: httpcore.NetworkStream | httpcore.AsyncNetworkStream | None = None
        self._socket: socket.socket | None = None
        self._pid = os.getpid()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event in _CONNECTED_EVENTS:
            self._stream = details["return_value"]
            self._socket = details["return_value"].get_extra_info("socket")
        elif event.endswith(".failed") and not isinstance(details["exception"], Exception):
            # The call was cancelled or interrupted, and httpcore is about to close the socket.
            self.shut_down()

    async def trace_async(self, event: str, details: dict[str, Any]) -> None:
        self.trace(event, details)

    def server_has_finished(self) -> bool:
        """Whether the server has answered or ended its side of the connection. It consumes nothing."""
        descriptor = self._descriptor()
        if self._stream is None or descriptor < 0:
            return True
        if _peer_has_shut_down(descriptor):
            return True
        # With TLS, unread bytes may be session tickets, which look the same as an answer.
        if self._stream.get_extra_info("ssl_object") or not self._stream.get_extra_info("is_readable"):
            return False
        with _borrow_socket(descriptor) as plain:
            start = plain.recv(16, socket.MSG_PEEK)
        # A proxy that sends `100 Continue` still wants the body.
        return not _INTERIM_RESPONSE.match(start)

    def shut_down(self) -> bool:
        """Returns whether this process had an open socket to shut down."""
        descriptor = self._descriptor()
        if descriptor < 0 or os.getpid() != self._pid:
            return False
        # The server may have ended the connection first, or another thread closed it.
        with suppress(OSError), _borrow_socket(descriptor) as plain:
            plain.shutdown(socket.SHUT_RDWR)
        return True

    def _descriptor(self) -> int:
        """It is negative when there is no open socket."""
        return -1 if self._socket is None else self._socket.fileno()


@contextmanager
def _borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    """The wrappers of TLS and of event loops do not all offer a plain `shutdown` or `recv`."""
    plain = socket.socket(fileno=descriptor)
    try:
        yield plain
    finally:
        plain.detach()


def _peer_has_shut_down(descriptor: int) -> bool:
    """Only Linux reports this while there are unread bytes. Elsewhere the answer is always no."""
    if not hasattr(select, "POLLRDHUP"):
        return False
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    return bool(poller.poll(0))


class BlockingConnection:
    """Its coroutines block and never suspend."""

    def __init__(self, transport_settings: dict[str, Any], idle: deque[BlockingConnection]) -> None:
        self.client = httpx.Client(transport=httpx.HTTPTransport(**transport_settings), **_CLIENT_SETTINGS)
        self._idle = idle
        self._tracker = _SocketTracker()
        self.shut_down = self._tracker.shut_down
        self._blocks: Iterator[bytes] = iter(())

    async def send(self, request: Request) -> httpx.Response:
        body = request.body
        content = body if body is None or isinstance(body, bytes) else _blocks_of(body)
        response = self.client.send(request.for_httpx(content, self._tracker.trace), stream=True)
        self._blocks = response.iter_raw()
        return response

    async def read(self) -> bytes:
        """The next block of the response's body, or nothing at its end."""
        return next(self._blocks, b"")

    async def release(self) -> None:
        """Keeps the connection for another call."""
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(self)
        else:
            self.client.close()

    async def abort(self) -> None:
        self._tracker.shut_down()
        self.client.close()


class AsyncConnection:
    """`BlockingConnection`, for one event loop."""

    def __init__(self, transport_settings: dict[str, Any], idle: deque[AsyncConnection]) -> None:
        transport = httpx.AsyncHTTPTransport(**transport_settings)
        self.client = httpx.AsyncClient(transport=transport, **_CLIENT_SETTINGS)
        self._idle = idle
        self._tracker = _SocketTracker()
        self.shut_down = self._tracker.shut_down
        self._blocks: AsyncIterator[bytes] | None = None

    async def send(self, request: Request) -> httpx.Response:
        body = request.body
        content: bytes | AsyncIterator[bytes] | None
        if isinstance(body, bytes) and len(body) > _UPLOAD_BLOCK_BYTES:
            # Sent whole, the body would be copied several times while the event loop waited.
            request = replace(request, headers={**request.headers, "Content-Length": str(len(body))})
            content = self._until_server_finishes(_slices_of(body))
        elif body is None or isinstance(body, bytes):
            content = body
        else:
            content = self._until_server_finishes(_async_blocks_of(body))
        response = await self.client.send(request.for_httpx(content, self._tracker.trace_async), stream=True)
        self._blocks = response.aiter_raw()
        return response

    async def _until_server_finishes(self, blocks: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
        """Stops an upload that the server has refused.

        The server resets a connection that keeps sending, and asyncio then discards the unread answer.
        """
        async with aclosing(blocks):
            async for block in blocks:
                if self._tracker.server_has_finished():
                    # httpcore reads the answer after this error. Returning instead would send the final
                    # chunk, and part of a file would pass as the whole.
                    raise httpcore.WriteError("the server stopped the upload")
                yield block

    async def read(self) -> bytes:
        return b"" if self._blocks is None else await anext(self._blocks, b"")

    async def release(self) -> None:
        if len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(self)
        else:
            await self.client.aclose()

    async def abort(self) -> None:
        if self._tracker.shut_down():
            # Reading on to the error unwinds httpx's nested generators. The loop would otherwise close
            # them later and in any order, and log errors as it did so.
            with suppress(*NETWORK_ERRORS):
                while await self.read():
                    pass
        await self.client.aclose()


Connection = BlockingConnection | AsyncConnection


class ConnectionPool:
    """Lends an idle connection or makes a new one, so no call ever waits for another."""

    def __init__(self, *, socket_path: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        self._transport_settings = {
            "uds": socket_path,
            # httpx would load certificates even for plain HTTP. An empty context trusts nothing.
            "verify": tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "trust_env": False,
            "retries": 0,
            "limits": httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_TIMEOUT),
        }
        self._pid = os.getpid()
        # There is no lock, because a finalizer may make a call at any moment. A deque needs none.
        self._idle: deque[BlockingConnection] = deque()
        self._by_loop: dict[AbstractEventLoop, _LoopConnections] = {}
        weakref.finalize(self, _close_all, self._idle)

    async def acquire(self, mode: Mode) -> Connection:
        if self._pid != os.getpid():
            self._forget_parents_connections()
        if mode.is_async:
            return await self._acquire_async()
        try:
            return self._idle.pop()
        except IndexError:
            return BlockingConnection(self._transport_settings, self._idle)

    async def _acquire_async(self) -> AsyncConnection:
        import asyncio

        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            self._forget_closed_loops()
            self._by_loop[loop] = _LoopConnections()
            await anext(self._by_loop[loop].closer)
        idle = self._by_loop[loop].idle
        return idle.pop() if idle else AsyncConnection(self._transport_settings, idle)

    def _forget_closed_loops(self) -> None:
        for loop in list(self._by_loop):
            if loop.is_closed():
                self._by_loop.pop(loop, None)

    def _forget_parents_connections(self) -> None:
        """After a fork, two processes on one connection would read each other's answers."""
        _close_all(self._idle)
        self._by_loop = {}
        self._pid = os.getpid()


class _LoopConnections:
    """One event loop's idle connections, which only that loop can use or close."""

    def __init__(self) -> None:
        self.idle: deque[AsyncConnection] = deque()
        self.closer = _close_at_shutdown(self.idle)


async def _close_at_shutdown(idle: deque[AsyncConnection]) -> AsyncGenerator[None, None]:
    """A loop closes each started generator when it shuts down, and has no other hook for that moment."""
    pid = os.getpid()
    try:
        yield
    finally:
        # In a forked child, closing them would end the parent's connections.
        while idle and os.getpid() == pid:
            await idle.pop().client.aclose()


def _close_all(idle: deque[BlockingConnection]) -> None:
    # Another thread may take the last one.
    with suppress(IndexError):
        while True:
            idle.pop().client.close()


def _blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_UPLOAD_BLOCK_BYTES):
        yield block


async def _slices_of(content: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(content), _UPLOAD_BLOCK_BYTES):
        yield content[start : start + _UPLOAD_BLOCK_BYTES]


async def _async_blocks_of(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    while block := await ASYNC.file_io(lambda: file.read(_UPLOAD_BLOCK_BYTES)):
        yield block


@cache
def import_async_dependencies() -> None:
    """Loads what async calls would load at first use, when code may have left a module in its way."""
    for name in "concurrent.futures.thread", "sniffio", "anyio.streams.tls", "anyio._backends._asyncio":
        # If a later anyio moves its back end, it still loads that itself.
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
