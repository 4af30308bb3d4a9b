"""The resident memory of shutfast's own processes while a workload prints 1 GB.

The figure is the sum of their high-water marks, so a page that they share counts once for each.
`ru_maxrss` would not do: it starts from the size of the Python process that spawned the command.
"""

import os
import select
import time
from collections.abc import Sequence

from bench import processes
from bench.errors import BenchError
from bench.figures import MB, Figure, Spread
from bench.rig import Rig
from bench.spawn import spawn, wait_for_success

PRINTED_BYTES = 1000 * MB
WORKLOAD = [
    "/bin/sh",
    "-c",
    f"yes 'a line of ordinary text, as a build might log it' | head -c {PRINTED_BYTES}",
]
WORKLOAD_NAMES = {"sh", "yes", "head", "curl"}
SAMPLE_SECONDS = 0.002
TARGET_MB = 20


def measure(rig: Rig) -> list[Figure]:
    return [
        figure("peak resident, streamed", rig.shutfast(WORKLOAD), rig.rounds, least_output=PRINTED_BYTES),
        figure("peak resident, --json", rig.shutfast(WORKLOAD, ["--json"]), rig.rounds, least_output=1),
    ]


def figure(label: str, command: Sequence[str], rounds: int, least_output: int) -> Figure:
    peaks = [watch(command, least_output) for _ in range(rounds)]
    total = Spread.of([sum(peak) / MB for peak in peaks], "MB")
    largest = Spread.of([max(peak) / MB for peak in peaks], "MB")
    return Figure(label, total.highest, "MB", TARGET_MB, {"all processes": total, "largest process": largest})


def watch(command: Sequence[str], least_output: int) -> list[int]:
    """Drains the command's output. Returns each process's bytes at the moment their sum was highest."""
    reader, writer = os.pipe()
    pid = spawn(command, writer)
    os.close(writer)
    peak: list[int] = []
    received = 0
    next_sample = 0.0
    buffer = bytearray(1 << 20)
    with os.fdopen(reader, "rb", buffering=0) as output:
        while True:
            readable, _, _ = select.select([output], [], [], SAMPLE_SECONDS)
            # Always sample before the first read: a full pipe holds shutfast still, its result built.
            if received == 0 or time.monotonic() >= next_sample:
                peak = max(peak, own_memory(pid), key=sum)
                next_sample = time.monotonic() + SAMPLE_SECONDS
            if readable:
                count = output.readinto(buffer)
                if not count:
                    break
                received += count
    wait_for_success(pid, command)
    if received < least_output:
        raise BenchError(f"only {received} bytes of output arrived, of at least {least_output}")
    if not peak:
        raise BenchError("could not read the process tree; the kernel needs CONFIG_PROC_CHILDREN")
    return peak


def own_memory(pid: int) -> list[int]:
    return [
        process.peak_resident_bytes for process in processes.tree(pid) if process.name not in WORKLOAD_NAMES
    ]
