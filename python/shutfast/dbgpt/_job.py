"""One piece of DB-GPT's code, in a sandbox of its own that has copies of its files at their host paths."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._import_guard import WritableImportError, folders_to_protect
from shutfast._modes import Mode
from shutfast._operations import Operations
from shutfast._options import RunOptions
from shutfast._results import Result, SetAside, is_offline
from shutfast._sandbox import Sandbox
from shutfast._server import clamp_limits, parse_amount, profile_limits
from shutfast.dbgpt import _mirror
from shutfast.dbgpt._charts import Charts, Rewrite
from shutfast.dbgpt._conversation import refuse_writable_app_folders

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The options that were given to `install`.
options: dict[str, Any] = {}

_DEFAULT_MEMORY = 1 << 30
_DEFAULT_DISK = 512 << 20
# Each distinct limit needs a private server of its own, so the allowance for the copies grows in steps.
_ALLOWANCE_STEP = 256 << 20
_NEGLIGIBLE_BYTES = 16 << 20
_MAX_NAMES_IN_NOTE = 5


async def run_job(
    mode: Mode,
    folder: Path,
    inputs: Sequence[str],
    code: str | None,
    *,
    seconds: float,
    memory: int = _DEFAULT_MEMORY,
    cpus: float | None = None,
    offline: bool = False,
    excluded: Sequence[Path] = (),
    charts: Rewrite | None = None,
    **run_options: Unpack[RunOptions],
) -> Result:
    """Changes to `folder` come back, except in `excluded`. Changes to `inputs` do not.

    `charts` finds the image paths in the output that the app will publish.
    """
    files = await mode.uninterrupted(lambda: _JobFiles(folder, inputs, excluded))
    sandbox = await mode.uninterrupted(lambda: _new_sandbox(files.size, seconds, memory, cpus))
    operations = Operations(sandbox._lifecycle, mode)
    try:
        running = await operations.start()
        if offline and not is_offline(running.enforcement):
            remedy = "do not waive `network`, or allow any host"
            raise InvalidRequestError("nothing ran: the session disables the network", remedy)
        await mode.uninterrupted(lambda: files.copy_in(sandbox))
        run_options["cwd"] = folder
        result = await operations.run(code, **run_options)
        disk = int(parse_amount(running.limits["disk"]))
        return await mode.uninterrupted(lambda: files.copy_out(sandbox, result, disk, charts))
    finally:
        await operations.close()


def _new_sandbox(copied_bytes: int, seconds: float, memory: int, cpus: float | None) -> Sandbox:
    # The copies are held in memory, and must not use up the code's share.
    steps = math.ceil(max(0, copied_bytes - _NEGLIGIBLE_BYTES) / _ALLOWANCE_STEP)
    allowance = steps * _ALLOWANCE_STEP
    limits = {"timeout": seconds, "memory": memory + allowance, "disk": _DEFAULT_DISK + allowance}
    if cpus:
        limits["cpus"] = cpus
    wanted = {name: value for name, value in limits.items() if name not in options}
    chosen: dict[str, Any] = options | clamp_limits(wanted, profile_limits(options))
    return sandbox_for_model(chosen)


def sandbox_for_model(chosen: dict[str, Any]) -> Sandbox:
    sandbox = Sandbox(**chosen)
    sandbox._lifecycle.is_direct = False
    return sandbox


class _JobFiles:
    """The host files of one job. Making it and each of its methods block."""

    def __init__(self, folder: Path, inputs: Sequence[str], excluded: Sequence[Path]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._inputs = [Path(path) for path in dict.fromkeys(inputs)]
        self._outside_inputs = [path for path in self._inputs if not path.is_relative_to(folder)]
        self._excluded = excluded
        self._is_excluded = any(folder.resolve().is_relative_to(path.resolve()) for path in excluded)
        self._imported = [] if self._is_excluded else _imported_from(folder)
        self._sent: dict[str, bytes | None] = {}
        self.size = sum(_mirror.size_of(path) for path in [folder, *self._outside_inputs])

    def copy_in(self, sandbox: Sandbox) -> None:
        refuse_writable_app_folders(sandbox.enforcement["grants"]["write"])
        for path in self._outside_inputs:
            _send_input(sandbox, path)
        # A folder that the operator granted is there already.
        if not _is_granted(sandbox, self._folder):
            self._sent = _mirror.send(sandbox, self._folder)

    def copy_out(self, sandbox: Sandbox, result: Result, max_bytes: int, charts: Rewrite | None) -> Result:
        """Returns `result` with a note of what was not kept, and with host paths for its charts."""
        is_granted = _is_granted(sandbox, self._folder)
        if not is_granted:
            # DB-GPT writes each Python call's code there, and fails from then on if it finds a folder.
            excluded = [*self._excluded, self._folder / "_run.py"]
            # One of the inputs lists the host files that the next call is given.
            protected = [*self._imported, *(path for path in self._inputs if path.is_file())]
            not_kept = _mirror.fetch(sandbox, self._folder, self._sent, max_bytes, excluded, protected)
            result = _with_set_aside(result, not_kept)
        if charts:
            max_chart_bytes = 0 if self._is_excluded or is_granted else max_bytes
            result = Charts(sandbox, self._folder, max_chart_bytes).with_host_paths(result, charts)
        return result


def _imported_from(folder: Path) -> list[Path]:
    try:
        return [Path(path) for path in folders_to_protect([str(folder)])]
    except WritableImportError as error:
        raise InvalidRequestError(error.message, "use a working folder that holds only data") from None


def _with_set_aside(result: Result, paths: list[Path]) -> Result:
    if not paths:
        return result
    names = ", ".join(repr(str(path)) for path in paths[:_MAX_NAMES_IN_NOTE])
    note = f"changes to {len(paths)} hidden or protected files were not kept, such as {names}"
    logging.getLogger("shutfast").warning("%s", note)
    set_aside = [SetAside(path=str(path), moved_to=None) for path in paths]
    return replace(result, notes=[*result.notes, note], set_aside=[*result.set_aside, *set_aside])


def _send_input(sandbox: Sandbox, path: Path) -> None:
    if _is_granted(sandbox, path):
        return
    if path.is_dir():
        _mirror.send(sandbox, path)
    else:
        _mirror.make_folder(sandbox, path.parent)
        sandbox.upload(path, path)


def _is_granted(sandbox: Sandbox, path: Path) -> bool:
    grants = sandbox.enforcement["grants"]
    return any(path.is_relative_to(granted) for granted in grants["read"] + grants["write"])
