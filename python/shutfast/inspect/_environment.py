"""One sample's sandbox, with the calls and the errors that Inspect expects."""

from __future__ import annotations

import errno
import os
import posixpath
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from shutfast._errors import (
    DeniedError,
    InvalidRequestError,
    IsolationUnavailableError,
    NotFoundError,
    SandboxLostError,
    ServerBusyError,
    ServerUnavailableError,
    ShutfastError,
    TooLargeError,
)
from shutfast._lifecycle import Lifecycle
from shutfast._modes import ASYNC
from shutfast._operations import Operations
from shutfast._options import RunOptions, check_options
from shutfast._os_errors import os_error
from shutfast._results import Enforcement, Result, require_features, with_notes
from shutfast._runs import build_request, submit
from shutfast._server import is_operator, parse_amount
from shutfast.inspect._config import ShutfastConfig, options_of

# Inspect gives each call its own limits, and no timeout unless the task asks for one.
_OPERATOR_DEFAULTS = {"timeout": "none", "output_limit": "4G"}
# More input goes through a file, since a request holds 64 MiB and JSON can make text six times longer.
_MAX_INLINE_INPUT = 8 << 20
# Inspect requires that nothing which is put ahead of a command be looked up on the PATH.
_READ_FILE_AND_RUN = 'exec <"$0" && /bin/rm -f "$0" && exec "$@"'
_CANNOT_RUN = 126
_UNAVAILABLE = (IsolationUnavailableError, SandboxLostError, ServerBusyError, ServerUnavailableError)


@sandboxenv(name="shutfast")
class ShutfastSandboxEnvironment(SandboxEnvironment):
    """A persistent sandbox, in an image or on the host's system. It has one user."""

    def __init__(self, config: SandboxEnvironmentConfigType | None = None) -> None:
        super().__init__()
        options = options_of(config)
        self._cwd: str = options.pop("cwd", ".")
        if is_operator(options):
            options = _OPERATOR_DEFAULTS | options
        self._sandbox = Operations(Lifecycle(options), ASYNC)
        self._own_names: list[str] | None = None

    @classmethod
    def config_files(cls) -> list[str]:
        # A Dockerfile is found only to be refused. Its task would otherwise run with none of its tools.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ShutfastConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Pulls the image and proves the policy, so that a refusal comes before any model is called."""
        await cls.sample_cleanup(task_name, config, await cls.sample_init(task_name, config, {}), False)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        environment = cls(config)
        try:
            # Inspect keeps its own files in /tmp and /var/tmp.
            require_features(await environment.enforcement(), "Inspect", "private_tmp")
            if environment._cwd != ".":
                await environment._sandbox.run(None, command=["mkdir", "-p", "--", environment._cwd])
        except BaseException:
            await environment._close()
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def enforcement(self) -> Enforcement:
        """What was proved when the sandbox started."""
        return (await self._sandbox.start()).enforcement

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        await self._check_user(user)
        options = {"command": cmd, "stdin": input, "cwd": self._path(cwd or "."), "env": env}
        if input is not None and len(input) > _MAX_INLINE_INPUT:
            file = f"/tmp/.input-{uuid.uuid4().hex}"
            await self.write_file(file, input)
            options |= {"command": ["/bin/sh", "-c", _READ_FILE_AND_RUN, file, *cmd], "stdin": None}
        try:
            with _as_unavailable(NotFoundError):
                result = await self._run(options, timeout)
        except DeniedError as error:
            raise PermissionError(errno.EACCES, str(error), cmd[0]) from error
        except (InvalidRequestError, TooLargeError) as error:
            # A model may have written the command, and can mend it.
            return ExecResult(False, _CANNOT_RUN, "", f"shutfast: {error}\n")
        return _exec_result(result, cmd[0])

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._check_user(user)
        async with self._as_file_error(file):
            await self._sandbox.write_file(self._path(file), contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        await self._check_user(user)
        content = bytearray()
        async with self._as_file_error(file), self._sandbox.stream("GET", "files", self._path(file)) as reply:
            while block := await reply.read_block():
                content += block
                if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else bytes(content)

    async def _run(self, options: dict[str, Any], timeout: int | None) -> Result:
        running = await self._sandbox.start()
        server = running.server
        if timeout:
            options = options | {"timeout": await server.clamp_timeout(ASYNC, timeout)}
        checked = check_options(options, RunOptions.__optional_keys__)
        request = build_request(server, None, checked)
        # The server's limit is for both streams together.
        output_limit = 2 * SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        request["limits"]["output"] = str(min(output_limit, parse_amount(running.limits["output"])))
        return await submit(ASYNC, server, f"{running.route}/runs", request, checked)

    async def _close(self) -> None:
        # A sample that was interrupted is cleaned up inside a cancelled scope.
        with anyio.CancelScope(shield=True):
            await self._sandbox.close()

    def _path(self, path: str) -> str:
        return path if self._cwd == "." else posixpath.join(self._cwd, path)

    async def _check_user(self, user: str | None) -> None:
        if user is None:
            return
        if self._own_names is None:
            self._own_names = (await self.exec(["/bin/sh", "-c", "id -u; id -un"], cwd="/")).stdout.split()
        if user not in self._own_names:
            message = f"a shutfast sandbox has one user, so nothing can be done as {user!r}"
            raise SandboxUserUnsupportedError(message)

    @asynccontextmanager
    async def _as_file_error(self, file: str) -> AsyncIterator[None]:
        try:
            with _as_unavailable():
                yield
        except ShutfastError as error:
            with _as_unavailable(NotFoundError):
                raise await os_error(self._sandbox, error, self._path(file), name=file) from error


@contextmanager
def _as_unavailable(*others: type[ShutfastError]) -> Iterator[None]:
    kinds: tuple[type[ShutfastError], ...] = (*_UNAVAILABLE, *others)
    try:
        yield
    except kinds as error:
        raise SandboxUnavailableError(str(error)) from error


def _exec_result(result: Result, program: str) -> ExecResult[str]:
    if result.outcome == "timeout":
        raise SandboxTimeoutError(
            with_notes("", result).strip(), result.stdout + result.stderr, reason="command"
        )
    longest = max(len(result.stdout_bytes), len(result.stderr_bytes))
    if result.truncated or longest > SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
        raise OutputLimitExceededError(limit, result.stdout + result.stderr)
    is_denied = any(os.strerror(errno.EACCES) in note for note in result.notes)
    if result.exit_code == _CANNOT_RUN and not result.stderr and is_denied:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), program)
    # Scorers parse the output of a command that succeeded.
    stderr = result.stderr if result.ok else with_notes(result.stderr, result)
    return ExecResult(result.ok, result.exit_code, result.stdout, stderr)
