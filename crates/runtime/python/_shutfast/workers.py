"""Lets `multiprocessing` run a cell's own functions, whichever way it starts its workers.

A worker that is not a fork finds a script's functions by importing the script. A cell cannot be imported, so
`by_value` sends its functions and classes whole.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
import weakref
from typing import Any

from . import hooks, session

# For each worker that is a fork, the functions and classes that it was born with.
inherited: weakref.WeakKeyDictionary[Any, dict[str, object]] = weakref.WeakKeyDictionary()
# Fork servers that have been told to end, and are still to be reaped.
retired_servers: list[int] = []


def living_workers() -> list[Any]:
    return list(sys.modules["multiprocessing.process"]._children)


def can_go_by_name(value: Any, received: set[str]) -> bool:
    """Whether each process that could receive a function or class has the same one under its name."""
    first, *rest = value.__qualname__.split(".")
    root = found = session.variables.get(first)
    for name in rest:
        found = getattr(found, name, None)
    if found is not value or first in received:
        return False
    if sys.modules["multiprocessing.context"].get_spawning_popen() is not None:
        return False
    if workers := living_workers():
        return all(inherited.get(worker, {}).get(first) is root for worker in workers)
    return sys.modules["multiprocessing.process"].parent_process() is not None


def reducer_override(_pickler: object, value: Any) -> Any:
    if not callable(value) or not isinstance(getattr(value, "__qualname__", None), str):
        return NotImplemented
    if getattr(value, "__module__", None) != "__main__":
        return NotImplemented
    from . import by_value, definitions

    if not definitions.is_definition(value) or can_go_by_name(value, definitions.received):
        return NotImplemented
    return by_value.load, (by_value.dump(value), value.__qualname__, isinstance(value, type))


def patch_reduction(module: Any) -> None:
    module.ForkingPickler.reducer_override = reducer_override
    process_class = sys.modules["multiprocessing.process"].BaseProcess
    plain_start = process_class.start

    def start(process: Any) -> None:
        if by_value := sys.modules.get(f"{__package__}.by_value"):
            has_workers = bool(sys.modules["multiprocessing"].active_children())
            by_value.forget_data(and_files=not has_workers)
        callables = {name: value for name, value in list(session.variables.items()) if callable(value)}
        plain_start(process)
        if getattr(process._popen, "method", None) == "fork":
            inherited[process] = callables

    process_class.start = start


def patch_joblib(module: Any) -> None:
    module.CustomizablePickler.reducer_override = reducer_override


class Call:
    """Is unpickled by making a call."""

    def __init__(self, function: object, *arguments: object) -> None:
        self.call = (function, arguments)

    def __reduce__(self) -> Any:
        return self.call


def patch_spawn(module: Any) -> None:
    plain_data = module.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, object]:
        data: dict[str, object] = plain_data(name)
        # Code that has shell lines is not a file that Python could import.
        if data.get("init_main_from_path") in session.rewritten_lines:
            del data["init_main_from_path"]
        # A worker unpickles this before anything else. The first call makes this package importable there.
        data["shutfast"] = (Call(runpy.run_path, __spec__.origin), Call(set_up_worker, session.is_gated))
        return data

    module.get_preparation_data = get_preparation_data


def set_up_worker(is_gated: bool) -> None:
    session.is_gated = is_gated
    hooks.add_notebook_names()
    hooks.install({**hooks.FONTS, **hooks.NOTEBOOK, **hooks.WORKERS})


def patch_forkserver(module: Any) -> None:
    """Each cell gets its own fork server, which hands down the streams and environment that it began with."""
    server = module._forkserver

    def retire(_succeeded: bool) -> None:
        for pid in list(retired_servers):
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    continue
            retired_servers.remove(pid)
        with server._lock:
            if server._forkserver_pid is not None:
                # It ends once its workers have closed this pipe too.
                os.close(server._forkserver_alive_fd)
                retired_servers.append(server._forkserver_pid)
                server._forkserver_pid = server._forkserver_alive_fd = server._forkserver_address = None

    session.after_cell.append(retire)
