"""Runs one benchmark in a process and a workspace of its own, as the right user."""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.catalog import BENCHMARKS
from bench.errors import BenchError
from bench.figures import Result
from bench.rig import Rig

NOBODY = 65534


def run_benchmark(name: str, binary: Path, user: int | None, rounds: int | None) -> Result:
    benchmark = BENCHMARKS[name]
    uid = os.geteuid() if user is None else user
    if uid == 0 and benchmark.needs_ordinary_user:
        uid = NOBODY
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        scratch = Path(folder)
        rig = Rig(
            scratch / "shutfast",
            scratch / "workspace",
            rounds or benchmark.rounds,
            benchmark.backend,
            benchmark.runtime,
        )
        # Another user can reach a copy, and a rebuild cannot replace it halfway through.
        shutil.copyfile(binary, rig.binary)
        rig.binary.chmod(0o755)
        rig.workspace.mkdir()
        # Under landlock, root's workload cannot write root's folders.
        owner = NOBODY if uid == 0 and benchmark.backend == "landlock" else uid
        if owner != os.geteuid():
            scratch.chmod(0o755)
            os.chown(rig.workspace, owner, owner)
        # A fork, because the other user may be unable to read this interpreter or checkout.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(measure_as, uid, name, rig).result()


def measure_as(uid: int, name: str, rig: Rig) -> Result:
    if uid != os.geteuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    os.chdir(rig.workspace)

    enforcement = rig.result_of(["/bin/true"])["enforcement"]
    if enforcement["isolation"] != "full":
        raise BenchError(f"isolation is {enforcement['isolation']}, not full")
    held_by = {
        guarantee: held["by"] for guarantee, held in enforcement["guarantees"].items() if held["enforced"]
    }

    benchmark = BENCHMARKS[name]
    return Result(name, benchmark.summary, uid, enforcement["backend"], held_by, benchmark.measure(rig))
