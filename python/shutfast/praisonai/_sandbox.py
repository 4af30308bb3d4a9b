"""PraisonAI's `SandboxProtocol`."""

from __future__ import annotations

import logging
import posixpath
import shlex
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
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
from shutfast._options import Options, checked, refuse_sources, wrong_type
from shutfast._results import Result, explained, require_features
from shutfast._sandbox import Sandbox
from shutfast._server import Server
from shutfast._threads import in_thread
from shutfast.praisonai import _policy, _screening
from shutfast.praisonai._host import read_on_host
from shutfast.praisonai._mirror import lent_workspace
from shutfast.praisonai._rlimits import PYTHON_NAMES, limited

if TYPE_CHECKING:
    from typing_extensions import Unpack

FILE_FAULTS = (DeniedError, InvalidRequestError, NotFoundError, TooLargeError)
_LANGUAGES = {".sh": "bash", ".bash": "bash", ".js": "javascript"}

logger = logging.getLogger("shutfast")


def can_run(options: Mapping[str, Any]) -> bool:
    """PraisonAI asks only for yes or no, so the reason for a no is logged."""
    try:
        return bool(Server(options).profile)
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
        self._own = checked(options)
        refuse_sources(self._own)
        for name in self._own.keys() & _policy.SET_BY_CONFIG:
            raise InvalidRequestError(f"`{name}` comes from the SandboxConfig here", "set it there")
        self._lock = threading.Lock()
        self._running: Sandbox | None = None

    @property
    def sandbox_type(self) -> str:
        return "shutfast"

    @property
    def is_available(self) -> bool:
        return can_run(self._own)

    def get_status(self) -> dict[str, Any]:
        running = self._running
        return {
            "available": self.is_available,
            "type": self.sandbox_type,
            "running": running is not None,
            "enforcement": running.enforcement if running else None,
        }

    async def start(self) -> None:
        await in_thread(self._ready)

    async def stop(self) -> None:
        await in_thread(self._stop)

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
        return await in_thread(lambda: self._run(code, language.lower(), limits, env, working_dir))

    async def execute_file(
        self,
        file_path: str,
        args: list[str] | None = None,
        limits: ResourceLimits | None = None,
        env: dict[str, str] | None = None,
    ) -> SandboxResult:
        def work() -> SandboxResult:
            try:
                code = self._source_of(file_path)
            except DeniedError as error:
                return _refused(error)
            if code is None:
                return SandboxResult(status=SandboxStatus.FAILED, error=f"File not found: {file_path}")
            language = _LANGUAGES.get(Path(file_path).suffix.lower(), "python")
            return self._run(code, language, limits, env, None, args)

        return await in_thread(work)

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

        def work() -> SandboxResult:
            grants = self._ready().enforcement["grants"]
            cwd = self._inside(working_dir or ".")
            own_folders = ["/workspace", self._inside("."), *grants["read"], *grants["write"]]
            try:
                _screening.check_command(self.config, line, wants_shell=bool(shell))
                _screening.check_paths(self.config, line, cwd, own_folders)
            except DeniedError as error:
                return _refused(error)
            return self._run(line, "bash", limits, env, working_dir)

        return await in_thread(work)

    async def write_file(self, path: str, content: str | bytes) -> bool:
        def work() -> bool:
            sandbox = self._ready()
            try:
                sandbox.write_file(self._inside(path), content)
            except FILE_FAULTS as error:
                logger.warning("%s", error)
                return False
            return True

        return await in_thread(work)

    async def read_file(self, path: str) -> str | bytes | None:
        content = await in_thread(lambda: self._read(path))
        with suppress(UnicodeDecodeError):
            return None if content is None else content.decode()
        return content

    async def list_files(self, path: str = "/") -> list[str]:
        """Every file beneath `path`. As for PraisonAI's own sandboxes, `/` means the working folder."""
        top = self._inside("." if path == "/" else path)
        return await in_thread(lambda: _files_beneath(self._ready(), top))

    def _inside(self, path: str) -> str:
        return posixpath.normpath(posixpath.join("/workspace", self.config.working_dir, path))

    def _read(self, path: str) -> bytes | None:
        sandbox = self._ready()
        # None means that there is no such file, so one that is too large raises.
        with suppress(DeniedError, InvalidRequestError, NotFoundError):
            return sandbox.read_file(self._inside(path))
        return None

    def _source_of(self, path: str) -> str | None:
        content = self._read(path)
        if content is None:
            grants = self._ready().enforcement["grants"]
            withheld = [*grants["write"], *grants.get("hidden", [])]
            content = read_on_host(path, _policy.blocked(self.config), withheld)
        return None if content is None else content.decode(errors="replace")

    def _run(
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
        env = checked({"env": {**self.config.env, **self._own.get("env", {}), **(env or {})}})["env"]
        may_write = self.config.security_policy.allow_file_write
        code, env = limited(code, language, env or {}, limits.max_open_files, may_write)
        cwd = self._inside(folder or ".")
        with self._under(limits, cwd) as (sandbox, timeout):
            started = time.time()
            try:
                result = sandbox.run(
                    code, language=language, args=args, env=env, cwd=cwd, timeout=timeout, stateful=False
                )
            except (DeniedError, InvalidRequestError, TooLargeError) as error:
                return _refused(error)
        return _translated(result, started)

    @contextmanager
    def _under(self, limits: ResourceLimits, cwd: str) -> Iterator[tuple[Sandbox, float]]:
        """A sandbox's limits are fixed, so a call with others gets another, with a copy of the folder."""
        main = self._ready()
        options = checked(_policy.translate(self.config, limits, self._own))
        if options | {"timeout": None} == main._options | {"timeout": None}:
            yield main, options["timeout"]
            return
        grants = main.enforcement["grants"]
        in_both = ["/workspace", *grants["read"], *grants["write"]]
        for folder in self._inside("."), cwd:
            if not any(PurePosixPath(folder).is_relative_to(top) for top in in_both):
                remedy = f"a second sandbox would not have the files in {folder}: set them in the config"
                raise _policy.cannot_hold("limits", remedy)
        # A host folder is in both already. A profile's is known by its path among the grants.
        is_on_host = "workspace" in options or main.enforcement["workspace"] in grants["write"]
        with (
            closing(self._open(limits)) as other,
            nullcontext() if is_on_host else lent_workspace(main, other),
        ):
            yield other, options["timeout"]

    def _ready(self) -> Sandbox:
        with self._lock:
            if self._running is None:
                self._running = self._open(self.config.resource_limits)
            return self._running

    def _open(self, limits: ResourceLimits) -> Sandbox:
        sandbox = Sandbox(**_policy.translate(self.config, limits, self._own))
        try:
            require_features(sandbox.enforcement, "PraisonAI", "private_root")
            _policy.confirm(self.config, limits, sandbox.enforcement)
            for path in _policy.blocked_by_caller(self.config):
                with suppress(NotFoundError):
                    sandbox._file_call("GET", "files/stat", path)
                    raise _policy.cannot_hold(f"blocked_paths: {path}", "every sandbox has it: unblock it")
            # Only granted folders are the host's. Any other working folder starts empty.
            sandbox._file_call("PUT", "folders", self._inside("."))
        except WritableImportError as error:
            remedy = (
                'allow a subfolder that holds only data, as in `SandboxConfig.native(["output"])`; '
                f"or, to accept the risk, name {error.path} in `allowed_paths` "
                f"and add {error.path}:/workspace to `mount_paths`"
            )
            raise InvalidRequestError(error.message, remedy) from None
        except BaseException:
            sandbox.close()
            raise
        return sandbox

    def _stop(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running:
            running.close()


def _files_beneath(sandbox: Sandbox, top: str) -> list[str]:
    files: list[str] = []
    folders = [top]
    for folder in folders:
        with suppress(*FILE_FAULTS):
            for entry in sandbox.list_files(folder):
                (folders if entry.type == "directory" else files).append(posixpath.join(folder, entry.name))
    return sorted(files)


def _refused(error: ShutfastError) -> SandboxResult:
    return SandboxResult(status=SandboxStatus.FAILED, error=str(error), metadata={"code": error.code})


def _translated(result: Result, started: float) -> SandboxResult:
    endings = {"exited": SandboxStatus.FAILED, "timeout": SandboxStatus.TIMEOUT}
    return SandboxResult(
        execution_id=result.id,
        status=SandboxStatus.COMPLETED if result.ok else endings.get(result.outcome, SandboxStatus.KILLED),
        exit_code=result.exit_code,
        stdout=result.stdout,
        stderr=result.stderr,
        duration_seconds=result.duration_ms / 1000,
        started_at=started,
        completed_at=time.time(),
        error=None if result.outcome == "exited" else explained("", result).strip(),
        metadata={
            "sandbox_type": "shutfast",
            "enforcement": result.enforcement,
            "truncated": result.truncated,
            "set_aside": result.set_aside,
        },
    )
