"""What 1,000 idle processes cost the server, each with a reader attached.

The processes are spread over 10 sandboxes, and each sandbox has one thread however many it holds. Both counts
are taken after the server has had time to let its spare threads go.
"""

import resource
import time
from contextlib import ExitStack
from pathlib import Path

from bench.errors import BenchError
from bench.figures import MB, Figure
from bench.idle import field_bytes
from bench.rig import Rig
from bench.server import Server, open_sandbox, serve

PROCESSES = 1000
SANDBOXES = 10
SETTLE_SECONDS = 12
TARGET_THREADS = 10


def measure(rig: Rig) -> list[Figure]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with serve(rig, f"tenants.bench.concurrent_runs = {PROCESSES}") as server, ExitStack() as readers:
        with server.connect() as client:
            sandboxes = [open_sandbox(client) for _ in range(SANDBOXES)]
        threads_before, bytes_before = settled_use(server)
        with server.connect() as client:
            for number in range(PROCESSES):
                spawn = {"command": ["/bin/cat"], "background": True, "open_stdin": True}
                run = client.post(f"{sandboxes[number % SANDBOXES]}/runs", spawn)["id"]
                reader = readers.enter_context(server.connect())
                events = reader.exchange([reader.head("GET", f"/v1/runs/{run}/events")])
                if not any(b"event: started" in piece for piece in events):
                    raise BenchError(f"{run} did not start")
        threads, resident_bytes = settled_use(server)
        check_all_running(server)
    return [
        Figure("threads before", threads_before, "threads"),
        Figure(f"threads added by {PROCESSES}", threads - threads_before, "threads", TARGET_THREADS),
        Figure("the server's memory, each", (resident_bytes - bytes_before) / PROCESSES / MB, "MB"),
    ]


def settled_use(server: Server) -> tuple[int, int]:
    """The server's threads and resident bytes."""
    time.sleep(SETTLE_SECONDS)
    folder = Path(f"/proc/{server.pid}")
    return len(list((folder / "task").iterdir())), field_bytes(folder / "status", "VmRSS")


def check_all_running(server: Server) -> None:
    with server.connect() as client:
        listed = b"".join(client.exchange([client.head("GET", "/v1/runs")])).count(b'"pid"')
    if listed != PROCESSES:
        raise BenchError(f"only {listed} of {PROCESSES} processes are still running")
