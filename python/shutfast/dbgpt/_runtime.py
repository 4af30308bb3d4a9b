"""DB-GPT's `SandboxRuntime`, in place of the one that runs on the host."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from typing import Any

from dbgpt_sandbox.sandbox.execution_layer.base import (
    ExecutionResult,
    ExecutionStatus,
    SandboxRuntime,
    SandboxSession,
    SessionConfig,
)

from shutfast._errors import InvalidRequestError, ShutfastError
from shutfast._modes import ASYNC
from shutfast._results import Enforcement, Result, with_notes
from shutfast._server import Server
from shutfast.dbgpt import _charts, _job
from shutfast.dbgpt._conversation import uploads

_STATUS = {
    "timeout": ExecutionStatus.TIMEOUT,
    "out_of_memory": ExecutionStatus.RESOURCE_LIMIT,
    "out_of_disk": ExecutionStatus.RESOURCE_LIMIT,
}


class _Session(SandboxSession):
    """Each execution is a new process, and the working folder is all that lasts between them."""

    def __init__(self, session_id: str, config: SessionConfig) -> None:
        super().__init__(session_id, config)
        self._uploads = uploads()
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._enforcement: Enforcement | None = None
        self.work_dir: str = config.working_dir

    async def start(self) -> bool:
        # To DB-GPT the default is no host path, but a request for a new folder.
        if self.work_dir == "/workspace" or not os.path.isabs(self.work_dir or ""):
            self._temporary = tempfile.TemporaryDirectory(prefix="shutfast-dbgpt-")
            self.work_dir = self._temporary.name
        self._is_active = True
        return True

    async def stop(self) -> bool:
        if self._temporary:
            self._temporary.cleanup()
        self._is_active = False
        return True

    async def execute(self, code: str) -> ExecutionResult:
        self.update_last_accessed()
        try:
            result = await self._run(code)
        except ShutfastError as error:
            return ExecutionResult(status=ExecutionStatus.ERROR, error=f"shutfast: {error}", exit_code=125)
        self._enforcement = result.enforcement
        status = ExecutionStatus.SUCCESS if result.ok else _STATUS.get(result.outcome, ExecutionStatus.ERROR)
        return ExecutionResult(
            status=status,
            output=result.stdout,
            error=with_notes(result.stderr, result),
            execution_time=result.duration_ms / 1000,
            memory_usage=result.usage["peak_memory_bytes"],
            exit_code=result.exit_code,
        )

    async def get_status(self) -> dict[str, Any]:
        return {
            "session_id": self.session_id,
            "status": "running" if self.is_active else "stopped",
            "work_dir": self.work_dir,
            "enforcement": self._enforcement,
        }

    def has_temporary_files(self) -> bool:
        return self.is_active and self._temporary is not None and bool(os.listdir(self._temporary.name))

    async def _run(self, code: str) -> Result:
        if not self.is_active:
            raise InvalidRequestError("nothing ran: the session has stopped", "create another")
        config = self.config
        return await _job.run_job(
            ASYNC,
            Path(os.path.abspath(self.work_dir)),
            self._uploads,
            code,
            seconds=config.timeout,
            memory=config.max_memory,
            cpus=config.max_cpus,
            offline=config.network_disabled,
            charts=_charts.in_shell_output if _charts.SHELL_TRIGGER in code.lower() else None,
            language=config.language,
            env=config.environment_vars,
            stateful=False,
        )


class ShutfastRuntime(SandboxRuntime):
    def __init__(self, runtime_id: str = "shutfast") -> None:
        super().__init__(runtime_id)

    async def create_session(self, session_id: str, config: SessionConfig) -> SandboxSession:
        if session_id in self.sessions:
            raise InvalidRequestError(f"the session {session_id} exists", "destroy it, or choose another id")
        session = _Session(session_id, config)
        self.sessions[session_id] = session
        await session.start()
        return session

    async def destroy_session(self, session_id: str) -> bool:
        session = self.sessions.pop(session_id, None)
        return session is not None and bool(await session.stop())

    async def list_sessions(self) -> list[str]:
        return list(self.sessions)

    async def get_session(self, session_id: str) -> SandboxSession | None:
        return self.sessions.get(session_id)

    async def cleanup_expired_sessions(self, max_idle_time: int = 3600) -> int:
        """An idle session has no process to stop, and one that would lose files is left for its owner."""
        idle = [
            name
            for name, each in self.sessions.items()
            if time.time() - each.last_accessed > max_idle_time and not each.has_temporary_files()
        ]
        return sum([await self.destroy_session(name) for name in idle])

    async def health_check(self) -> dict[str, Any]:
        try:
            server = await ASYNC.uninterrupted(lambda: Server(_job.options))
            profile = await server.fetch_profile(ASYNC)
        except ShutfastError as error:
            return {"status": "unhealthy", "error": str(error)}
        return {"status": "healthy", "enforcement": profile["sandbox_enforcement"]}

    def supports_language(self, language: str) -> bool:
        return language.lower() in Server(_job.options).profile()["languages"]
