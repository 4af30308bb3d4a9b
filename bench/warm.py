"""A new sandbox for each request, over HTTP and audited, beside running the same with no sandbox."""

import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import processes
from bench.errors import BenchError
from bench.figures import MB, Figure, Spread
from bench.rig import Rig
from bench.server import Server, serve, timed_run
from bench.timing import alternate, milliseconds

PYTHON = "/usr/bin/python3"
# The one that scripts/test makes, with pandas.
DATA_PYTHON = str(Path(__file__).resolve().parents[1].joinpath("target/venv").resolve() / "bin/python")
IDLE_SECONDS = 0.15
BURST = 25
PROGRAMS = 2000
BATCHES = 8
JOBS = [
    "print(sales.groupby('region').units.sum())",
    "print((sales.units * sales.price).groupby(sales.month).agg(['mean', 'max']).round(2).to_dict())",
    "print(sales[sales.units > 20].sort_values('price').head(3).to_csv())",
    "print(sales.pivot_table('units', 'region', 'month', 'sum').sum().idxmax())",
]
SMALL_PROGRAMS = [
    "print(sum(n * n for n in range({0})))",
    "print(sorted(str({0} ** 20))[:5])",
    "def f(n): return n if n < 2 else f(n - 1) + f(n - 2)\nassert f({0} % 12) >= 0",
    "import math; print(math.gcd({0}, 5040), math.isqrt({0}))",
    "words = 'a b c a'.split() * ({0} % 50); print({{w: words.count(w) for w in words}})",
]


def measure(rig: Rig) -> list[Figure]:
    if not os.access(DATA_PYTHON, os.X_OK):
        raise BenchError(f"{DATA_PYTHON} cannot be run; make it with scripts/test --venv-only")
    with Path(os.devnull).open("wb") as sink:
        return [*pandas(rig, sink.fileno()), true(rig, sink.fileno()), *throughput(rig, sink.fileno())]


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
        speed_up("pandas, back to back", {"shutfast": busy, "unsandboxed": bare}, 25),
        speed_up("pandas, with idle time", {"shutfast": idle, "unsandboxed": bare}, 50),
        Figure("a waiting fork's private memory", max(private), "MB", 6),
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
        0.4,
        spreads,
    )


def throughput(rig: Rig, sink: int) -> list[Figure]:
    programs = [SMALL_PROGRAMS[number % len(SMALL_PROGRAMS)].format(number) for number in range(PROGRAMS)]

    def unsandboxed(share: list[str]) -> list[float]:
        return [milliseconds([PYTHON, "-c", program], sink) for program in share]

    def sandboxed(share: list[str]) -> list[float]:
        with server.connect() as client:
            return [timed_run(client, "/v1", {"code": program})() for program in share]

    figures = []
    with serve(rig, f'python = {{ interpreter = "{PYTHON}", preload = ["os"] }}') as server:
        for at_once in 2, 16:
            ways = {"shutfast": sandboxed, "unsandboxed": unsandboxed}
            seconds, latencies = dict.fromkeys(ways, 0.0), {name: list[float]() for name in ways}
            with ThreadPoolExecutor(at_once) as workers:
                for batch in (programs[start::BATCHES] for start in range(BATCHES)):
                    for name, way in ways.items():
                        started = time.perf_counter()
                        for times in workers.map(way, [batch[start::at_once] for start in range(at_once)]):
                            latencies[name] += times
                        seconds[name] += time.perf_counter() - started
            spreads = {name: Spread.of(samples, "ms") for name, samples in latencies.items()}
            label = f"throughput, {at_once} at once"
            print(f"  {label}: {PROGRAMS / seconds['shutfast']:.0f} programs a second", file=sys.stderr)
            figures.append(
                Figure(
                    label, seconds["unsandboxed"] / seconds["shutfast"], "x", spreads=spreads, at_least=1.5
                )
            )
    return figures
