"""Which conversation is running code. DB-GPT keeps that in closures, so it is read off the stack."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from shutfast._errors import DeniedError, InvalidRequestError


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def scratch_root() -> Path:
    from dbgpt.configs.model_config import PILOT_PATH

    return Path(PILOT_PATH, "tmp")


def refuse_writable_app_folders(grants: list[str]) -> None:
    """The app reads, writes and publishes in these on the host, and follows any link that code left."""
    from dbgpt.configs.model_config import SKILLS_DIR, STATIC_MESSAGE_IMG_PATH

    for folder in map(Path.resolve, [scratch_root(), Path(SKILLS_DIR), Path(STATIC_MESSAGE_IMG_PATH)]):
        for grant in map(Path.resolve, map(Path, grants)):
            if folder.is_relative_to(grant) or grant.is_relative_to(folder):
                message = f"nothing ran: the write grant of {grant} reaches DB-GPT's own {folder}"
                raise InvalidRequestError(message, "remove it: a conversation's files are copied back anyway")


def uploads() -> list[str]:
    """The files that the user attached to the calling tool's conversation. Empty if no tool is calling."""
    for frame in callers():
        if frame.f_globals.get("__name__", "").startswith("dbgpt_app.") and "react_state" in frame.f_locals:
            state = frame.f_locals["react_state"]
            _check_id(state.get("conv_id") or "default")
            return attached(state.get("file_path"), state.get("files_json_path"))
    return []


def own_paths(state: Mapping[str, Any]) -> list[str]:
    """A conversation's folders and uploads, and the skills that every conversation shares."""
    from dbgpt.configs.model_config import PILOT_PATH, SKILLS_DIR

    conversation = state.get("conv_id") or "default"
    _check_id(conversation)
    folders = [str(scratch_root() / conversation), os.path.join(PILOT_PATH, "data", conversation), SKILLS_DIR]
    return folders + attached(state.get("file_path"), state.get("files_json_path"))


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
