"""Time and memory at a usual size and at ten times it. Neither should grow faster than the job."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from bench import processes
from bench.client import Client
from bench.figures import MB, Figure, Spread
from bench.rig import Rig
from bench.server import open_sandbox, serve, timed_run

CONFIG = 'limits = { output = "64M" }\nserver.pool = 0'
FACTOR = 10
USUAL_LOG_RUNS = 5000


def code(client: Client, size: int) -> Callable[[], float]:
    return timed_run(client, "/v1", {"code": ("#" * 99 + "\n") * (size // 100)})


def output(client: Client, size: int) -> Callable[[], float]:
    return timed_run(client, "/v1", {"command": ["sh", "-c", f"yes {'x' * 79} | head -c {size}"]})


def file(client: Client, size: int) -> Callable[[], float]:
    route = f"{open_sandbox(client)}/files?path=file"
    requests = [client.head("PUT", route, size), bytes(size)], [client.head("GET", route)]

    def there_and_back() -> float:
        start = time.perf_counter()
        for request in requests:
            sum(map(len, client.exchange(request)))
        return (time.perf_counter() - start) * 1000

    return there_and_back


def audit_log(client: Client, runs: int) -> Callable[[], float]:
    """A run, once the log holds this many."""
    run = timed_run(client, open_sandbox(client), {"code": "1"})
    for _ in range(runs):
        run()
    return lambda: statistics.median(run() for _ in range(50))


def sample(rig: Rig, job: Callable[[Client, int], Callable[[], float]], size: int) -> tuple[Spread, float]:
    with serve(rig, CONFIG) as server, server.connect() as client:
        timer = job(client, size)
        times = [timer() for _ in range(rig.rounds + 1)][1:]
        return Spread.of(times, "ms"), next(processes.tree(server.pid)).peak_resident_bytes / MB


def measure(rig: Rig) -> list[Figure]:
    figures = []
    for job, usual in (code, MB), (output, 4 * MB), (file, 20 * MB), (audit_log, USUAL_LOG_RUNS):
        (small, little), (large, much) = map(partial(sample, rig, job), (usual, FACTOR * usual))
        name, spreads = job.__name__.replace("_", " "), {"usual": small, "tenfold": large}
        figures.append(Figure(f"{name}: time", large.median / small.median, "x", FACTOR, spreads))
        figures.append(Figure(f"{name}: peak memory, from {little:.0f} MB", much / little, "x", FACTOR))
    return figures
