"""Reads the host file that `execute_file` names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from shutfast._errors import DeniedError

# As for the kernel.
_MOST_LINKS = 40


def read_on_host(path: str, blocked: Iterable[str], writable: Iterable[str]) -> bytes | None:
    """None if there is no such file, or if code could have left a link on the way to it."""
    steps = list(_steps(path))
    if _enters(steps, blocked):
        raise DeniedError(f"nothing ran: {path} is in `blocked_paths`", "name another file, or unblock it")
    if not steps or _enters(steps, writable) or steps[-1].is_symlink() or not steps[-1].is_file():
        return None
    return steps[-1].read_bytes()


def _enters(steps: list[Path], folders: Iterable[str]) -> bool:
    return any(step.is_relative_to(real) for real in map(os.path.realpath, folders) for step in steps)


def _steps(path: str) -> Iterator[Path]:
    """Each real place that opening `path` passes. `realpath` gives only the last."""
    here, ahead, links = Path("/"), list(Path(os.path.abspath(path)).parts), 0
    while ahead and links <= _MOST_LINKS:
        step = Path(os.path.normpath(here / ahead.pop(0)))
        # Two leading slashes mean one, but pathlib keeps them.
        step = Path("/", *step.parts[1:]) if step.root == "//" else step
        yield step
        if os.path.islink(step):
            ahead[:0], links = step.readlink().parts, links + 1
        else:
            here = step
