"""deepagents: one sandbox for `execute` and every file tool."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from shutfast._errors import (
    DeniedError,
    InvalidRequestError,
    NotFoundError,
    ShutfastError,
    TooLargeError,
    needs_extra,
)
from shutfast._lifecycle import Lifecycle, RunningSandbox
from shutfast._modes import ASYNC, BLOCKING, run_blocking
from shutfast._operations import Operations
from shutfast._options import Options, check_options, refuse_sources
from shutfast._results import Enforcement, require_features, with_notes

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["ShutfastBackend"]

# A shell gives this exit code for a command that it may not run.
_NOT_RUN = 126
_FILE_ERRORS = (DeniedError, InvalidRequestError, NotFoundError, TooLargeError)


class ShutfastBackend(BaseSandbox):
    """A sandbox that starts at its first use. The file tools are inherited, and run inside it."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._lifecycle = Lifecycle(check_options(options))
        refuse_sources(self._lifecycle.options)
        self._blocking = Operations(self._lifecycle, BLOCKING)
        self._async = Operations(self._lifecycle, ASYNC)

    def __enter__(self) -> Self:
        run_blocking(_start(self._blocking))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lifecycle.close()

    @property
    def id(self) -> str:
        return run_blocking(_start(self._blocking)).id

    @property
    def enforcement(self) -> Enforcement:
        return run_blocking(_start(self._blocking)).enforcement

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return run_blocking(_execute(self._blocking, command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited one, cancelling this ends the command."""
        return await _execute(self._async, command, timeout)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return run_blocking(_upload(self._blocking, files))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return await _upload(self._async, files)

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return run_blocking(_download(self._blocking, paths))

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return await _download(self._async, paths)


async def _start(sandbox: Operations) -> RunningSandbox:
    running = await sandbox.start()
    # The middleware keeps its own files at the root and in /tmp.
    require_features(running.enforcement, "deepagents", "private_tmp")
    return running


async def _execute(sandbox: Operations, command: str, timeout: int | None) -> ExecuteResponse:
    running = await _start(sandbox)
    try:
        seconds = None
        if timeout is not None:
            # The model picks the timeout, and 0 means no limit.
            seconds = await running.server.clamp_timeout(sandbox.mode, timeout or math.inf)
        result = await sandbox.run(command, language="bash", merge_stderr=True, timeout=seconds)
    except (DeniedError, InvalidRequestError, TooLargeError) as error:
        return ExecuteResponse(output=f"shutfast: {error}\n", exit_code=_NOT_RUN)
    # The file tools parse this, so nothing is added to the output of a command that succeeded.
    # The exception is work that was undone, which the model would otherwise take for done.
    is_complete = result.ok and not result.set_aside
    output = result.stdout if is_complete else with_notes(result.stdout, result)
    return ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.truncated)


async def _upload(sandbox: Operations, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
    await _start(sandbox)
    responses = []
    for path, content in files:
        response = FileUploadResponse(path=path)
        try:
            await sandbox.write_file(_absolute(path), content)
        except _FILE_ERRORS as error:
            response.error = await _error_name(sandbox, error, path)
        responses.append(response)
    return responses


async def _download(sandbox: Operations, paths: list[str]) -> list[FileDownloadResponse]:
    await _start(sandbox)
    responses = []
    for path in paths:
        response = FileDownloadResponse(path=path)
        try:
            response.content = await sandbox.read_file(_absolute(path))
        except _FILE_ERRORS as error:
            response.error = await _error_name(sandbox, error, path)
        responses.append(response)
    return responses


async def _error_name(sandbox: Operations, error: ShutfastError, path: str) -> str:
    """The name that deepagents has for a file's error."""
    if isinstance(error, NotFoundError):
        return "file_not_found"
    if isinstance(error, DeniedError):
        return "permission_denied"
    if isinstance(error, TooLargeError):
        return str(error)
    # A path that cannot be examined is an invalid one.
    with suppress(*_FILE_ERRORS):
        status = await sandbox.request("GET", "files/stat", _absolute(path))
        if status["type"] == "directory":
            return "is_directory"
    return "invalid_path"


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidRequestError(f"{path} is relative", "deepagents uses absolute paths")
    return path
