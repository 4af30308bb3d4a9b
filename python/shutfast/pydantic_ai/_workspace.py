"""One sandbox, with the calls and the errors that Pydantic AI expects."""

from __future__ import annotations

import errno
import math
import posixpath
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import anyio
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from shutfast._errors import (
    ConflictError,
    DeniedError,
    InvalidRequestError,
    IsolationUnavailableError,
    NotFoundError,
    TooLargeError,
)
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import ASYNC
from shutfast._operations import Operations
from shutfast._options import Options, check_id, check_options, refuse_sources
from shutfast._os_errors import is_folder, os_error
from shutfast._results import Enforcement, Result, with_notes
from shutfast._server import is_operator, parse_amount

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

PROVIDER = "shutfast"

# A shell gives this exit code for a command that it may not run.
_NOT_RUN = 126
# The kernel follows no more links than this.
_MAX_LINKS = 40
_PATH_ERRORS = (ConflictError, DeniedError, InvalidRequestError, NotFoundError, TooLargeError)


class ShutfastWorkspace:
    """A workspace back end. Its first call creates a sandbox, or attaches to the one that `ref` names.

    The sandbox outlives this object, until `destroy()` or the end of an `async with` block that created it.
    """

    def __init__(self, *, ref: WorkspaceRef | None = None, **options: Unpack[Options]) -> None:
        checked = check_options(options)
        refuse_sources(checked)
        if ref is not None and ref.provider != PROVIDER:
            raise InvalidRequestError(f"the ref is {ref.provider}'s", f"give one of `{PROVIDER}`, or none")
        # Pydantic AI gives a command no timeout unless its tool asks for one.
        defaults = {"timeout": "none"} if is_operator(checked) else {}
        existing = check_id("sandbox", ref.id) if ref else None
        self._lifecycle = Lifecycle(defaults | checked, existing_id=existing)
        self._lifecycle.disown()
        self._sandbox = Operations(self._lifecycle, ASYNC)
        self._ref = ref
        self._is_attached = ref is not None
        self._needs_waking = ref is not None
        self._is_destroyed = False
        self._working_dir: str | None = None

    async def __aenter__(self) -> Self:
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._is_attached:
            with anyio.CancelScope(shield=True):
                await self.destroy()

    @property
    def ref(self) -> WorkspaceRef | None:
        # This also finds a sandbox whose creation went on after its caller was cancelled.
        if self._ref is None and self._lifecycle.running:
            self._ref = WorkspaceRef(provider=PROVIDER, id=self._lifecycle.running.id)
        return self._ref

    async def destroy(self) -> None:
        """Ends the sandbox's processes and removes its files. Host folders that it was given are kept."""
        if self.ref is not None and not self._is_destroyed:
            # One that is gone already needs nothing more.
            with suppress(NotFoundError):
                await self._sandbox.start()
            await self._sandbox.remove()
        self._is_destroyed = True

    async def enforcement(self) -> Enforcement:
        """What was proved when the sandbox started."""
        return (await self._start()).enforcement

    async def working_dir(self) -> str:
        running = await self._start()
        if self._working_dir is None:
            self._working_dir = await self.realpath(running.enforcement["workspace"])
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a command is a list of arguments, or text together with `shell=True`")
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError("`timeout` must be a positive number of seconds, or None")
        running = await self._start()
        options: dict[str, Any] = {"language": "sh"} if shell else {"command": command}
        options |= {"cwd": cwd, "env": env}
        try:
            with _as_unavailable():
                if timeout is not None:
                    options["timeout"] = await running.server.clamp_timeout(ASYNC, timeout)
                result = await self._sandbox.run(command if isinstance(command, str) else None, **options)
        except DeniedError as error:
            # A model wrote the command, and can choose another.
            return CommandResult(exit_code=_NOT_RUN, stdout="", stderr=f"shutfast: {error}\n")
        return _command_result(result, running)

    async def read_bytes(self, path: str) -> bytes:
        async with self._as_file_error(path):
            return await self._sandbox.read_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._as_file_error(path):
            await self._sandbox.write_file(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._as_file_error(path):
            status = await self._sandbox.request("GET", "files/stat", path)
            if status["type"] == "symlink":
                status = await self._sandbox.request("GET", "files/stat", await self.realpath(path))
        return _entry(path, status["type"], status["size"])

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = []
        async with self._as_file_error(path, if_file=errno.ENOTDIR):
            for each in await self._sandbox.list_files(path):
                child = posixpath.join(path, each.name)
                leads_to_folder = each.type == "symlink" and await is_folder(self._sandbox, child)
                entries.append(_entry(child, "directory" if leads_to_folder else each.type, each.size))
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._as_file_error(path, if_file=errno.EEXIST):
            await self._sandbox.request("PUT", "folders", path)

    async def remove(self, path: str) -> None:
        parent, name = posixpath.split(path)
        real = posixpath.normpath(posixpath.join(await self.realpath(parent), name))
        if posixpath.commonpath([real, await self.working_dir()]) == real:
            raise ValueError(f"{path} holds the working folder, so it is not removed")
        async with self._as_file_error(path):
            await self._sandbox.delete_file(path, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        async with self._as_file_error(dst):
            await self._sandbox.request("POST", "files/move", src, to=dst)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except OSError:
            return False
        return True

    async def realpath(self, path: str) -> str:
        """Uses only file calls, so the gate has nothing to judge."""
        await self._start()
        current = "/" if path.startswith("/") else await self.working_dir()
        remaining = path.split("/")
        links = 0
        while remaining:
            step = posixpath.normpath(posixpath.join(current, remaining.pop(0)))
            target = None if step == current else await self._link_target(step)
            if target is None:
                current = step
                continue
            links += 1
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, "Too many levels of symbolic links", path)
            remaining[:0] = target.split("/")
            if target.startswith("/"):
                current = "/"
        return current

    async def _link_target(self, path: str) -> str | None:
        # A name that is missing or out of reach stays as it was written.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            async with self._as_file_error(path):
                status: dict[str, str] = await self._sandbox.request("GET", "files/stat", path)
                return status.get("link_target")
        return None

    async def _start(self) -> RunningSandbox:
        if self._is_destroyed:
            raise WorkspaceUnavailableError("this workspace was destroyed")
        with _as_unavailable():
            running = await self._sandbox.start()
            if self._needs_waking:
                await self._sandbox.keep()
                if (await self._sandbox.info())["status"] == "paused":
                    await self._sandbox.resume()
                self._needs_waking = False
        return running

    @asynccontextmanager
    async def _as_file_error(self, path: str, if_file: int = errno.EINVAL) -> AsyncIterator[None]:
        await self._start()
        with _as_unavailable():
            try:
                yield
            except _PATH_ERRORS as error:
                raise await os_error(self._sandbox, error, path, path, if_file) from error


@contextmanager
def _as_unavailable() -> Iterator[None]:
    """Other errors, such as a server that is down, pass as they are, so that a durable run tries again."""
    try:
        yield
    except (NotFoundError, IsolationUnavailableError) as error:
        raise WorkspaceUnavailableError(str(error)) from error


def _entry(path: str, kind: str, size: int) -> FileEntry:
    name = posixpath.basename(path)
    return FileEntry(name=name, path=path, is_dir=kind == "directory", size=size if kind == "file" else None)


def _command_result(result: Result, sandbox: RunningSandbox) -> CommandResult:
    notes = with_notes("", result).strip()
    if result.outcome == "timeout":
        raise WorkspaceTimeoutError(notes, stdout=result.stdout, stderr=result.stderr)
    # A caller that cancels gets no result, so someone has removed or stopped the sandbox.
    if result.outcome == "cancelled":
        raise WorkspaceUnavailableError(notes)
    if result.truncated:
        limit = int(parse_amount(sandbox.limits["output"]))
        message = f"the command printed more than {limit} bytes; send its output to a file"
        raise WorkspaceOutputLimitError(message, limit=limit, stdout=result.stdout, stderr=result.stderr)
    # Tools parse the output of a command that succeeded. Work that was undone must still be told.
    is_complete = result.ok and not result.set_aside
    stderr = result.stderr if is_complete else with_notes(result.stderr, result)
    return CommandResult(exit_code=result.exit_code, stdout=result.stdout, stderr=stderr)
