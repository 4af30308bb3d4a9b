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
from shutfast._options import Options, refuse_sources
from shutfast._results import Enforcement, explained, require_features
from shutfast._sandbox import Sandbox
from shutfast._threads import in_thread

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["ShutfastBackend"]

# As a shell reports a command that it may not run.
_NOT_RUN = 126
_ONE_FILES_FAULT = (DeniedError, InvalidRequestError, NotFoundError, TooLargeError)


class ShutfastBackend(BaseSandbox):
    """A sandbox that starts at its first use. The file tools are inherited, and run inside it."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._sandbox = Sandbox(**options)
        refuse_sources(self._sandbox._options)

    def __enter__(self) -> Self:
        self._ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sandbox.close()

    @property
    def id(self) -> str:
        return self._ready().id

    @property
    def enforcement(self) -> Enforcement:
        return self._ready().enforcement

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        sandbox = self._ready()
        try:
            seconds = self._seconds(timeout)
            result = sandbox.run(command, language="bash", merge_stderr=True, timeout=seconds)
        except (DeniedError, InvalidRequestError, TooLargeError) as error:
            return ExecuteResponse(output=f"shutfast: {error}\n", exit_code=_NOT_RUN)
        # The file tools parse this, so nothing is added to the output of a command that reached its end.
        # The exception is work that was undone, which the model would otherwise take for done.
        is_complete = result.outcome == "exited" and not result.set_aside
        output = result.stdout if is_complete else explained(result.stdout, result)
        return ExecuteResponse(output=output, exit_code=result.exit_code, truncated=result.truncated)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Unlike the inherited one, cancelling this ends the command."""
        return await in_thread(lambda: self.execute(command, timeout=timeout))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        sandbox, responses = self._ready(), []
        for path, content in files:
            response = FileUploadResponse(path=path)
            try:
                sandbox.write_file(_absolute(path), content)
            except _ONE_FILES_FAULT as error:
                response.error = self._name_of(error, path)
            responses.append(response)
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        sandbox, responses = self._ready(), []
        for path in paths:
            response = FileDownloadResponse(path=path)
            try:
                response.content = sandbox.read_file(_absolute(path))
            except _ONE_FILES_FAULT as error:
                response.error = self._name_of(error, path)
            responses.append(response)
        return responses

    def _ready(self) -> Sandbox:
        # The middleware keeps its own files at the root and in /tmp.
        require_features(self._sandbox.enforcement, "deepagents", "private_root", "private_tmp")
        return self._sandbox

    def _seconds(self, asked: int | None) -> float | str | None:
        """The model picks `asked`, and 0 means no limit."""
        return None if asked is None else self._sandbox._server.timeout_within(asked or math.inf)

    def _name_of(self, error: ShutfastError, path: str) -> str:
        if isinstance(error, NotFoundError):
            return "file_not_found"
        if isinstance(error, DeniedError):
            return "permission_denied"
        if isinstance(error, TooLargeError):
            return str(error)
        with suppress(*_ONE_FILES_FAULT):
            if self._sandbox._file_call("GET", "files/stat", _absolute(path))["type"] == "directory":
                return "is_directory"
        return "invalid_path"


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidRequestError(f"{path} is relative", "deepagents uses absolute paths")
    return path
