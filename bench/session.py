"""A trivial Python run in an open sandbox, over HTTP and audited, beside starting Python with no sandbox."""

import os
from pathlib import Path

from bench.figures import Figure
from bench.rig import Rig
from bench.server import open_sandbox, serve, timed_run
from bench.timing import alternate, milliseconds

PYTHON = "/usr/bin/python3"
TARGET = 0.15


def measure(rig: Rig) -> list[Figure]:
    config = f'python = {{ interpreter = "{PYTHON}" }}'
    with serve(rig, config) as server, server.connect() as client, Path(os.devnull).open("wb") as sink:
        timers = {
            "shutfast": timed_run(client, open_sandbox(client), {"code": "pass"}),
            "unsandboxed": lambda: milliseconds([PYTHON, "-c", "pass"], sink.fileno()),
        }
        spreads = alternate(timers, rig.rounds)
    ratio = spreads["shutfast"].median / spreads["unsandboxed"].median
    return [Figure("shutfast / unsandboxed", ratio, "x", TARGET, spreads)]
