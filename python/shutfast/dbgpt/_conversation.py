"""Which conversation is running code. DB-GPT keeps that in closures, so it is read off the stack."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from shutfast._errors import DeniedError


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def scratch_root() -> Path:
    from dbgpt.configs.model_config import PILOT_PATH

    return Path(PILOT_PATH, "tmp")


def uploads() -> list[str]:
    """The files that the user attached to the calling tool's conversation. Empty if no tool is calling."""
    for frame in callers():
        if frame.f_globals.get("__name__", "").startswith("dbgpt_app.") and "react_state" in frame.f_locals:
            state = frame.f_locals["react_state"]
            _check_id(state.get("conv_id") or "default")
            return attached(state.get("file_path"), state.get("files_json_path"))
    return []


def attached(file: str | None, manifest: str | None) -> list[str]:
    """`manifest` is a JSON file that maps ids to paths."""
    paths = [file, manifest]
    if manifest and os.path.isfile(manifest):
        paths += json.loads(Path(manifest).read_bytes()).values()
    return [os.path.abspath(path) for path in paths if path and os.path.isfile(path)]


def _check_id(conversation: str) -> None:
    # DB-GPT joins the id to a path unchecked, and that folder is about to be copied into the sandbox.
    root = scratch_root().resolve()
    if root not in (root / conversation).resolve().parents:
        raise DeniedError("nothing ran: the conversation's id leads out of its folder", "use a plain id")
