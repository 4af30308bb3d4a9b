"""Prints results, for people and as JSON."""

import json
import os
import platform
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.figures import Figure, Result, Spread


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    kernel: str
    load: float
    baseline: str


def describe_machine() -> Machine:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    bwrap = shutil.which("bwrap")
    return Machine(
        processor=model[1] if model else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        kernel=platform.release(),
        load=os.getloadavg()[0],
        baseline=subprocess.check_output([bwrap, "--version"], text=True).strip()
        if bwrap
        else "no bubblewrap",
    )


def machine_text(machine: Machine) -> str:
    return (
        f"{machine.processor}, {machine.cores} cores, load {machine.load:.2f}, "
        f"Linux {machine.kernel}, {machine.baseline}"
    )


def result_text(result: Result) -> str:
    memory = ", ".join(result.held_by["memory"])
    lines = [
        f"{result.name}: {result.summary}",
        f"  uid {result.uid}, {result.backend} back end, memory held by {memory}",
    ]
    for figure in result.figures:
        lines.append(f"  {figure_text(figure)}")
        lines += [f"    {name:<16}{spread_text(spread)}" for name, spread in figure.spreads.items()]
    if not result.figures:
        lines.append("  does not apply to this user on this machine")
    return "\n".join(lines)


def figure_text(figure: Figure) -> str:
    text = f"{figure.label}: {figure.value:.2f} {figure.unit}"
    if figure.met is None:
        return text
    target = f"at most {figure.at_most:g}" if figure.at_least is None else f"at least {figure.at_least:g}"
    return f"{text}   target {target} {figure.unit}: {'met' if figure.met else 'MISSED'}"


def spread_text(spread: Spread) -> str:
    return (
        f"median {spread.median:7.2f} {spread.unit}   "
        f"quartiles {spread.lower_quartile:.2f} to {spread.upper_quartile:.2f}   p99 {spread.p99:.2f}   "
        f"n={spread.samples}"
    )


def as_json(machine: Machine, results: list[Result]) -> str:
    benchmarks = [
        asdict(result) | {"figures": [asdict(figure) | {"met": figure.met} for figure in result.figures]}
        for result in results
    ]
    return json.dumps({"machine": asdict(machine), "benchmarks": benchmarks}, indent=2)
