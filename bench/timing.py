"""Times commands against each other, so that a busy moment slows them all alike."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.figures import Spread
from bench.spawn import spawn, wait_for_success

WARM_UP_ROUNDS = 3


def interleave(commands: Mapping[str, Sequence[str]], rounds: int) -> dict[str, Spread]:
    """Wall time from spawn to exit, with output discarded.

    The rounds go through every order in turn: the kernel tears namespaces down after their
    process has exited, and that cost should not always fall on the same successor.
    """
    times: dict[str, list[float]] = {name: [] for name in commands}
    orders = itertools.cycle(itertools.permutations(commands))
    with Path(os.devnull).open("wb") as sink:
        for order in itertools.islice(orders, WARM_UP_ROUNDS + rounds):
            for name in order:
                times[name].append(milliseconds(commands[name], sink.fileno()))
    return {name: Spread.of(samples[WARM_UP_ROUNDS:], "ms") for name, samples in times.items()}


def milliseconds(command: Sequence[str], stdout: int) -> float:
    start = time.perf_counter()
    wait_for_success(spawn(command, stdout), command)
    return (time.perf_counter() - start) * 1000
