"""`%autoreload`: imports the user's own modules again when their files change."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from types import FunctionType
from typing import Any

from . import session

# The time and size of each module's file, when it was last seen.
stamps: dict[str, tuple[int, int]] = {}
# Every earlier version of each module's functions and classes, which variables may still hold.
versions: dict[tuple[str, str], list[Any]] = {}


def set_mode(mode: str) -> None:
    if reload_changed in session.before_cell:
        session.before_cell.remove(reload_changed)
    if mode in ("0", "off"):
        return
    reload_changed()
    if note_new_modules not in session.after_cell:
        session.after_cell.append(note_new_modules)
    if mode not in ("", "now"):
        session.before_cell.append(reload_changed)


def current_stamps() -> dict[str, tuple[int, int]]:
    found = {}
    for name, module in list(sys.modules.items()):
        # This does not wake a module that loads lazily.
        with contextlib.suppress(AttributeError, KeyError, OSError):
            path = object.__getattribute__(module, "__dict__")["__file__"]
            is_own = not name.startswith(("__", "_shutfast")) and not session.is_library(path or "<_")
            if is_own and path.endswith(".py"):
                status = os.stat(path)
                found[name] = (status.st_mtime_ns, status.st_size)
    return found


def note_new_modules(_succeeded: bool) -> None:
    for name, stamp in current_stamps().items():
        stamps.setdefault(name, stamp)


def reload_changed() -> None:
    for name, stamp in current_stamps().items():
        if stamps.setdefault(name, stamp) != stamp:
            stamps[name] = stamp
            try:
                reload(sys.modules[name])
            except Exception as error:
                print(f"[autoreload of {name} failed: {type(error).__name__}: {error}]", file=sys.stderr)


def reload(module: Any) -> None:
    for name, value in vars(module).items():
        if isinstance(value, (type, FunctionType)) and value.__module__ == module.__name__:
            versions.setdefault((module.__name__, name), []).append(value)
    # Cached code is checked only to the second.
    with contextlib.suppress(OSError, TypeError):
        os.remove(module.__spec__.cached)
    importlib.reload(module)
    for name, value in vars(module).items():
        for old in versions.get((module.__name__, name), ()):
            update(old, value)


def update(old: Any, new: Any) -> None:
    """Makes an old function or class behave as its new version does."""
    if isinstance(old, FunctionType) and isinstance(new, FunctionType):
        # It fails if the two enclose different variables.
        with contextlib.suppress(ValueError):
            old.__code__ = new.__code__
            old.__defaults__ = new.__defaults__
            old.__kwdefaults__ = new.__kwdefaults__
    elif isinstance(old, type) and isinstance(new, type) and old is not new:
        for name, member in vars(new).items():
            # A method is changed in place, so that its `super()` still means the old class.
            if isinstance(vars(old).get(name), FunctionType):
                update(vars(old)[name], member)
            elif not name.startswith("__") or isinstance(member, FunctionType):
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(old, name, member)
