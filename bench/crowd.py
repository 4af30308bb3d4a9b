"""What 2,000 sandboxes do to the time of a launch. The server has no pool, so that every run makes one.

The kernel's costs grow with all that is on the machine, so the two cases are never side by side.
"""

from bench.figures import Figure, Spread
from bench.idle import FEW, fill
from bench.rig import Rig
from bench.server import serve, timed_run

MANY = 2000
CONFIG = "server.pool = 0"
RUNS = 300
TARGET = 1.2


def measure(rig: Rig) -> list[Figure]:
    times: dict[int, list[float]] = {MANY: [], FEW: []}
    for _ in range(rig.rounds):
        with serve(rig, CONFIG) as server:
            for count, added in (FEW, FEW), (MANY, MANY - FEW):
                fill(server, added)
                with server.connect() as client:
                    launch = timed_run(client, "/v1", {"command": ["/bin/true"]})
                    times[count] += [launch() for _ in range(RUNS)]
    spreads = {f"beside {count}": Spread.of(samples, "ms") for count, samples in times.items()}
    crowded, quiet = spreads.values()
    return [
        Figure(f"a launch beside {MANY} / beside {FEW}", crowded.median / quiet.median, "x", TARGET, spreads)
    ]
