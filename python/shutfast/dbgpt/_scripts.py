"""Stands in for the subprocess in which DB-GPT runs a Python file: the Python tools' and a skill's."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from shutfast._errors import InvalidRequestError
from shutfast._modes import ASYNC
from shutfast._results import Result, with_notes
from shutfast.dbgpt import _charts, _skill_names
from shutfast.dbgpt._conversation import attached, callers, uploads
from shutfast.dbgpt._job import run_job

SKILL_RUNNER = (_skill_names.MODULE, "execute_skill_script_file")
RUNNERS = {
    SKILL_RUNNER,
    ("dbgpt_app.openapi.api_v1.tools.code_interpreter", "_run_python_file"),
    ("dbgpt_app.openapi.api_v1.subagent.react_tools", "code_interpreter"),
}
# DB-GPT ends each wait itself, after 60 or 120 seconds, which cancels the run. This is only a backstop.
_RUN_TIMEOUT = 3600


class Hook:
    """`asyncio.create_subprocess_exec`, unchanged for everyone but DB-GPT's runners."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = original

    def __call__(self, *argv: Any, **options: Any) -> Coroutine[Any, Any, Any]:
        # The whole stack is searched, since something else may wrap this in turn.
        for frame in callers():
            if _function_of(frame) in RUNNERS:
                return _Process(_job(frame, argv, options)).started()
        spawning: Coroutine[Any, Any, Any] = self.__wrapped__(*argv, **options)
        return spawning


class _Process:
    """As much of `asyncio.subprocess.Process` as the runners use. The run lasts as long as `communicate`."""

    def __init__(self, job: Callable[[], Awaitable[Result]]) -> None:
        self._job = job
        self.returncode: int | None = None

    async def started(self) -> _Process:
        return self

    async def communicate(self) -> tuple[bytes, bytes]:
        result = await self._job()
        self.returncode = result.exit_code
        return result.stdout_bytes, with_notes(result.stderr, result).encode()

    def kill(self) -> None:
        """Called after `communicate` was cancelled, which has ended the run."""
        self.returncode = -9

    async def wait(self) -> int | None:
        return self.returncode


def _function_of(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _job(
    runner: FrameType, argv: tuple[Any, ...], options: Mapping[str, Any]
) -> Callable[[], Awaitable[Result]]:
    if len(argv) != 2 or argv[0] != sys.executable:
        message = "nothing ran: DB-GPT started something other than a Python file"
        raise InvalidRequestError(message, "use a DB-GPT version that shutfast supports")
    script = os.path.abspath(argv[1])
    folder = Path(os.path.abspath(options["cwd"]))
    # DB-GPT passes on its whole environment, keys and all. Only what it added goes in.
    env = {name: each for name, each in (options.get("env") or {}).items() if os.environ.get(name) != each}
    inputs = uploads() + attached(env.get("FILE_PATH"), env.get("FILES_JSON"))
    if _function_of(runner) == SKILL_RUNNER:
        skill = os.path.abspath(str(runner.f_locals["skill_path"]))
        # The script runs as a file, because a skill finds its other files from `__file__`.
        command = ["python", script]
        inputs.append(skill)
        # With no `output_dir` it runs among the skill's scripts, which every conversation shares.
        excluded = [Path(skill), Path(script).parent]
        return partial(
            run_job,
            ASYNC,
            folder,
            inputs,
            None,
            seconds=_RUN_TIMEOUT,
            excluded=excluded,
            charts=_charts.in_skill_output,
            command=command,
            env=env,
        )
    # The script is sent as code, so that the gate and an approver see it.
    code = Path(script).read_text(encoding="utf-8")
    env["PYTHONPATH"] = str(folder)
    return partial(run_job, ASYNC, folder, inputs, code, seconds=_RUN_TIMEOUT, stateful=False, env=env)
