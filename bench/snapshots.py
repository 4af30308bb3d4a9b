"""Snapshot, rollback and fork of a large workspace in which little has changed, against `cp -a`."""

import os
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from bench.client import Client
from bench.errors import BenchError
from bench.figures import Figure, Spread
from bench.rig import Rig
from bench.server import open_sandbox, serve

FILES = int(os.environ.get("SHUTFAST_BENCH_FILES", 100_000))
FILES_IN_FOLDER = 100
CHANGED = 10
FORKS = 100
FILL = f"""
import os
for folder in range({FILES // FILES_IN_FOLDER}):
    os.mkdir(str(folder))
    for name in range({FILES_IN_FOLDER}):
        with open(f"{{folder}}/{{name}}", "w") as file:
            file.write("x" * 1000)
"""
CHANGE = f"for folder in $(seq {CHANGED}); do echo changed >> $folder/0; done"
CONFIG = 'limits = { disk = "4G", timeout = "10m" }'


class Stopwatch:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.samples[name].append((time.perf_counter() - start) * 1000)

    def spread(self, name: str) -> Spread:
        return Spread.of(self.samples[name], "ms")


def measure(rig: Rig) -> list[Figure]:
    copying = time_copies(rig)
    figures = []
    with serve(rig, CONFIG) as server, server.connect() as client:
        for case, is_live in ("started from a snapshot", False), ("wrote the files itself", True):
            watch = time_rounds(client, rig.rounds, is_live)
            for name, least in ("snapshot", 50), ("rollback", 50), (f"{FORKS} forks", 1):
                own = watch.spread(name)
                ratio = copying.median / own.median
                spreads = {name: own, "cp -a": copying}
                figures.append(Figure(f"{case}: cp -a over {name}", ratio, "x", None, spreads, least))
            for name in "first snapshot", "command after rollback", "command in a fork":
                figures.append(Figure(f"{case}: {name}", watch.spread(name).median, "ms"))
    return figures


def time_copies(rig: Rig) -> Spread:
    """Nothing is deleted between the copies, since ext4 is slow to make files after that."""
    watch = Stopwatch()
    with tempfile.TemporaryDirectory(dir=rig.workspace) as folder:
        os.mkdir(source := f"{folder}/source")
        subprocess.run([shutil.which("python3") or "python3", "-c", FILL], cwd=source, check=True)
        for number in range(3):
            os.sync()
            with watch.timing("copy"):
                subprocess.run(["cp", "-a", source, f"{folder}/{number}"], check=True)
    return watch.spread("copy")


def time_rounds(client: Client, rounds: int, is_live: bool) -> Stopwatch:
    watch = Stopwatch()
    sandbox = open_sandbox(client)
    run(client, sandbox, "python3", "-c", FILL)
    with watch.timing("first snapshot"):
        first = client.post(f"{sandbox}/snapshots", {})["id"]
    if not is_live:
        delete(client, sandbox)
        sandbox = "/v1/sandboxes/" + client.post("/v1/sandboxes", {"snapshot": first})["id"]
    os.sync()
    for _ in range(rounds):
        run(client, sandbox, "sh", "-c", CHANGE)
        with watch.timing("snapshot"):
            client.post(f"{sandbox}/snapshots", {})
        run(client, sandbox, "sh", "-c", CHANGE)
        with watch.timing(f"{FORKS} forks"):
            made = client.post(f"{sandbox}/fork", {"count": FORKS})["sandboxes"]
        forks = [f"/v1/sandboxes/{fork['id']}" for fork in made]
        with watch.timing("command in a fork"):
            run(client, forks[0], "grep", "-q", "changed", "1/0")
        for fork in forks:
            delete(client, fork)
    # A sandbox has written all its files itself only until its first rollback.
    for _ in range(1 if is_live else rounds):
        run(client, sandbox, "sh", "-c", CHANGE)
        with watch.timing("rollback"):
            client.post(f"{sandbox}/rollback", {"snapshot": first})
        with watch.timing("command after rollback"):
            run(client, sandbox, "grep", "-qvz", "changed", "1/0")
    delete(client, sandbox)
    return watch


def run(client: Client, sandbox: str, *command: str) -> None:
    result = client.post(f"{sandbox}/runs", {"command": command})
    if result["exit_code"] != 0:
        raise BenchError(f"{command[0]} failed in the sandbox: {result}")


def delete(client: Client, route: str) -> None:
    b"".join(client.exchange([client.head("DELETE", route)]))
