"""The checks that check-cgroup-v2 makes for each user. Every limit is tried beside a control.

usage: limits.py BINARY on|off [WRAPPER...]

The second argument says whether the kernel has Landlock. Each run is started through WRAPPER.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILL_MEMORY = ["dd", "if=/dev/zero", "of=/dev/null", "bs=128M", "count=1"]
CHILDREN = 40
COUNT_CHILDREN = f"""
import os, signal
started = 0
try:
    while started < {CHILDREN}:
        if os.fork() == 0:
            signal.pause()
        started += 1
except BlockingIOError:
    pass
print(started)
"""
MEASURE_CPU_SHARE = """
import time
start, used = time.monotonic(), time.process_time()
while time.monotonic() < start + 4:
    pass
print((time.process_time() - used) / (time.monotonic() - start))
"""


class CheckError(Exception):
    """What was seen in place of what was expected."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


@dataclass(frozen=True)
class Shutfast:
    command: list[str]
    has_landlock: bool

    def run(self, workload: list[str], *options: str) -> dict[str, Any]:
        command = [*self.command, "run", "--json", *options, "--", *workload]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        expect(process.stdout, f"exit status {process.returncode} and no result: {process.stderr}")
        result: dict[str, Any] = json.loads(process.stdout)
        expect("error" not in result, f"refused: {result.get('error')}")
        expect(
            result["enforcement"]["isolation"] == "full", f"isolation is not full: {result['enforcement']}"
        )
        # After every run, since a later one might tidy up after an earlier one.
        # Unlike rglob, os.walk passes over a scope that systemd removes meanwhile.
        left = [path for path, _, _ in os.walk("/sys/fs/cgroup") if Path(path).name.startswith("shutfast-")]
        expect(not left, f"cgroups were left behind: {left}")
        return result


def python(code: str) -> list[str]:
    return ["/usr/bin/python3", "-S", "-c", code]


def output_of(result: dict[str, Any]) -> str:
    expect(result["exit_code"] == 0, f"{result['outcome']} with {result['exit_code']}: {result['stderr']}")
    return str(result["stdout"])


def expect_kernel_holds(result: dict[str, Any], guarantee: str) -> None:
    held = result["enforcement"]["guarantees"][guarantee]
    expect(held["enforced"] and held["strength"] == "kernel", f"not held by the kernel: {held}")


def landlock(shutfast: Shutfast) -> str:
    result = shutfast.run(["echo", "hello"])
    expect(output_of(result) == "hello\n", f"printed {result['stdout']!r}")
    report = result["enforcement"]
    credited = "landlock" in json.dumps(report["guarantees"]).lower()
    expect(credited == shutfast.has_landlock, f"the report is wrong about Landlock: {report['guarantees']}")
    if shutfast.has_landlock:
        return "on, and credited"
    caveats = [caveat for caveat in report["caveats"] if "landlock" in caveat.lower()]
    expect(caveats, f"no caveat mentions Landlock: {report['caveats']}")
    return f"off, with the caveat: {caveats[0]}"


def memory(shutfast: Shutfast) -> str:
    output_of(shutfast.run(FILL_MEMORY, "--memory", "256M"))
    result = shutfast.run(FILL_MEMORY, "--memory", "64M")
    expect_kernel_holds(result, "memory")
    expect(result["outcome"] == "out_of_memory", f"128M under --memory 64M ended as {result['outcome']}")
    return (
        f"128M fits in 256M and is killed in 64M, at a peak of {result['usage']['peak_memory_bytes'] >> 20}M"
    )


def pids(shutfast: Shutfast) -> str:
    limit = 16
    control = int(output_of(shutfast.run(python(COUNT_CHILDREN))))
    expect(control == CHILDREN, f"only {control} of {CHILDREN} children started under the default limit")
    result = shutfast.run(python(COUNT_CHILDREN), "--pids", str(limit))
    expect_kernel_holds(result, "pids")
    started = int(output_of(result))
    expect(0 < started < limit, f"{started} children started under --pids {limit}")
    return f"{control} children start by default, {started} under --pids {limit}"


def cpus(shutfast: Shutfast) -> str:
    limit = 0.2
    most = limit * 1.25
    control = float(output_of(shutfast.run(python(MEASURE_CPU_SHARE))))
    expect(control > most, f"the control got only {control:.2f} of a core; the host is too busy to tell")
    result = shutfast.run(python(MEASURE_CPU_SHARE), "--cpus", str(limit))
    expect_kernel_holds(result, "cpu")
    share = float(output_of(result))
    expect(share <= most, f"{share:.2f} of a core under --cpus {limit}")
    return f"a busy loop gets {control:.2f} of a core by default, {share:.2f} under --cpus {limit}"


def timeout(shutfast: Shutfast) -> str:
    result = shutfast.run(["sh", "-c", "sleep 60 & sleep 60"], "--timeout", "2s")
    expect(result["outcome"] == "timeout", f"ended as {result['outcome']}")
    return "a tree that is killed leaves no cgroup"


def main() -> int:
    binary, landlock_state, *wrapper = sys.argv[1:]
    shutfast = Shutfast([*wrapper, binary], has_landlock=landlock_state == "on")
    status = 0
    for check in (landlock, memory, pids, cpus, timeout):
        try:
            print(f"  ok    {check.__name__}: {check(shutfast)}", flush=True)
        except CheckError as error:
            print(f"  FAIL  {check.__name__}: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
