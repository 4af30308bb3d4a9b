"""Times commands against each other, so that a busy moment slows them all alike."""

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from bench.figures import Spread
from bench.spawn import spawn, wait_for_success

WARM_UP_ROUNDS = 3


def interleave(commands: Mapping[str, Sequence[str]], rounds: int) -> dict[str, Spread]:
    """Wall time from spawn to exit, with output discarded."""
    with Path(os.devnull).open("wb") as sink:
        timers = {name: partial(milliseconds, command, sink.fileno()) for name, command in commands.items()}
        return alternate(timers, rounds)


def alternate(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Spread]:
    """Each timer does its work once and returns the milliseconds that it took.

    The rounds go through every order in turn: the kernel tears namespaces down after their
    process has exited, and that cost should not always fall on the same successor.
    """
    times: dict[str, list[float]] = {name: [] for name in timers}
    orders = itertools.cycle(itertools.permutations(timers))
    for order in itertools.islice(orders, WARM_UP_ROUNDS + rounds):
        for name in order:
            times[name].append(timers[name]())
    return {name: Spread.of(samples[WARM_UP_ROUNDS:], "ms") for name, samples in times.items()}


def milliseconds(command: Sequence[str], stdout: int) -> float:
    start = time.perf_counter()
    wait_for_success(spawn(command, stdout), command)
    return (time.perf_counter() - start) * 1000
