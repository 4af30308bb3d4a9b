"""One piece of DB-GPT's code, in a sandbox of its own that has copies of its files at their host paths."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._import_guard import WritableImportError, folders_to_protect
from shutfast._options import RunOptions
from shutfast._results import Result, SetAside, is_offline
from shutfast._sandbox import Sandbox
from shutfast._server import amount, fitted
from shutfast.dbgpt import _mirror
from shutfast.dbgpt._charts import Charts, Rewrite
from shutfast.dbgpt._conversation import refuse_writable_app_folders

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Those given to `install`.
options: dict[str, Any] = {}

_MEMORY, _DISK = 1 << 30, 512 << 20
# Each distinct limit needs a private server of its own, so room for the copies comes in steps.
_STEP, _NEGLIGIBLE = 256 << 20, 16 << 20
_MAX_NAMES_IN_NOTE = 5


def run_job(
    folder: Path,
    inputs: Sequence[str],
    code: str | None,
    *,
    seconds: float,
    memory: int = _MEMORY,
    cpus: float | None = None,
    offline: bool = False,
    spared: Sequence[Path] = (),
    charts: Rewrite | None = None,
    **how: Unpack[RunOptions],
) -> Result:
    """Changes to `folder` come back, except in `spared`. Changes to `inputs` do not.

    `charts` finds the image paths in the output that the app will publish.
    """
    folder.mkdir(parents=True, exist_ok=True)
    is_spared = any(folder.resolve().is_relative_to(path.resolve()) for path in spared)
    imported = [] if is_spared else _imported_from(folder)
    extra = [path for path in map(Path, dict.fromkeys(inputs)) if not path.is_relative_to(folder)]
    copied = sum(map(_mirror.size_of, [folder, *extra]))
    # The copies are held in memory, and must not use up the code's share.
    room = -(-max(0, copied - _NEGLIGIBLE) // _STEP) * _STEP
    wanted: dict[str, float] = {"timeout": seconds, "memory": memory + room, "disk": _DISK + room}
    if cpus:
        wanted["cpus"] = cpus
    chosen = fitted(options, **{name: each for name, each in wanted.items() if name not in options})
    with Sandbox(**chosen) as sandbox:
        if offline and not is_offline(sandbox.enforcement):
            remedy = "do not waive `network`, or allow any host"
            raise InvalidRequestError("nothing ran: the session disables the network", remedy)
        grants = sandbox.enforcement["grants"]
        refuse_writable_app_folders(grants["write"])
        for path in extra:
            _send_input(sandbox, path)
        # A folder that the operator granted is there already.
        is_granted = _is_granted(sandbox, folder)
        sent = {} if is_granted else _mirror.send(sandbox, folder)
        how["cwd"] = folder
        result = sandbox.run(code, **how)
        disk = int(amount(sandbox._limits["disk"]))
        if not is_granted:
            # DB-GPT writes each Python call's code there, and fails from then on if it finds a folder.
            spared = [*spared, folder / "_run.py"]
            # One of the inputs lists the host files that the next call is given.
            protected = [*imported, *(Path(path) for path in inputs if Path(path).is_file())]
            result = _with_set_aside(result, _mirror.fetch(sandbox, folder, sent, disk, spared, protected))
        if charts:
            result = Charts(sandbox, folder, 0 if is_spared or is_granted else disk).checked(result, charts)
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
        sandbox.upload(path, path)


def _is_granted(sandbox: Sandbox, path: Path) -> bool:
    grants = sandbox.enforcement["grants"]
    return any(path.is_relative_to(granted) for granted in grants["read"] + grants["write"])
