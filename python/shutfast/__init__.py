"""Runs code that AI agents write in a sandbox, or refuses to run it.

The adapters are the modules `autogen`, `deepagents`, `inspect`, `praisonai` and `dbgpt`.
"""

from shutfast import changes
from shutfast._async_sandbox import AsyncSandbox
from shutfast._batch import run_batch
from shutfast._errors import (
    ConflictError,
    DeniedError,
    InvalidRequestError,
    IsolationUnavailableError,
    NotFoundError,
    QuotaExceededError,
    SandboxLostError,
    ServerBusyError,
    ServerUnavailableError,
    ShutfastError,
    TooLargeError,
    UnauthorizedError,
)
from shutfast._one_shot import run
from shutfast._options import Gate, Options, RunOptions
from shutfast._results import Approval, Changes, Enforcement, FileEntry, Result, SetAside
from shutfast._sandbox import Sandbox

__version__ = "0.1.0"

__all__ = [
    "Approval",
    "AsyncSandbox",
    "Changes",
    "ConflictError",
    "DeniedError",
    "Enforcement",
    "FileEntry",
    "Gate",
    "InvalidRequestError",
    "IsolationUnavailableError",
    "NotFoundError",
    "Options",
    "QuotaExceededError",
    "Result",
    "RunOptions",
    "Sandbox",
    "SandboxLostError",
    "ServerBusyError",
    "ServerUnavailableError",
    "SetAside",
    "ShutfastError",
    "TooLargeError",
    "UnauthorizedError",
    "changes",
    "run",
    "run_batch",
]
