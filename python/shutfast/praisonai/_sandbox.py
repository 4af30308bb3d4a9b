"""PraisonAI's `SandboxProtocol`."""

from __future__ import annotations

import logging
import posixpath
import shlex
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from praisonaiagents.sandbox import (
    ResourceLimits,
    SandboxConfig,
    SandboxResult,
    SandboxStatus,
    SecurityPolicy,
)

from shutfast._errors import DeniedError, InvalidRequestError, NotFoundError, ShutfastError, TooLargeError
from shutfast._import_guard import WritableImportError
from shutfast._lifecycle import Lifecycle
from shutfast._modes import ASYNC, BLOCKING, run_blocking
from shutfast._operations import Operations
from shutfast._options import PYTHON_NAMES, Options, check_options, refuse_sources, wrong_type
from shutfast._results import Enforcement, Result, require_features, with_notes
from shutfast._server import Server, profile_limits
from shutfast.praisonai import _policy, _screening
from shutfast.praisonai._host import read_on_host
from shutfast.praisonai._mirror import copy_workspace
from shutfast.praisonai._rlimits import with_rlimits

if TYPE_CHECKING:
    from typing_extensions import Unpack

FILE_ERRORS = (DeniedError, InvalidRequestError, NotFoundError, TooLargeError)
_LANGUAGES = {".sh": "bash", ".bash": "bash", ".js": "javascript"}

logger = logging.getLogger("shutfast")


def can_run(options: Mapping[str, Any]) -> bool:
    """PraisonAI asks only for yes or no, so the reason for a no is logged."""
    try:
        return bool(Server(options).profile())
    except ShutfastError as error:
        logger.warning("shutfast is not available: %s", error)
        return False


