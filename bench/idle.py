"""What 1,000 idle sandboxes cost in memory, and what they do to a run's latency.

PSS shares each page among the processes that map it, and leaves out the kernel's memory for namespaces,
mounts, page tables and cgroups. The drop in MemAvailable includes that, and whatever else the machine
did meanwhile. Latency is compared with a second server that holds 10, in alternate runs.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

from bench import processes
from bench.client import Client
from bench.errors import BenchError
from bench.figures import MB, Figure
from bench.rig import Rig
from bench.server import Server, open_sandbox, serve, timed_run
from bench.timing import alternate

MANY = 1000
FEW = 10
SETTLE_SECONDS = 3
TARGET_MB = 2
TARGET_SLOWDOWN = 1.5


def measure(rig: Rig) -> list[Figure]:
    with serve(rig) as quiet, serve(rig) as crowded:
        few = fill(quiet, FEW)
        before = settled_available_bytes()
        many = fill(crowded, MANY)
        taken = before - settled_available_bytes()
        figures = [*pss(crowded), Figure("drop in MemAvailable, each", taken / MANY / MB, "MB", TARGET_MB)]
        with quiet.connect() as to_quiet, crowded.connect() as to_crowded:
            timers = {f"among {MANY}": in_turn(to_crowded, many), f"among {FEW}": in_turn(to_quiet, few)}
            spreads = alternate(timers, rig.rounds)
    ratio = spreads[f"among {MANY}"].median / spreads[f"among {FEW}"].median
    return [*figures, Figure(f"/bin/true among {MANY} / among {FEW}", ratio, "x", TARGET_SLOWDOWN, spreads)]


def fill(server: Server, count: int) -> list[str]:
    """Each sandbox has had one run, as one in use would have."""
    sandboxes = []
    with server.connect() as client:
        for _ in range(count):
            sandboxes.append(open_sandbox(client))
            timed_run(client, sandboxes[-1], {"command": ["/bin/true"]})()
    return sandboxes


def in_turn(client: Client, sandboxes: list[str]) -> Callable[[], float]:
    runs = itertools.cycle([timed_run(client, sandbox, {"command": ["/bin/true"]}) for sandbox in sandboxes])
    return lambda: next(runs)()


def pss(server: Server) -> list[Figure]:
    """No figure where it cannot be read: a guest's memory is closed to other processes but root's."""
    pids = [process.pid for process in processes.tree(server.pid)]
    if len(pids) <= MANY:
        raise BenchError(f"only {len(pids)} processes stand for {MANY} sandboxes")
    try:
        total = sum(field_bytes(Path(f"/proc/{pid}/smaps_rollup"), "Pss") for pid in pids)
    except PermissionError:
        return []
    return [Figure("PSS of the server and guests, each", total / MANY / MB, "MB", TARGET_MB)]


def settled_available_bytes() -> int:
    time.sleep(SETTLE_SECONDS)
    return field_bytes(Path("/proc/meminfo"), "MemAvailable")


def field_bytes(file: Path, name: str) -> int:
    line = next(line for line in file.read_text().splitlines() if line.startswith(f"{name}:"))
    return int(line.split()[1]) * 1024
