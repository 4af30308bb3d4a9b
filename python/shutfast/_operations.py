"""What can be done with a sandbox. `Sandbox`, `AsyncSandbox` and the adapters share this code."""

from __future__ import annotations

import io
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from shutfast._errors import InvalidRequestError, TooLargeError
from shutfast._host_paths import open_on_host
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import Mode
from shutfast._options import RunOptions, StrPath, check_options, refuse_sources, wrong_type
from shutfast._results import Changes, FileEntry, Result, known_fields
from shutfast._review import Review
from shutfast._runs import build_request, submit
from shutfast._snapshots import forget_snapshot, remember_snapshot

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shutfast._http import Body, Reply

_DEFAULT_DOWNLOAD_LIMIT = 256 << 20
_WRITE_BLOCK_BYTES = 1 << 20


class Operations:
    """A sandbox's calls in one mode. `Sandbox` documents them."""

    def __init__(self, lifecycle: Lifecycle, mode: Mode) -> None:
        self.lifecycle = lifecycle
        self.mode = mode

    async def start(self) -> RunningSandbox:
        # Interrupting the start would leave a sandbox whose id nobody knows.
        return self.lifecycle.running or await self.mode.uninterrupted(self.lifecycle.start)

    async def close(self) -> None:
        await self.mode.uninterrupted(self.lifecycle.close)

    async def extend(self, ttl: float | str | None) -> str:
        request = {}
        if ttl is not None:
            check_options({"ttl": ttl}, ["ttl"])
            request["ttl"] = str(ttl)
        sandbox = await self.start()
        extended = await sandbox.server.endpoint.request(
            self.mode, "POST", f"{sandbox.route}/extend", request
        )
        if ttl is not None:
            self.lifecycle.renewal.stop()
        return str(extended["expires_at"])

    async def snapshot(self) -> str:
        sandbox = await self.start()
        taken = await sandbox.server.endpoint.request(self.mode, "POST", f"{sandbox.route}/snapshots", {})
        remember_snapshot(taken["id"], sandbox.server)
        return str(taken["id"])

    async def rollback(self, snapshot: str) -> None:
        request = {"snapshot": _check_snapshot(snapshot)}
        sandbox = await self.start()
        await sandbox.server.endpoint.request(self.mode, "POST", f"{sandbox.route}/rollback", request)

    async def delete_snapshot(self, snapshot: str) -> None:
        route = f"/v1/snapshots/{quote(_check_snapshot(snapshot), safe='')}"
        sandbox = await self.start()
        await sandbox.server.endpoint.request(self.mode, "DELETE", route)
        forget_snapshot(snapshot)

    async def fork(self, count: int) -> list[Lifecycle]:
        if isinstance(count, bool) or not isinstance(count, int):
            raise wrong_type("count", count, "a whole number")
        sandbox = await self.start()

        def fork() -> list[Lifecycle]:
            made = sandbox.server.endpoint.call("POST", f"{sandbox.route}/fork", {"count": count})
            return [self.lifecycle.for_fork(sandbox, each) for each in made["sandboxes"]]

        # Interrupting it would leave sandboxes whose ids nobody knows.
        return await self.mode.uninterrupted(fork)

    async def run(self, code: str | None, **run_options: Unpack[RunOptions]) -> Result:
        return await self.run_checked(code, check_options(run_options, RunOptions.__optional_keys__))

    async def run_checked(self, code: str | None, run_options: Mapping[str, Any]) -> Result:
        """`run_options` have been checked, and may also hold a `gate` and a `download_limit`."""
        sandbox = await self._start_to_write()
        # A persistent sandbox may take messages, and its owner's own code between them.
        if "source" in run_options and "message" not in run_options:
            refuse_sources(self.lifecycle.options, "send the code as a `message`, or remove `sources`")
        request = build_request(sandbox.server, code, run_options)
        return await submit(self.mode, sandbox.server, f"{sandbox.route}/runs", request, run_options)

    async def install(self, packages: Sequence[str], manager: str, timeout: float | str | None) -> Result:
        sandbox = await self._start_to_write()
        request: dict[str, Any] = {"packages": packages, "manager": manager}
        request |= sandbox.server.timeout_field(timeout)
        if gate := self.lifecycle.options.get("gate"):
            request["extra_gate"] = gate
        return await submit(self.mode, sandbox.server, f"{sandbox.route}/packages", request, {})

    async def changes(self) -> Changes:
        return await (await self._review()).changes(self.mode)

    async def diff(self) -> str:
        return await (await self._review()).diff(self.mode)

    async def apply(self) -> Changes:
        return await (await self._review()).apply(self.mode)

    async def discard(self) -> None:
        await (await self._review()).discard(self.mode)

    async def _review(self) -> Review:
        sandbox = await self.start()
        if sandbox.review is None:
            remedy = "give it a `workspace` and `review=True`, or a profile that has `filesystem.review`"
            raise InvalidRequestError("this sandbox's workspace is not under review", remedy)
        return sandbox.review

    async def _start_to_write(self) -> RunningSandbox:
        sandbox = await self.start()
        if sandbox.review:
            sandbox.review.forget_seen()
        return sandbox

    async def read_file(self, path: StrPath) -> bytes:
        content = io.BytesIO()
        async with self.stream("GET", "files", path) as reply:
            while block := await reply.read_block():
                self._check_size(path, content.tell() + len(block))
                content.write(block)
        return content.getvalue()

    async def write_file(self, path: StrPath, content: str | bytes, permissions: int | None = None) -> None:
        if not isinstance(content, str | bytes | bytearray | memoryview):
            raise wrong_type("content", content, "text or bytes")
        data = content.encode() if isinstance(content, str) else bytes(content)
        await self._put_file(path, data, permissions)

    async def upload(self, local: StrPath, path: StrPath) -> None:
        with await self._open_local(local, "rb") as file:
            await self._put_file(path, file, os.fstat(file.fileno()).st_mode & 0o777)

    async def download(self, path: StrPath, local: StrPath) -> None:
        # The size is checked first, so that a refusal leaves the local file alone.
        status = await self.request("GET", "files/stat", path)
        self._check_size(path, status["size"])
        async with self.stream("GET", "files", path) as reply:
            with await self._open_local(local, "wb") as file:
                await self.save(reply, path, file)

    async def list_files(self, path: StrPath) -> list[FileEntry]:
        listing = await self.request("GET", "files/list", path)
        return [FileEntry(**known_fields(FileEntry, entry)) for entry in listing["entries"]]

    async def delete_file(self, path: StrPath, recursive: bool) -> None:
        await self.request("DELETE", "files", path, recursive="true" if recursive else "false")

    async def request(self, method: str, route: str, path: StrPath, body: Body = None, **query: str) -> Any:
        """Calls one of the sandbox's file routes, and returns its JSON."""
        async with self.stream(method, route, path, body, **query) as reply:
            return await reply.json()

    @asynccontextmanager
    async def stream(
        self, method: str, route: str, path: StrPath, body: Body = None, **query: str
    ) -> AsyncIterator[Reply]:
        """Calls one of the sandbox's file routes, and gives the reply unread."""
        if not isinstance(path, str | os.PathLike):
            raise wrong_type("path", path, "text or a path")
        sandbox = await (self.start() if method == "GET" else self._start_to_write())
        endpoint = sandbox.server.endpoint
        query["path"] = os.fspath(path)
        async with endpoint.stream(self.mode, method, f"{sandbox.route}/{route}", body, **query) as reply:
            yield reply

    async def save(self, reply: Reply, path: StrPath, file: IO[bytes]) -> None:
        """Writes the reply for `path` to `file`, up to `download_limit`."""
        received = 0
        written = 0
        blocks: list[bytes] = []
        while block := await reply.read_block():
            received += len(block)
            self._check_size(path, received)
            blocks.append(block)
            if received - written >= _WRITE_BLOCK_BYTES:
                await self.mode.file_io(partial(file.writelines, blocks))
                written = received
                blocks = []
        await self.mode.file_io(partial(file.writelines, blocks))

    async def _open_local(self, path: StrPath, access: Literal["rb", "wb"]) -> IO[bytes]:
        sandbox = await self.start()
        writable = sandbox.enforcement["grants"]["write"]
        return await self.mode.file_io(lambda: open_on_host(os.fspath(path), access, writable))

    async def _put_file(self, path: StrPath, content: bytes | IO[bytes], permissions: int | None) -> None:
        query = {} if permissions is None else {"mode": f"{permissions:o}"}
        await self.request("PUT", "files", path, content, **query)

    def _check_size(self, path: StrPath, size: int) -> None:
        """A sparse file costs the sandbox nothing, so its `disk` is no bound on what comes out."""
        limit = self.lifecycle.options.get("download_limit", _DEFAULT_DOWNLOAD_LIMIT)
        if size > limit:
            raise TooLargeError(f"{os.fspath(path)} is larger than {limit} bytes", "raise `download_limit`")


def _check_snapshot(snapshot: object) -> str:
    if not isinstance(snapshot, str) or not snapshot:
        raise wrong_type("snapshot", snapshot, "the id that `snapshot()` returned")
    return snapshot
