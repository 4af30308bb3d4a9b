"""The client for asyncio."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shutfast._errors import InvalidRequestError
from shutfast._options import Options, RunOptions, StrPath
from shutfast._results import Enforcement, FileEntry, Result
from shutfast._sandbox import Sandbox
from shutfast._threads import in_thread

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncSandbox:
    """`Sandbox`, awaited. Cancelling a task ends its run. Callbacks may be async. Any loop may use it."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._sandbox = Sandbox(**options)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        await in_thread(self._sandbox.start)

    async def close(self) -> None:
        await in_thread(self._sandbox.close)

    @property
    def id(self) -> str:
        return self._running().id

    @property
    def enforcement(self) -> Enforcement:
        return self._running().enforcement

    async def extend(self, ttl: float | str | None = None) -> str:
        return await in_thread(lambda: self._sandbox.extend(ttl))

    async def run(self, code: str | None = None, **how: Unpack[RunOptions]) -> Result:
        return await in_thread(lambda: self._sandbox.run(code, **how))

    async def install(
        self, *packages: str, manager: str = "pip", timeout: float | str | None = None
    ) -> Result:
        return await in_thread(lambda: self._sandbox.install(*packages, manager=manager, timeout=timeout))

    async def read_file(self, path: StrPath) -> bytes:
        return await in_thread(lambda: self._sandbox.read_file(path))

    async def write_file(self, path: StrPath, content: str | bytes, *, mode: int | None = None) -> None:
        await in_thread(lambda: self._sandbox.write_file(path, content, mode=mode))

    async def upload(self, local: StrPath, path: StrPath) -> None:
        await in_thread(lambda: self._sandbox.upload(local, path))

    async def download(self, path: StrPath, local: StrPath) -> None:
        await in_thread(lambda: self._sandbox.download(path, local))

    async def list_files(self, path: StrPath = ".") -> list[FileEntry]:
        return await in_thread(lambda: self._sandbox.list_files(path))

    async def delete_file(self, path: StrPath, *, recursive: bool = False) -> None:
        await in_thread(lambda: self._sandbox.delete_file(path, recursive=recursive))

    def _running(self) -> Sandbox:
        # Starting it from a property would block the loop.
        if self._sandbox._started is None:
            raise InvalidRequestError("this sandbox is not running", "use `async with`, or await `start()`")
        return self._sandbox
