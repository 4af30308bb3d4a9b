"""How far a workload gets past the memory limit where a supervisor, not a cgroup, holds it."""

from bench.errors import BenchError
from bench.figures import MB, Figure, Spread
from bench.rig import Rig

LIMIT_MIB = 256
# The workload stops growing here, so a broken supervisor cannot exhaust the machine.
CEILING_MIB = LIMIT_MIB + 1024

# One thread fills memory as fast as it can, and reports its resident size after each MiB.
WORKLOAD = f"""
import os, time
statm = os.open("/proc/self/statm", os.O_RDONLY)
page = os.sysconf("SC_PAGE_SIZE")
held = []
for _ in range({CEILING_MIB}):
    held.append(b"x" * (1 << 20))
    os.write(1, b"%d\\n" % (int(os.pread(statm, 100, 0).split()[1]) * page))
time.sleep(5)
"""


def measure(rig: Rig) -> list[Figure]:
    strength = rig.result_of(["/bin/true"])["enforcement"]["guarantees"]["memory"]["strength"]
    if strength != "supervised":
        return []
    spread = Spread.of([bytes_over(rig) / MB for _ in range(rig.rounds)], "MB")
    return [
        Figure(
            f"worst overshoot of --memory {LIMIT_MIB}M", spread.highest, "MB", spreads={"overshoot": spread}
        )
    ]


def bytes_over(rig: Rig) -> int:
    result = rig.result_of(["/usr/bin/python3", "-c", WORKLOAD], ["--memory", f"{LIMIT_MIB}M"])
    if result["outcome"] != "out_of_memory":
        raise BenchError(
            f"the limit did not end the workload: outcome {result['outcome']}; {result['stderr']}"
        )
    sizes = [int(line) for line in result["stdout"].split()]
    if not 0 < len(sizes) < CEILING_MIB:
        raise BenchError(
            f"the workload was stopped after {len(sizes)} of {CEILING_MIB} MiB, which measures nothing"
        )
    return max(sizes) - (LIMIT_MIB << 20)
