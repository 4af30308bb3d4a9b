"""`dbgpt.util.code_utils.execute_code`, which the code agent calls and which falls back to the host."""

from __future__ import annotations

import os
from pathlib import Path

from shutfast._errors import DeniedError, InvalidRequestError
from shutfast._results import explained
from shutfast.dbgpt._conversation import scratch_root
from shutfast.dbgpt._job import run_job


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
    # DB-GPT's default folder is inside its own package, where the code's files could be imported.
    folder = Path(os.path.abspath(work_dir)) if work_dir else scratch_root() / "code_agent"
    language, seconds = lang.lower(), timeout or DEFAULT_TIMEOUT
    try:
        if code is None:
            command = ["python" if language.startswith("python") else "bash", str(filename)]
            result = run_job(folder, [], None, seconds=seconds, command=command)
        else:
            # The model chooses the name, so the file is written inside.
            files = {str(folder / filename): code} if filename else None
            env = {"PYTHONPATH": str(folder)}
            result = run_job(
                folder, [], code, seconds=seconds, language=language, files=files, env=env, stateful=False
            )
    except (DeniedError, InvalidRequestError) as error:
        return 1, f"shutfast: {error}", None
    if result.outcome == "timeout":
        return 1, TIMEOUT_MSG, None
    return result.exit_code, result.stdout if result.ok else explained(result.stderr, result), None
