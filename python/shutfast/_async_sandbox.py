"""The client for asyncio."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shutfast._errors import InvalidRequestError
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import ASYNC
from shutfast._operations import Operations
from shutfast._options import Options, RunOptions, StrPath, check_options
from shutfast._results import Changes, Enforcement, FileEntry, Result

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncSandbox:
    """`Sandbox`, awaited. Cancelling a task ends its run. Callbacks may be async. Any loop may use it."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._lifecycle = Lifecycle(check_options(options), is_direct=True)
        self._operations = Operations(self._lifecycle, ASYNC)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        await self._operations.start()

    async def close(self) -> None:
        await self._operations.close()

    @property
    def id(self) -> str:
        return self._running().id

    @property
    def enforcement(self) -> Enforcement:
        return self._running().enforcement

    async def extend(self, ttl: float | str | None = None) -> str:
        return await self._operations.extend(ttl)

    async def snapshot(self) -> str:
        return await self._operations.snapshot()

    async def rollback(self, snapshot: str) -> None:
        await self._operations.rollback(snapshot)

    async def delete_snapshot(self, snapshot: str) -> None:
        await self._operations.delete_snapshot(snapshot)

    async def fork(self, count: int = 1) -> list[Self]:
        return [self._of(lifecycle) for lifecycle in await self._operations.fork(count)]

    @classmethod
    def _of(cls, lifecycle: Lifecycle) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._lifecycle = lifecycle
        sandbox._operations = Operations(lifecycle, ASYNC)
        return sandbox

    async def run(self, code: str | None = None, **run_options: Unpack[RunOptions]) -> Result:
        return await self._operations.run(code, **run_options)

    async def install(
        self, *packages: str, manager: str = "pip", timeout: float | str | None = None
    ) -> Result:
        return await self._operations.install(packages, manager, timeout)

    async def changes(self) -> Changes:
        return await self._operations.changes()

    async def diff(self) -> str:
        return await self._operations.diff()

    async def apply(self) -> Changes:
        return await self._operations.apply()

    async def discard(self) -> None:
        await self._operations.discard()

    async def read_file(self, path: StrPath) -> bytes:
        return await self._operations.read_file(path)

    async def write_file(self, path: StrPath, content: str | bytes, *, mode: int | None = None) -> None:
        await self._operations.write_file(path, content, mode)

    async def upload(self, local: StrPath, path: StrPath) -> None:
        await self._operations.upload(local, path)

    async def download(self, path: StrPath, local: StrPath) -> None:
        await self._operations.download(path, local)

    async def list_files(self, path: StrPath = ".") -> list[FileEntry]:
        return await self._operations.list_files(path)

    async def delete_file(self, path: StrPath, *, recursive: bool = False) -> None:
        await self._operations.delete_file(path, recursive)

    def _running(self) -> RunningSandbox:
        running = self._lifecycle.running
        # Starting it from a property would block the loop.
        if running is None:
            raise InvalidRequestError("this sandbox is not running", "use `async with`, or await `start()`")
        return running