class ShutfastSandbox:
    """Takes its policy from `config`. `options` add what that has no field for, such as `url`."""

    def __init__(self, config: SandboxConfig | None = None, **options: Unpack[Options]) -> None:
        if config is not None and not isinstance(config, SandboxConfig):
            raise wrong_type("config", config, "a SandboxConfig")
        # With no config it is PraisonAI's default for a model's tools, each of which needs a shell.
        for_tools = SecurityPolicy(allow_subprocess=True)
        self.config = config or SandboxConfig(sandbox_type="shutfast", security_policy=for_tools)
        self._own = _policy.installed_options | check_options(options)
        refuse_sources(self._own)
        _policy.check_waivers(self._own)
        for name in _policy.SET_BY_CONFIG:
            if name in self._own:
                raise InvalidRequestError(f"`{name}` comes from the SandboxConfig here", "set it there")
        self._lock = threading.Lock()
        self._sandbox: Operations | None = None

    @property
    def sandbox_type(self) -> str:
        return "shutfast"

    @property
    def is_available(self) -> bool:
        return can_run(self._own)

    def get_status(self) -> dict[str, Any]:
        sandbox = self._sandbox
        running = sandbox.lifecycle.running if sandbox else None
        return {
            "available": self.is_available,
            "type": self.sandbox_type,
            "running": running is not None,
            "enforcement": running.enforcement if running else None,
        }

    async def start(self) -> None:
        await self._started()

    async def stop(self) -> None:
        await ASYNC.uninterrupted(self._stop)

    async def cleanup(self) -> None:
        await self.stop()

    async def reset(self) -> None:
        await self.stop()
        await self.start()

    async def execute(
        self,
        code: str,
        language: str = "python",
        limits: ResourceLimits | None = None,
        env: dict[str, str] | None = None,
        working_dir: str | None = None,
    ) -> SandboxResult:
        return await self._run(code, language.lower(), limits, env, working_dir)

    async def execute_file(
        self,
        file_path: str,
        args: list[str] | None = None,
        limits: ResourceLimits | None = None,
        env: dict[str, str] | None = None,
    ) -> SandboxResult:
        try:
            code = await self._source_of(file_path)
        except DeniedError as error:
            return _refused(error)
        if code is None:
            return SandboxResult(status=SandboxStatus.FAILED, error=f"File not found: {file_path}")
        language = _LANGUAGES.get(Path(file_path).suffix.lower(), "python")
        return await self._run(code, language, limits, env, None, args)

    async def run_command(
        self,
        command: str | list[str],
        limits: ResourceLimits | None = None,
        env: dict[str, str] | None = None,
        working_dir: str | None = None,
        shell: bool | None = None,
    ) -> SandboxResult:
        """Text is a shell line, unless `shell` is false. A list is a program and its arguments."""
        if not isinstance(command, str):
            line = shlex.join(command)
        elif shell is False:
            line = shlex.join(shlex.split(command))
        else:
            line = command
        grants = await self._grants()
        cwd = self._inside(working_dir or ".")
        own_folders = ["/workspace", self._inside("."), *grants["read"], *grants["write"]]
        try:
            _screening.check_command(self.config, line, wants_shell=bool(shell))
            _screening.check_paths(self.config, line, cwd, own_folders)
        except DeniedError as error:
            return _refused(error)
        return await self._run(line, "bash", limits, env, working_dir)

    async def write_file(self, path: str, content: str | bytes) -> bool:
        sandbox = await self._started()
        try:
            await sandbox.write_file(self._inside(path), content)
        except FILE_ERRORS as error:
            logger.warning("%s", error)
            return False
        return True

    async def read_file(self, path: str) -> str | bytes | None:
        content = await self._read(path)
        if content is None:
            return None
        try:
            return content.decode()
        except UnicodeDecodeError:
            return content

    async def list_files(self, path: str = "/") -> list[str]:
        """Every file beneath `path`. As for PraisonAI's own sandboxes, `/` means the working folder."""
        top = self._inside("." if path == "/" else path)
        return await _files_beneath(await self._started(), top)

    def _inside(self, path: str) -> str:
        return posixpath.normpath(posixpath.join("/workspace", self.config.working_dir, path))

    async def _read(self, path: str) -> bytes | None:
        sandbox = await self._started()
        # None means that there is no such file, so one that is too large raises.
        with suppress(DeniedError, InvalidRequestError, NotFoundError):
            return await sandbox.read_file(self._inside(path))
        return None

    async def _source_of(self, path: str) -> str | None:
        content = await self._read(path)
        if content is None:
            grants = await self._grants()
            withheld = [*grants["write"], *grants.get("hidden", [])]
            content = await ASYNC.file_io(lambda: read_on_host(path, _policy.blocked(self.config), withheld))
        return None if content is None else content.decode(errors="replace")

    async def _run(
        self,
        code: str,
        language: str,
        limits: ResourceLimits | None,
        env: dict[str, str] | None,
        folder: str | None,
        args: list[str] | None = None,
    ) -> SandboxResult:
        if language in PYTHON_NAMES:
            try:
                _screening.check_python(self.config, code)
            except DeniedError as error:
                return _refused(error)
        limits = limits or self.config.resource_limits
        env = check_options({"env": {**self.config.env, **self._own.get("env", {}), **(env or {})}})["env"]
        may_write = self.config.security_policy.allow_file_write
        code, env = with_rlimits(code, language, env or {}, limits.max_open_files, may_write)
        cwd = self._inside(folder or ".")
        async with self._sandbox_for(limits, cwd) as (sandbox, timeout):
            started = time.time()
            try:
                result = await sandbox.run(
                    code, language=language, args=args, env=env, cwd=cwd, timeout=timeout, stateful=False
                )
            except (DeniedError, InvalidRequestError, TooLargeError) as error:
                return _refused(error)
        return _translated(result, started)

    @asynccontextmanager
    async def _sandbox_for(self, limits: ResourceLimits, cwd: str) -> AsyncIterator[tuple[Operations, float]]:
        """Gives the sandbox and the timeout for a call.

        A sandbox's limits are fixed, so a call with others gets a second one, with a copy of the workspace.
        """
        main = await self._started()
        running = await main.start()
        allowed = {}
        if not running.server.is_operator:
            profile = await running.server.fetch_profile(ASYNC)
            allowed = profile["limits"]
        options = check_options(_policy.translate(self.config, limits, self._own, allowed))
        timeout = options["timeout"]
        differs_only_in_timeout = options == {**main.lifecycle.options, "timeout": timeout}
        if differs_only_in_timeout:
            yield main, timeout
            return
        self._require_shared_folders(running.enforcement, cwd)
        # A host folder is in both already. A profile's is known by its path among the grants.
        write_grants = running.enforcement["grants"]["write"]
        is_on_host = "workspace" in options or running.enforcement["workspace"] in write_grants
        second = await ASYNC.uninterrupted(lambda: self._open(options, limits))
        try:
            if is_on_host:
                yield second, timeout
            else:
                copied = await copy_workspace(main, second, {})
                yield second, timeout
                await copy_workspace(second, main, copied)
        finally:
            await second.close()

    def _require_shared_folders(self, enforcement: Enforcement, cwd: str) -> None:
        grants = enforcement["grants"]
        in_both = ["/workspace", *grants["read"], *grants["write"]]
        for folder in self._inside("."), cwd:
            if not any(PurePosixPath(folder).is_relative_to(top) for top in in_both):
                remedy = f"a second sandbox would not have the files in {folder}: set them in the config"
                raise _policy.cannot_enforce("limits", remedy)

    async def _grants(self) -> dict[str, list[str]]:
        sandbox = await self._started()
        running = await sandbox.start()
        return running.enforcement["grants"]

    async def _started(self) -> Operations:
        return self._sandbox or await ASYNC.uninterrupted(self._start)

    def _start(self) -> Operations:
        with self._lock:
            if self._sandbox is None:
                limits = self.config.resource_limits
                options = _policy.translate(self.config, limits, self._own, profile_limits(self._own))
                self._sandbox = self._open(check_options(options), limits)
            return self._sandbox

    def _open(self, options: Mapping[str, Any], limits: ResourceLimits) -> Operations:
        """Blocks while it starts a sandbox and checks that against the config."""
        lifecycle = Lifecycle(options)
        blocking = Operations(lifecycle, BLOCKING)
        try:
            enforcement = lifecycle.start().enforcement
            require_features(enforcement, "PraisonAI", "private_tmp")
            _policy.confirm(self.config, limits, enforcement)
            for path in _policy.blocked_by_caller(self.config):
                if _exists(blocking, path):
                    raise _policy.cannot_enforce(f"blocked_paths: {path}", "every sandbox has it: unblock it")
            # Only granted folders are the host's. Any other working folder starts empty.
            run_blocking(blocking.request("PUT", "folders", self._inside(".")))
        except WritableImportError as error:
            remedy = (
                'allow a subfolder that holds only data, as in `SandboxConfig.native(["output"])`; '
                f"or, to accept the risk, name {error.path} in `allowed_paths` "
                f"and add {error.path}:/workspace to `mount_paths`"
            )
            raise InvalidRequestError(error.message, remedy) from None
        except BaseException:
            lifecycle.close()
            raise
        return Operations(lifecycle, ASYNC)

    def _stop(self) -> None:
        with self._lock:
            sandbox = self._sandbox
            self._sandbox = None
        if sandbox:
            sandbox.lifecycle.close()


