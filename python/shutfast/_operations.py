"""What can be done with a sandbox. `Sandbox`, `AsyncSandbox` and the adapters share this code."""

from __future__ import annotations

import io
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal, cast
from urllib.parse import quote

from shutfast import _copying
from shutfast._errors import InvalidRequestError, TooLargeError
from shutfast._host_paths import open_on_host
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import Mode
from shutfast._options import (
    ConnectOptions,
    SandboxRunOptions,
    SpawnOptions,
    StrPath,
    check_id,
    check_options,
    check_whole_number,
    refuse_sources,
    wrong_type,
)
from shutfast._private_ids import forget_id, remember_id
from shutfast._process_calls import ProcessCalls, attach, list_processes, spawn
from shutfast._results import Changes, FileEntry, Result, SandboxInfo, Usage, known_fields
from shutfast._review import Review
from shutfast._runs import build_request, content_bytes, submit
from shutfast._watches import WatchCalls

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

    async def remove(self) -> None:
        await self.mode.uninterrupted(self.lifecycle.remove)

    async def keep(self) -> str:
        sandbox = await self.start()
        self.lifecycle.disown()
        if not sandbox.server.is_operator:
            extended = await self._call("POST", "/extend", {})
            self.lifecycle.renewal.start(sandbox.server.endpoint, extended, is_new=False)
        return sandbox.id

    async def info(self) -> SandboxInfo:
        return cast(SandboxInfo, await self._call("GET", ""))

    async def usage(self) -> Usage:
        return cast(Usage, await self._call("GET", "/usage"))

    async def pause(self, keep_processes: bool) -> None:
        await self._call("POST", "/pause", {"keep_processes": keep_processes})
        self.lifecycle.note_paused(True)

    async def resume(self) -> None:
        await self._call("POST", "/resume", {})
        self.lifecycle.note_paused(False)

    async def url(self, port: int) -> str:
        published = await self._call("POST", "/ports", {"port": check_whole_number("port", port)})
        return str(published["url"])

    async def _call(self, method: str, route: str, body: Body = None) -> Any:
        sandbox = await self.start()
        return await sandbox.server.endpoint.request(self.mode, method, sandbox.route + route, body)

    async def extend(self, ttl: float | str | None) -> str:
        request = {}
        if ttl is not None:
            check_options({"ttl": ttl}, ["ttl"])
            request["ttl"] = str(ttl)
        extended = await self._call("POST", "/extend", request)
        if ttl is not None:
            self.lifecycle.renewal.stop()
        return str(extended["expires_at"])

    async def snapshot(self) -> str:
        sandbox = await self.start()
        taken = await sandbox.server.endpoint.request(self.mode, "POST", f"{sandbox.route}/snapshots", {})
        remember_id(taken["id"], sandbox.server)
        return str(taken["id"])

    async def rollback(self, snapshot: str) -> None:
        request = {"snapshot": _check_snapshot(snapshot)}
        await self._call("POST", "/rollback", request)

    async def delete_snapshot(self, snapshot: str) -> None:
        route = f"/v1/snapshots/{quote(_check_snapshot(snapshot), safe='')}"
        sandbox = await self.start()
        await sandbox.server.endpoint.request(self.mode, "DELETE", route)
        forget_id(snapshot)

    async def fork(self, count: int) -> list[Lifecycle]:
        check_whole_number("count", count)
        sandbox = await self.start()

        def fork() -> list[Lifecycle]:
            made = sandbox.server.endpoint.call("POST", f"{sandbox.route}/fork", {"count": count})
            return [self.lifecycle.for_fork(sandbox, each) for each in made["sandboxes"]]

        # Interrupting it would leave sandboxes whose ids nobody knows.
        return await self.mode.uninterrupted(fork)

    async def run(self, code: str | None, **run_options: Unpack[SandboxRunOptions]) -> Result:
        return await self.run_checked(code, check_options(run_options, SandboxRunOptions.__optional_keys__))

    async def run_checked(self, code: str | None, run_options: Mapping[str, Any]) -> Result:
        """`run_options` have been checked, and may also hold a `gate` and a `download_limit`."""
        sandbox = await self._start_to_run(run_options)
        request = build_request(sandbox.server, code, run_options)
        return await submit(self.mode, sandbox.server, f"{sandbox.route}/runs", request, run_options)

    async def spawn(self, code: str | None, spawn_options: Mapping[str, Any]) -> ProcessCalls:
        checked = check_options(spawn_options, SpawnOptions.__optional_keys__)
        return await spawn(self.mode, await self._start_to_run(checked), code, checked)

    async def processes(self) -> list[ProcessCalls]:
        return await list_processes(self.mode, await self.start())

    async def attach(self, process: str, callbacks: Mapping[str, Any]) -> ProcessCalls:
        if not isinstance(process, str):
            raise wrong_type("process", process, "its `id` or `name`")
        return await attach(self.mode, await self.start(), process, check_options(callbacks, callbacks))

    async def _start_to_run(self, run_options: Mapping[str, Any]) -> RunningSandbox:
        sandbox = await self._start_to_write()
        # A persistent sandbox may take messages, and its owner's own code between them.
        if "source" in run_options and "message" not in run_options:
            refuse_sources(self.lifecycle.options, "send the code as a `message`, or remove `sources`")
        return sandbox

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
        await self._put_file(path, content_bytes("content", content), permissions)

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

    async def upload_folder(self, local: StrPath, path: StrPath, hide: Sequence[StrPath]) -> list[str]:
        folder = _check_path("local", local)
        writable = (await self.start()).enforcement["grants"]["write"]
        patterns = self._hide_patterns(hide)
        with tempfile.TemporaryFile() as packed:
            left_out = await self.mode.file_io(lambda: _copying.pack(folder, packed, patterns, writable))
            await self.request("PUT", "archive", path, packed)
        return _report_left_out("upload_folder", left_out)

    async def download_folder(self, path: StrPath, local: StrPath, protect: bool) -> list[str]:
        folder = _check_path("local", local)
        writable = (await self.start()).enforcement["grants"]["write"]
        patterns = None if protect is False else self._hide_patterns([])
        with tempfile.TemporaryFile() as packed:
            async with self.stream("GET", "archive", path) as reply:
                await self.save(reply, path, packed)
            unpack = partial(_copying.unpack, packed, folder, self._download_limit, patterns, writable)
            left_out = await self.mode.file_io(unpack)
        return _report_left_out("download_folder", left_out)

    def _hide_patterns(self, more: Sequence[StrPath]) -> list[str]:
        return [*self.lifecycle.options.get("hide", []), *check_options({"hide": more}).get("hide", [])]

    async def watch(self, path: StrPath, recursive: bool) -> WatchCalls:
        folder = _check_path("path", path)
        watch = WatchCalls(self.mode, await self.start(), folder, recursive)
        await watch.wait_until_started()
        return watch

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
        query["path"] = _check_path("path", path)
        sandbox = await (self.start() if method == "GET" else self._start_to_write())
        endpoint = sandbox.server.endpoint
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

    @property
    def _download_limit(self) -> int:
        return int(self.lifecycle.options.get("download_limit", _DEFAULT_DOWNLOAD_LIMIT))

    def _check_size(self, path: StrPath, size: int) -> None:
        """A sparse file costs the sandbox nothing, so its `disk` is no bound on what comes out."""
        limit = self._download_limit
        if size > limit:
            raise TooLargeError(f"{os.fspath(path)} is larger than {limit} bytes", "raise `download_limit`")


async def connect(mode: Mode, id: str, options: Mapping[str, Any]) -> Lifecycle:
    checked = check_options(options, ConnectOptions.__optional_keys__)
    lifecycle = Lifecycle(checked, is_direct=True, existing_id=check_id("sandbox", id))
    await Operations(lifecycle, mode).start()
    return lifecycle


def _check_path(name: str, path: StrPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(name, path, "text or a path")
    return os.fspath(path)


def _report_left_out(call: str, names: list[str]) -> list[str]:
    if names:
        # A sandbox chose these names, so they are quoted.
        logging.getLogger("shutfast").warning("%s left out %d: %.500r", call, len(names), names)
    return names


def _check_snapshot(snapshot: object) -> str:
    if not isinstance(snapshot, str) or not snapshot:
        raise wrong_type("snapshot", snapshot, "the id that `snapshot()` returned")
    return snapshot
