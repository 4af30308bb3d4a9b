"""The blocking client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shutfast._lifecycle import Lifecycle
from shutfast._modes import BLOCKING, run_blocking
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
from shutfast._process import Process
from shutfast._results import Changes, Enforcement, FileEntry, Result, SandboxInfo, Usage
from shutfast._watches import Watch

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Sandbox:
    """A sandbox that keeps files, processes and Python variables between runs.

    It starts at its first use, and may be shared between threads. Paths are relative to /workspace, or
    absolute as the sandbox sees them.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._lifecycle = Lifecycle(check_options(options), is_direct=True)
        self._operations = Operations(self._lifecycle, BLOCKING)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Proves the sandbox now, so that a refusal comes before the first run."""
        self._lifecycle.start()

    def close(self) -> None:
        """Ends its processes and removes its files, unless it was kept or connected to.

        Host folders that it was given stay.
        """
        self._lifecycle.close()

    @classmethod
    def connect(cls, id: str, **options: Unpack[ConnectOptions]) -> Self:
        """Reaches a sandbox that exists. Closing this object leaves the sandbox as it is."""
        return cls._of(run_blocking(connect(BLOCKING, id, options)))

    def keep(self) -> str:
        """Makes it outlast this object, for as long as its server allows. Returns its id, for `connect`."""
        return run_blocking(self._operations.keep())

    def remove(self) -> None:
        """Ends its processes and removes its files, even if it was kept or connected to."""
        run_blocking(self._operations.remove())

    @property
    def id(self) -> str:
        return self._lifecycle.start().id

    @property
    def enforcement(self) -> Enforcement:
        """What was proved when it started. Each result has its own report."""
        return self._lifecycle.start().enforcement

    def extend(self, ttl: float | str | None = None) -> str:
        """Makes it last for `ttl` from now, or for as long as the server allows. Returns its `expires_at`.

        An open sandbox is extended automatically, until a `ttl` is given here.
        """
        return run_blocking(self._operations.extend(ttl))

    def info(self) -> SandboxInfo:
        """Its `status`, `expires_at` and `limits`, as they are now."""
        return run_blocking(self._operations.info())

    def usage(self) -> Usage:
        """The CPU, memory, disk and processes that it is using now."""
        return run_blocking(self._operations.usage())

    def pause(self, *, keep_processes: bool = True) -> None:
        """Freezes its processes until `resume`, or without `keep_processes` ends them. It keeps its files."""
        run_blocking(self._operations.pause(keep_processes))

    def resume(self) -> None:
        run_blocking(self._operations.resume())

    def url(self, port: int) -> str:
        """A URL for a server that listens on this port inside. Whoever has the URL can reach that server."""
        return run_blocking(self._operations.url(port))

    def snapshot(self) -> str:
        """Saves its files, and returns an id for `rollback` and `snapshot=`. Its processes go on."""
        return run_blocking(self._operations.snapshot())

    def rollback(self, snapshot: str) -> None:
        """Gives it the snapshot's files again. Its processes and variables are lost."""
        run_blocking(self._operations.rollback(snapshot))

    def delete_snapshot(self, snapshot: str) -> None:
        """Sandboxes that have its files keep them."""
        run_blocking(self._operations.delete_snapshot(snapshot))

    def fork(self, count: int = 1) -> list[Self]:
        """Makes sandboxes that each have its files, and none of its processes or variables."""
        return [self._of(lifecycle) for lifecycle in run_blocking(self._operations.fork(count))]

    @classmethod
    def _of(cls, lifecycle: Lifecycle) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._lifecycle = lifecycle
        sandbox._operations = Operations(lifecycle, BLOCKING)
        return sandbox

    def run(self, code: str | None = None, **run_options: Unpack[SandboxRunOptions]) -> Result:
        """Runs `code`, a `command` or a `message`, and waits for its end."""
        return run_blocking(self._operations.run(code, **run_options))

    def spawn(self, code: str | None = None, **spawn_options: Unpack[SpawnOptions]) -> Process:
        """Starts what `run` would, and returns once it has started. Without `stdin`, its input stays open."""
        return Process(run_blocking(self._operations.spawn(code, spawn_options)), self)

    def processes(self) -> list[Process]:
        """Those that were spawned, by any caller, and are still running. The oldest is first."""
        return [Process(calls, self) for calls in run_blocking(self._operations.processes())]

    def attach(
        self,
        process: str,
        *,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Process:
        """Finds a process by its `id`, or a running one by its `name`. Reading starts with earlier output."""
        callbacks = {"on_stdout": on_stdout, "on_stderr": on_stderr}
        return Process(run_blocking(self._operations.attach(process, callbacks)), self)

    def install(self, *packages: str, manager: str = "pip", timeout: float | str | None = None) -> Result:
        """Installs with `pip` or `npm`, from the configured index, for as long as the sandbox lasts."""
        return run_blocking(self._operations.install(packages, manager, timeout))

    def changes(self) -> Changes:
        """With `review=True`: the paths that differ from the host's folder, and have not been applied."""
        return run_blocking(self._operations.changes())

    def diff(self) -> str:
        """The changes as a patch for `git apply`."""
        return run_blocking(self._operations.diff())

    def apply(self) -> Changes:
        """Makes the changes in the host's folder, and returns them. The sandbox goes on as it was.

        Raises `ConflictError` if the host has changed one of the files, or if a process that is still running
        has changed one since your last `changes()` or `diff()`.
        """
        return run_blocking(self._operations.apply())

    def discard(self) -> None:
        """Drops the changes, and ends the sandbox's processes. Its next run starts from the host's folder."""
        run_blocking(self._operations.discard())

    def read_file(self, path: StrPath) -> bytes:
        """Raises `TooLargeError` past `download_limit`."""
        return run_blocking(self._operations.read_file(path))

    def write_file(self, path: StrPath, content: str | bytes, *, mode: int | None = None) -> None:
        """Replaces the file in one step, making its folders. Text is written as UTF-8."""
        run_blocking(self._operations.write_file(path, content, mode))

    def upload(self, local: StrPath, path: StrPath) -> None:
        """Copies a file in, with its mode, and without holding it in memory."""
        run_blocking(self._operations.upload(local, path))

    def download(self, path: StrPath, local: StrPath) -> None:
        """Copies a file out, without holding it in memory. Raises `TooLargeError` past `download_limit`."""
        run_blocking(self._operations.download(path, local))

    def upload_folder(
        self, local: StrPath, path: StrPath = ".", *, hide: Sequence[StrPath] = ()
    ) -> list[str]:
        """Copies a folder's contents into `path`. Returns the names that were left out, such as `.env`."""
        return run_blocking(self._operations.upload_folder(local, path, hide))

    def download_folder(self, path: StrPath, local: StrPath, *, protect: bool = True) -> list[str]:
        """Copies a folder's contents into `local`, and nowhere else. Returns the names that were left out.

        Those are links that lead out and, unless `protect` is False, secrets and what the host would run
        without asking, such as git hooks. Raises `TooLargeError` past `download_limit`.
        """
        return run_blocking(self._operations.download_folder(path, local, protect))

    def watch(self, path: StrPath = ".", *, recursive: bool = True) -> Watch:
        """Reports each change in a folder, from the moment that this returns."""
        return Watch(run_blocking(self._operations.watch(path, recursive)), self)

    def list_files(self, path: StrPath = ".") -> list[FileEntry]:
        return run_blocking(self._operations.list_files(path))

    def delete_file(self, path: StrPath, *, recursive: bool = False) -> None:
        """A folder that is not empty needs `recursive`."""
        run_blocking(self._operations.delete_file(path, recursive))
