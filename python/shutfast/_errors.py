"""Why a call gave no result. Code that ran and failed is a result, not an error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class ShutfastError(Exception):
    """`code` is the API's name for the cause, `message` says what happened and `remedy` what to do."""

    code = "internal"

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}"


class InvalidRequestError(ShutfastError, ValueError):
    """An argument is wrong, or asks for more than the server allows. Nothing ran."""

    code = "invalid_request"


class UnauthorizedError(ShutfastError):
    """The token is missing, unknown, expired or revoked."""

    code = "unauthorized"


class DeniedError(ShutfastError):
    """The gate or an approver said no, or the sandbox may not use that path. Nothing ran."""

    code = "denied"


class NotFoundError(ShutfastError):
    """There is no such file or sandbox."""

    code = "not_found"


class ConflictError(ShutfastError):
    """Something has changed meanwhile, such as a host file that reviewed changes would replace."""

    code = "conflict"


class TooLargeError(ShutfastError):
    """A request or file does not fit."""

    code = "too_large"


class QuotaExceededError(ShutfastError):
    """The tenant has too many runs, sandboxes or requests."""

    code = "quota_exceeded"


class IsolationUnavailableError(ShutfastError):
    """The isolation that was asked for could not be proved. Nothing ran."""

    code = "isolation_unavailable"


class SandboxLostError(ShutfastError):
    """The sandbox ended under a run. The code may have run in part."""

    code = "sandbox_lost"


class ServerBusyError(ShutfastError):
    """The run waited for memory as long as the server allows. Nothing ran."""

    code = "server_busy"


class ServerUnavailableError(ShutfastError):
    """No server could be started or reached, or it went away during the call."""

    code = "server_unavailable"


class WaitTimeoutError(ShutfastError, TimeoutError):
    """A wait for a process or its output ran out of time. The process goes on."""

    code = "wait_timeout"


class ProcessEndedError(ShutfastError, EOFError):
    """A process ended before it printed what was awaited, or before it could be given input."""

    code = "process_ended"


_BY_CODE = {kind.code: kind for kind in ShutfastError.__subclasses__()}


def error_from(body: Mapping[str, Any]) -> ShutfastError:
    """The list of codes may grow, so an unknown one is kept on the base class."""
    error = _BY_CODE.get(body["code"], ShutfastError)(body["message"], body["remedy"])
    error.code = body["code"]
    return error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Names the extra to install when an adapter cannot import its framework."""
    try:
        yield
    except ImportError as error:
        message = f"shutfast.{extra} cannot import its framework ({error}); install shutfast[{extra}]"
        raise ImportError(message, name=error.name) from error
