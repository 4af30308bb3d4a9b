"""The changes to a folder in a sandbox, as they happen."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shutfast._feeds import Deadline, Feed
from shutfast._lifecycle import RunningSandbox
from shutfast._modes import Mode, run_blocking
from shutfast._results import FileChange

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_UNREAD_CHANGES = 100_000
_OVERFLOW = FileChange(path=".", type="overflow")


class _Unread:
    """Filled by the feed. A deque needs no lock."""

    def __init__(self) -> None:
        self.has_started = False
        self.changes: deque[FileChange] = deque()

    async def handle(self, name: str, event: Any) -> bool:
        if name == "started":
            self.has_started = True
        elif name == "change" and len(self.changes) < _MAX_UNREAD_CHANGES:
            self.changes.append(FileChange(path=event["path"], type=event["type"]))
        elif name in ("change", "overflow") and len(self.changes) <= _MAX_UNREAD_CHANGES:
            self.changes.append(_OVERFLOW)
        return True


class WatchCalls:
    """A watch in one mode. `Watch` documents it."""

    def __init__(self, mode: Mode, sandbox: RunningSandbox, path: str, recursive: bool) -> None:
        query = {"path": path, "recursive": "true" if recursive else "false"}
        self._unread = _Unread()
        route = f"{sandbox.route}/files/watch"
        endpoint = sandbox.server.endpoint
        self._feed = Feed(
            mode, lambda mode: endpoint.stream(mode, "GET", route, **query), self._unread.handle
        )
        self.stop = weakref.finalize(self, self._feed.stop)

    async def wait_until_started(self) -> None:
        await self._feed.wait_until(lambda: self._unread.has_started, Deadline(None))

    async def read(self, timeout: float | None) -> FileChange | None:
        deadline = Deadline(timeout)
        while await self._feed.wait_until(lambda: self._unread.changes, deadline):
            # Another thread may have taken it.
            with suppress(IndexError):
                return self._unread.changes.popleft()
        return None

    async def close(self) -> None:
        self.stop()
        await self._feed.wait_until(lambda: self._feed.has_ended, Deadline(None))


class _WatchFields:
    def __init__(self, calls: WatchCalls, sandbox: object) -> None:
        self._calls = calls
        # A sandbox is removed when nothing refers to it.
        self._sandbox = sandbox


class Watch(_WatchFields):
    """Iterating gives each `FileChange` since the watch was made. Leaving its `with` block closes it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileChange:
        if change := self.read():
            return change
        raise StopIteration

    def read(self, timeout: float | None = None) -> FileChange | None:
        """The next change, or None if there is none within `timeout` seconds or the watch is closed."""
        return run_blocking(self._calls.read(timeout))

    def close(self) -> None:
        run_blocking(self._calls.close())


class AsyncWatch(_WatchFields):
    """`Watch`, awaited. It belongs to the event loop that made it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileChange:
        if change := await self.read():
            return change
        raise StopAsyncIteration

    async def read(self, timeout: float | None = None) -> FileChange | None:
        return await self._calls.read(timeout)

    async def close(self) -> None:
        await self._calls.close()
