"""Many small, distinct Python programs through `run_batch` with no options, beside plain subprocesses."""

import json
import subprocess
from pathlib import Path

from bench.errors import BenchError
from bench.figures import Figure, Spread
from bench.rig import DATA_PYTHON, Rig
from bench.spawn import ENVIRONMENT

ROOT = Path(__file__).resolve().parents[1]
# The client comes from this checkout. PYTHONPATH would put it on the programs' path too.
START = "import runpy, sys; sys.path[0] = sys.argv[1]; runpy.run_path(sys.argv[2], None, '__main__')"
BATCH_SIZE = 250
TARGET = 2.5
SMALL_PROGRAMS = [
    "print(sum(n * n for n in range({0})))",
    "print(sorted(str({0} ** 20))[:5])",
    "def f(n): return n if n < 2 else f(n - 1) + f(n - 2)\nassert f({0} % 12) >= 0",
    "import math; print(math.gcd({0}, 5040), math.isqrt({0}))",
    "words = 'a b c a'.split() * ({0} % 50); print({{w: words.count(w) for w in words}})",
]
IMPORTING_PROGRAMS = [
    "from typing import List\ndef total(ns: List[int]) -> int: return sum(ns)\nprint(total([{0}, 1]))",
    "import collections; print(collections.Counter(str({0} ** 9)).most_common(2))",
    "import re; print(re.findall('[1-4]+', str({0} ** 9)))",
    "import heapq, itertools; print(heapq.nsmallest(3, itertools.accumulate(range({0} % 90))))",
    "import random; random.seed({0}); print(random.random())",
]


def measure(rig: Rig) -> list[Figure]:
    return [
        throughput(rig, "small programs", SMALL_PROGRAMS),
        throughput(rig, "small programs with imports", IMPORTING_PROGRAMS),
    ]


def throughput(rig: Rig, label: str, kinds: list[str]) -> Figure:
    programs = [kinds[number % len(kinds)].format(number) for number in range(BATCH_SIZE * rig.rounds)]
    batches = [programs[start : start + BATCH_SIZE] for start in range(0, len(programs), BATCH_SIZE)]
    env = ENVIRONMENT | {"SHUTFAST_BIN": str(rig.binary), "HOME": str(rig.workspace)}
    command = [DATA_PYTHON, "-c", START, str(ROOT / "python"), str(ROOT / "bench/batch_driver.py")]
    done = subprocess.run(
        command, env=env, input=json.dumps(batches), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise BenchError(done.stderr)
    seconds: dict[str, list[float]] = json.loads(done.stdout)
    spreads = {
        name: Spread.of([each * 1000 / BATCH_SIZE for each in times], "ms") for name, times in seconds.items()
    }
    ratio = sum(seconds["unsandboxed"]) / sum(seconds["shutfast"])
    return Figure(f"{label}, throughput", ratio, "x", spreads=spreads, at_least=TARGET)
