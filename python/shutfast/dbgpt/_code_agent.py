"""`dbgpt.util.code_utils.execute_code`, which the code agent calls and which falls back to the host."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shutfast._errors import DeniedError, InvalidRequestError
from shutfast._modes import BLOCKING, run_blocking
from shutfast._results import with_notes
from shutfast.dbgpt._conversation import callers
from shutfast.dbgpt._job import run_job

_ACTION = "dbgpt.agent.expand.actions.code_action"
_PREFIX = "shutfast-dbgpt-"
_folders: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def execute_code(
    code: str | None = None,
    timeout: int | None = None,
    filename: str | None = None,
    work_dir: str | None = None,
    use_docker: object = None,
    lang: str = "python",
) -> tuple[int, str, None]:
    """The exit code, then the output if that is 0 and otherwise the errors. There is never an image."""
    from dbgpt.util.code_utils import DEFAULT_TIMEOUT, TIMEOUT_MSG

    if code is None and filename is None:
        raise InvalidRequestError("there is nothing to run", "give `code` or `filename`")
    language = lang.lower()
    seconds = timeout or DEFAULT_TIMEOUT
    try:
        with _folder(work_dir) as folder:
            if code is None:
                command = ["python" if language.startswith("python") else "bash", str(filename)]
                job = run_job(BLOCKING, folder, [], None, seconds=seconds, command=command)
            else:
                # The model chooses the name, so the file is written inside.
                files = {str(folder / filename): code} if filename else None
                env = {"PYTHONPATH": str(folder)}
                job = run_job(
                    BLOCKING,
                    folder,
                    [],
                    code,
                    seconds=seconds,
                    language=language,
                    files=files,
                    env=env,
                    stateful=False,
                )
            result = run_blocking(job)
    except (DeniedError, InvalidRequestError) as error:
        return 1, f"shutfast: {error}", None
    if result.outcome == "timeout":
        return 1, TIMEOUT_MSG, None
    output = result.stdout if result.ok else with_notes(result.stderr, result)
    return result.exit_code, output, None


@contextmanager
def _folder(work_dir: str | None) -> Iterator[Path]:
    """DB-GPT's default is one folder for everybody, inside its own package. Here each action has its own."""
    if work_dir:
        yield Path(os.path.abspath(work_dir))
    elif (action := _calling_action()) is None:
        with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
            yield Path(name)
    else:
        if action not in _folders:
            _folders[action] = tempfile.mkdtemp(prefix=_PREFIX)
            weakref.finalize(action, shutil.rmtree, _folders[action], ignore_errors=True)
        yield Path(_folders[action])


def _calling_action() -> object | None:
    for frame in callers():
        if frame.f_globals.get("__name__") == _ACTION:
            return frame.f_locals.get("self")
    return None
