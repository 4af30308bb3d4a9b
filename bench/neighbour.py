"""A tenant's fresh `echo` beside another tenant that is at every limit, against the same on an idle server.

The other tenant has one sandbox whose processes fill `pids`, 64 of them busy and each in its own session.
It also fills its private disk, holds most of its memory, and prints more than its output limit.
"""

import time
from contextlib import closing

from bench.client import PATIENCE_SECONDS, Client
from bench.errors import BenchError
from bench.figures import Figure, Spread
from bench.rig import Rig
from bench.server import Server, serve, timed_run

TARGET = 3
# The two cases take turns, so that the machine's drift falls on both.
TURNS = 3
WARM_UP_RUNS = 20
PAUSE_SECONDS = 0.01
LIMITS = {"memory": "256M", "disk": "32M", "pids": 128, "output": "1M"}
AT_EVERY_LIMIT = """
import os, time
with open("/tmp/full", "wb", buffering=0) as file:
    try:
        for _ in range(64):
            file.write(bytes(1 << 20))
    except OSError:
        pass
go, held = os.pipe()
for number in range(256):
    try:
        if os.fork() == 0:
            os.setsid()
            os.close(held)
            os.read(go, 1)
            end = time.monotonic() + 300
            while number < 64 and time.monotonic() < end:
                pass
            time.sleep(300)
            os._exit(0)
    except OSError:
        break
memory = b"x" * (64 << 20)
print("x" * (2 << 20), flush=True)
os.close(held)
time.sleep(300)
"""


def measure(rig: Rig) -> list[Figure]:
    alone: list[float] = []
    beside: list[float] = []
    with serve(rig) as server:
        for _ in range(TURNS):
            alone += echoes(server, rig.rounds // TURNS)
            with as_neighbour(server) as neighbour:
                sandbox, run = fill_every_limit(neighbour)
            beside += echoes(server, rig.rounds // TURNS)
            with as_neighbour(server) as neighbour:
                ended = neighbour.post(f"{run}/cancel", {})
                if ended["outcome"] != "cancelled":
                    raise BenchError(f"the neighbour's run ended by itself: {ended['notes']}")
                b"".join(neighbour.exchange([neighbour.head("DELETE", sandbox)]))
    spreads = {"beside": Spread.of(beside, "ms"), "alone": Spread.of(alone, "ms")}
    return [Figure("p99 beside / alone", spreads["beside"].p99 / spreads["alone"].p99, "x", TARGET, spreads)]


def as_neighbour(server: Server) -> closing[Client]:
    return closing(Client(server.port, server.neighbour_token))


def fill_every_limit(client: Client) -> tuple[str, str]:
    """Returns the routes of the sandbox and of its run."""
    sandbox = "/v1/sandboxes/" + client.post("/v1/sandboxes", {"limits": LIMITS})["id"]
    fields = {"command": ["python3", "-c", AT_EVERY_LIMIT], "background": True}
    run = "/v1/runs/" + client.post(f"{sandbox}/runs", fields)["id"]
    deadline = time.monotonic() + PATIENCE_SECONDS
    while b"xxxx" not in b"".join(client.exchange([client.head("GET", run)])):
        if time.monotonic() > deadline:
            raise BenchError("the neighbour did not reach its limits")
        time.sleep(0.1)
    return sandbox, run


def echoes(server: Server, count: int) -> list[float]:
    times = []
    with server.connect() as client:
        echo = timed_run(client, "/v1", {"command": ["echo", "hello"]})
        for _ in range(WARM_UP_RUNS + count):
            times.append(echo())
            time.sleep(PAUSE_SECONDS)
    return times[WARM_UP_RUNS:]
