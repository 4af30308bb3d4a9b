"""A new sandbox for each request, over HTTP and audited, beside running the same with no sandbox."""

import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import processes
from bench.errors import BenchError
from bench.figures import MB, Figure, Spread
from bench.rig import DATA_PYTHON, Rig
from bench.server import Server, serve, timed_run
from bench.timing import alternate, milliseconds

IDLE_SECONDS = 0.2
BURST = 25
JOBS = [
    "print(sales.groupby('region').units.sum())",
    "print((sales.units * sales.price).groupby(sales.month).agg(['mean', 'max']).round(2).to_dict())",
    "print(sales[sales.units > 20].sort_values('price').head(3).to_csv())",
    "print(sales.pivot_table('units', 'region', 'month', 'sum').sum().idxmax())",
]


def measure(rig: Rig) -> list[Figure]:
    if not os.access(DATA_PYTHON, os.X_OK):
        raise BenchError(f"{DATA_PYTHON} cannot be run; make it with scripts/test --venv-only")
    with Path(os.devnull).open("wb") as sink:
        return [*pandas(rig, sink.fileno()), true(rig, sink.fileno())]


def after_a_pause(timer: Callable[[], float]) -> float:
    time.sleep(IDLE_SECONDS)
    return timer()


def speed_up(label: str, spreads: dict[str, Spread], at_least: float) -> Figure:
    ratio = spreads["unsandboxed"].median / spreads["shutfast"].median
    return Figure(label, ratio, "x", spreads=spreads, at_least=at_least)


def pandas(rig: Rig, sink: int) -> list[Figure]:
    table, chance = rig.workspace / "data/sales.csv", random.Random(0)
    rows = (
        f"{chance.choice('NSEW')},{chance.randint(1, 12)},{chance.randint(1, 40)},{chance.random():.2f}"
        for _ in range(1000)
    )
    table.parent.mkdir()
    table.write_text("\n".join(["region,month,units,price", *rows]))
    jobs = [f"import pandas; sales = pandas.read_csv('{table}'); {job}" for job in JOBS]
    config = f'python = {{ interpreter = "{DATA_PYTHON}", preload = ["pandas"] }}'
    config += f'\nfilesystem.read = ["{table.parent}"]'
    times: dict[str, list[float]] = {"bare": [], "busy": [], "idle": []}
    with serve(rig, config) as server, server.connect() as client:
        timers = [timed_run(client, "/v1", {"code": job}) for job in jobs]
        for turn in range(-1, rig.rounds):
            times["bare"].append(milliseconds([DATA_PYTHON, "-c", jobs[turn % len(jobs)]], sink))
            # The first of a burst would only show what was built while the baseline ran.
            times["busy"] += [timers[count % len(jobs)]() for count in range(BURST)][5:]
            times["idle"] += map(after_a_pause, timers)
            if turn < 0:
                times = {name: [] for name in times}
        time.sleep(IDLE_SECONDS)
        private = waiting_forks(server)
    bare, busy, idle = (Spread.of(samples, "ms") for samples in times.values())
    return [
        speed_up("pandas, back to back", {"shutfast": busy, "unsandboxed": bare}, 40),
        speed_up("pandas, with idle time", {"shutfast": idle, "unsandboxed": bare}, 40),
        Figure("a waiting fork's private memory", max(private), "MB"),
    ]


def waiting_forks(server: Server) -> list[float]:
    sizes = []
    for process in processes.tree(server.pid):
        if (
            "python" in process.name
            and "NoNewPrivs:\t1\nSeccomp:\t2" in Path(f"/proc/{process.pid}/status").read_text()
        ):
            totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            sizes.append(
                sum(int(line.split()[1]) for line in totals if line.startswith("Private_")) * 1024 / MB
            )
    if not sizes:
        raise BenchError("no fork is waiting")
    return sizes


def true(rig: Rig, sink: int) -> Figure:
    with serve(rig) as server, server.connect() as client:
        timers: dict[str, Callable[[], float]] = {
            "shutfast": timed_run(client, "/v1", {"command": ["/bin/true"]}),
            "bubblewrap": partial(milliseconds, rig.bubblewrap(["/bin/true"]), sink),
        }

        def rested(timer: Callable[[], float]) -> float:
            time.sleep(IDLE_SECONDS / 5)
            return timer()

        spreads = alternate({name: partial(rested, timer) for name, timer in timers.items()}, 15 * rig.rounds)
    return Figure(
        "/bin/true from the pool / bubblewrap",
        spreads["shutfast"].median / spreads["bubblewrap"].median,
        "x",
        0.3,
        spreads,
    )