def _exists(blocking: Operations, path: str) -> bool:
    try:
        run_blocking(blocking.request("GET", "files/stat", path))
    except NotFoundError:
        return False
    return True


async def _files_beneath(sandbox: Operations, top: str) -> list[str]:
    files = []
    folders = [top]
    while folders:
        folder = folders.pop()
        # A folder that is missing or unreadable has no files to list.
        with suppress(*FILE_ERRORS):
            for entry in await sandbox.list_files(folder):
                path = posixpath.join(folder, entry.name)
                if entry.type == "directory":
                    folders.append(path)
                else:
                    files.append(path)
    return sorted(files)


def _refused(error: ShutfastError) -> SandboxResult:
    return SandboxResult(status=SandboxStatus.FAILED, error=str(error), metadata={"code": error.code})


def _translated(result: Result, started: float) -> SandboxResult:
    statuses = {"exited": SandboxStatus.FAILED, "timeout": SandboxStatus.TIMEOUT}
    # PraisonAI shows a model `error` in place of `stderr`, so that is only for a run that was cut short.
    has_failed = result.outcome == "exited" and not result.ok
    return SandboxResult(
        execution_id=result.id,
        status=SandboxStatus.COMPLETED if result.ok else statuses.get(result.outcome, SandboxStatus.KILLED),
        exit_code=result.exit_code,
        stdout=result.stdout,
        stderr=with_notes(result.stderr, result) if has_failed else result.stderr,
        duration_seconds=result.duration_ms / 1000,
        started_at=started,
        completed_at=time.time(),
        error=None if result.outcome == "exited" else with_notes("", result).strip(),
        metadata={
            "sandbox_type": "shutfast",
            "enforcement": result.enforcement,
            "truncated": result.truncated,
            "set_aside": result.set_aside,
        },
    )
