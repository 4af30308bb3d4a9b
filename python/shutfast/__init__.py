"""Runs code that AI agents write in a sandbox, or refuses to run it.

The adapters are the modules `autogen`, `deepagents`, `inspect`, `praisonai`, `pydantic_ai` and `dbgpt`.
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
    ProcessEndedError,
    QuotaExceededError,
    SandboxLostError,
    ServerBusyError,
    ServerUnavailableError,
    ShutfastError,
    TooLargeError,
    UnauthorizedError,
    WaitTimeoutError,
)
from shutfast._one_shot import run
from shutfast._options import ConnectOptions, Gate, Options, RunOptions, SandboxRunOptions, SpawnOptions
from shutfast._process import AsyncProcess, Process
from shutfast._results import (
    Approval,
    Changes,
    Enforcement,
    FileChange,
    FileEntry,
    Result,
    SandboxInfo,
    SetAside,
    Usage,
)
from shutfast._sandbox import Sandbox
from shutfast._watches import AsyncWatch, Watch

__version__ = "0.1.0"

__all__ = [
    "Approval",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncWatch",
    "Changes",
    "ConflictError",
    "ConnectOptions",
    "DeniedError",
    "Enforcement",
    "FileChange",
    "FileEntry",
    "Gate",
    "InvalidRequestError",
    "IsolationUnavailableError",
    "NotFoundError",
    "Options",
    "Process",
    "ProcessEndedError",
    "QuotaExceededError",
    "Result",
    "RunOptions",
    "Sandbox",
    "SandboxInfo",
    "SandboxLostError",
    "SandboxRunOptions",
    "ServerBusyError",
    "ServerUnavailableError",
    "SetAside",
    "ShutfastError",
    "SpawnOptions",
    "TooLargeError",
    "UnauthorizedError",
    "Usage",
    "WaitTimeoutError",
    "Watch",
    "changes",
    "run",
    "run_batch",
]
