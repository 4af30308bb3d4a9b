"""Times `run_batch` against plain subprocesses of the same Python. It runs where the client's packages are.

Standard input has a JSON list of batches, and standard output gets the seconds that each way took for each.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import shutfast

# The server frees a sandbox after it has answered. That is over by then, and is charged to it.
TEARDOWN_SECONDS = 0.02


def sandboxed(programs: list[str]) -> None:
    for result in shutfast.run_batch(programs):
        if isinstance(result, shutfast.ShutfastError) or not result.ok:
            sys.exit(f"a run went wrong: {result}")
    time.sleep(TEARDOWN_SECONDS)


def unsandboxed(programs: list[str]) -> None:
    def run(program: str) -> None:
        subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as workers:
        list(workers.map(run, programs))


def main() -> None:
    seconds: dict[str, list[float]] = {"shutfast": [], "unsandboxed": []}
    batches = json.load(sys.stdin)
    sandboxed(["pass"])
    for batch in batches:
        for name, way in ("shutfast", sandboxed), ("unsandboxed", unsandboxed):
            started = time.perf_counter()
            way(batch)
            seconds[name].append(time.perf_counter() - started)
    json.dump(seconds, sys.stdout)


if __name__ == "__main__":
    main()
