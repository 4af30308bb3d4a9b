"""DB-GPT's HTML tool publishes the host file that the model names, which should be one that code wrote."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from shutfast._copy_rules import is_hidden
from shutfast._errors import DeniedError
from shutfast._host_paths import is_within, open_on_host
from shutfast.dbgpt import _job
from shutfast.dbgpt._conversation import own_paths

TOOL = "html_interpreter"


def guard(module: ModuleType) -> None:
    # The tool is a closure, so the nearest name to replace is the `open` that its module sees.
    vars(module)["open"] = _open


def _open(file: str, *rest: Any, **more: Any) -> IO[Any]:
    caller = sys._getframe(1)
    if caller.f_code.co_name != TOOL:
        opened: IO[Any] = open(file, *rest, **more)  # noqa: SIM115
        return opened
    writable = _job.options.get("write", [])
    real = os.path.realpath(file)
    for top in map(os.path.realpath, [*own_paths(caller.f_locals["react_state"]), *writable]):
        name = os.path.relpath(real, top)
        if is_within(real, top) and not is_hidden(Path(top), name, _job.options.get("hide", [])):
            return io.TextIOWrapper(open_on_host(file, "rb", writable), encoding="utf-8")
    message = f"{file} is not one of this conversation's files"
    raise DeniedError(message, "write the report in the working folder, or pass it as `html`")
