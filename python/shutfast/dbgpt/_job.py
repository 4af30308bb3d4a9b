"""One piece of DB-GPT's code, in a sandbox of its own that has copies of its files at their host paths."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._options import RunOptions
from shutfast._results import Result, is_offline
from shutfast._sandbox import Sandbox
from shutfast._server import amount, fitted
from shutfast.dbgpt import _mirror

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Those given to `install`.
options: dict[str, Any] = {}

_MEMORY, _DISK = 1 << 30, 512 << 20
# Each distinct limit needs a private server of its own, so room for the copies comes in steps.
_STEP, _NEGLIGIBLE = 256 << 20, 16 << 20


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
    **how: Unpack[RunOptions],
) -> Result:
    """Changes to `folder` come back, except in `spared`. Changes to `inputs` outside it do not."""
    folder.mkdir(parents=True, exist_ok=True)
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
        for path in extra:
            _send_input(sandbox, path)
        # A folder that the operator granted is there already.
        is_granted = _is_granted(sandbox, folder)
        sent = {} if is_granted else _mirror.send(sandbox, folder)
        how["cwd"] = folder
        result = sandbox.run(code, **how)
        if not is_granted:
            # DB-GPT writes each Python call's code there, and fails from then on if it finds a folder.
            spared = [*spared, folder / "_run.py"]
            _mirror.fetch(sandbox, folder, sent, int(amount(sandbox._limits["disk"])), spared)
    return result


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
