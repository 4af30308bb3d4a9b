"""Creating a sandbox, running `print(1)` and killing it, beside starting Python with no sandbox."""

import json
import os
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

from bench.client import Client
from bench.errors import BenchError
from bench.figures import Figure, Spread
from bench.rig import DATA_PYTHON, Rig
from bench.server import Server, serve
from bench.spawn import ENVIRONMENT
from bench.timing import WARM_UP_ROUNDS, alternate, milliseconds
from bench.warm import IDLE_SECONDS, after_a_pause

PYTHON = "/usr/bin/python3"
CLIENT_PYTHON = Path(DATA_PYTHON).parents[2] / "environments/e2b/bin/python"
TARGET = 1.5
THROUGH_THE_CLIENT = """
import sys, time
from e2b_code_interpreter import Sandbox
for _ in range(int(sys.argv[1])):
    time.sleep(float(sys.argv[2]))
    start = time.perf_counter()
    with Sandbox.create() as sandbox:
        assert sandbox.run_code("print(1)").logs.stdout == ["1\\n"]
    print((time.perf_counter() - start) * 1000)
"""


def measure(rig: Rig) -> list[Figure]:
    config = f'python = {{ interpreter = "{PYTHON}" }}'
    with serve(rig, config) as server, server.connect() as client, Path(os.devnull).open("wb") as sink:
        ours = partial(three_requests, client, server.token)
        bare = partial(milliseconds, [PYTHON, "-c", "pass"], sink.fileno())
        timers = {"shutfast": partial(after_a_pause, ours), "unsandboxed": partial(after_a_pause, bare)}
        spreads = alternate(timers, rig.rounds)
        # The first ones would only use up what the pool holds.
        busy = [ours() for _ in range(2 * rig.rounds)][rig.rounds :]
        through_client = time_the_client(server, rig.rounds)
        busy_bare = [bare() for _ in range(2 * rig.rounds)][rig.rounds :]
    baseline = spreads["unsandboxed"].median
    # Back to back, some requests find the pool empty, which a median would hide.
    busy_ratio = statistics.mean(busy) / statistics.mean(busy_bare)
    busy_spreads = {"shutfast": Spread.of(busy, "ms"), "unsandboxed": Spread.of(busy_bare, "ms")}
    return [
        Figure("after a pause / unsandboxed", spreads["shutfast"].median / baseline, "x", TARGET, spreads),
        Figure("back to back (means) / unsandboxed", busy_ratio, "x", TARGET, busy_spreads),
        Figure(
            "E2B's Python client, after a pause",
            through_client.median,
            "ms",
            None,
            {"shutfast": through_client},
        ),
    ]


def three_requests(client: Client, token: str) -> float:
    def call(method: str, route: str, credential: str, body: bytes = b"") -> bytes:
        head = f"{method} /e2b{route} HTTP/1.1\r\nHost: localhost\r\n{credential}\r\n"
        return b"".join(client.exchange([f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body]))

    key = f"X-API-Key: {token}"
    start = time.perf_counter()
    created = json.loads(call("POST", "/v2/sandboxes", key, b'{"templateID": "code-interpreter-v1"}'))
    lines = call("POST", "/execute", f"X-Access-Token: {created['envdAccessToken']}", b'{"code": "print(1)"}')
    call("DELETE", f"/sandboxes/{created['sandboxID']}", key)
    elapsed = time.perf_counter() - start
    printed = [event["text"] for event in map(json.loads, lines.splitlines()) if event["type"] == "stdout"]
    if "".join(printed) != "1\n" or created["shutfast"]["enforcement"]["isolation"] != "full":
        raise BenchError(f"a run went wrong: {lines!r}, in {created['shutfast']}")
    return elapsed * 1000


def time_the_client(server: Server, rounds: int) -> Spread:
    if not os.access(CLIENT_PYTHON, os.X_OK):
        raise BenchError(f"{CLIENT_PYTHON} cannot be run; make it with scripts/test --venv-only")
    url = f"http://127.0.0.1:{server.port}/e2b"
    env = {
        "E2B_API_KEY": server.token,
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_DOMAIN": "e2b.invalid",
    }
    command = [str(CLIENT_PYTHON), "-c", THROUGH_THE_CLIENT, str(WARM_UP_ROUNDS + rounds), str(IDLE_SECONDS)]
    done = subprocess.run(command, env={**ENVIRONMENT, **env}, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"E2B's client failed: {done.stderr}")
    return Spread.of([float(line) for line in done.stdout.split()][WARM_UP_ROUNDS:], "ms")
