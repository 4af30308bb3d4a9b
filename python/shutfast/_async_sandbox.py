"""The client for asyncio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shutfast._errors import InvalidRequestError
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import ASYNC
from shutfast._operations import Operations, connect
from shutfast._options import (
    ConnectOptions,
    Options,
    OutputCallback,
    SandboxRunOptions,
    SpawnOptions,
    StrPath,
    check_options,
)
from shutfast._process import AsyncProcess
from shutfast._results import Changes, Enforcement, FileEntry, Result, SandboxInfo, Usage
from shutfast._watches import AsyncWatch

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

    @classmethod
    async def connect(cls, id: str, **options: Unpack[ConnectOptions]) -> Self:
        return cls._of(await connect(ASYNC, id, options))

    async def keep(self) -> str:
        return await self._operations.keep()

    async def remove(self) -> None:
        await self._operations.remove()

    @property
    def id(self) -> str:
        return self._running().id

    @property
    def enforcement(self) -> Enforcement:
        return self._running().enforcement

    async def extend(self, ttl: float | str | None = None) -> str:
        return await self._operations.extend(ttl)

    async def info(self) -> SandboxInfo:
        return await self._operations.info()

    async def usage(self) -> Usage:
        return await self._operations.usage()

    async def pause(self, *, keep_processes: bool = True) -> None:
        await self._operations.pause(keep_processes)

    async def resume(self) -> None:
        await self._operations.resume()

    async def url(self, port: int) -> str:
        return await self._operations.url(port)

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

    async def run(self, code: str | None = None, **run_options: Unpack[SandboxRunOptions]) -> Result:
        return await self._operations.run(code, **run_options)

    async def spawn(self, code: str | None = None, **spawn_options: Unpack[SpawnOptions]) -> AsyncProcess:
        return AsyncProcess(await self._operations.spawn(code, spawn_options), self)

    async def processes(self) -> list[AsyncProcess]:
        return [AsyncProcess(calls, self) for calls in await self._operations.processes()]

    async def attach(
        self,
        process: str,
        *,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> AsyncProcess:
        callbacks = {"on_stdout": on_stdout, "on_stderr": on_stderr}
        return AsyncProcess(await self._operations.attach(process, callbacks), self)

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

    async def upload_folder(
        self, local: StrPath, path: StrPath = ".", *, hide: Sequence[StrPath] = ()
    ) -> list[str]:
        return await self._operations.upload_folder(local, path, hide)

    async def download_folder(self, path: StrPath, local: StrPath, *, protect: bool = True) -> list[str]:
        return await self._operations.download_folder(path, local, protect)

    async def watch(self, path: StrPath = ".", *, recursive: bool = True) -> AsyncWatch:
        return AsyncWatch(await self._operations.watch(path, recursive), self)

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
