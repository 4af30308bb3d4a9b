"""Many programs at once, each in a fresh sandbox."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError, QuotaExceededError, ShutfastError
from shutfast._options import RunOptions, checked, wrong_type
from shutfast._results import Result
from shutfast._runs import execute
from shutfast._sandbox import OneShotOptions
from shutfast._server import Server

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_AT_ONCE = 1024
_QUOTA_PAUSES = (0.05, 0.2, 1, 2, 5, 10)
_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1


def run_batch(
    programs: Iterable[str | Mapping[str, Any]],
    *,
    concurrency: int | None = None,
    progress: bool | None = None,
    **options: Unpack[OneShotOptions],
) -> list[Result | ShutfastError]:
    """Runs each program in a fresh sandbox, and returns their results in order.

    A program is source text, or a dict of `code` and `RunOptions`. One that is refused gives its error in
    place of a result. The progress bar is shown on a terminal, unless `progress` says otherwise.
    """
    if isinstance(programs, str | bytes | Mapping):
        raise wrong_type("programs", programs, "a list of programs")
    at_once = 2 * (os.cpu_count() or 1) if concurrency is None else concurrency
    if not isinstance(at_once, int) or not 1 <= at_once <= _MOST_AT_ONCE:
        raise InvalidRequestError(f"`concurrency` is {at_once!r}", f"give 1 to {_MOST_AT_ONCE}")
    shared = checked(options, OneShotOptions.__optional_keys__)
    jobs = [shared | _checked_program(program) for program in programs]
    # Made first, so that a policy that cannot be proved is one error and not thousands.
    server = Server(shared)
    _ = server.profile
    if concurrency is None and not server.is_operator:
        at_once = min(at_once, server.endpoint.call("GET", "/v1/runtime")["quotas"]["concurrent_runs"])
    return _Batch(server, jobs).complete(at_once, sys.stderr.isatty() if progress is None else progress)


def _checked_program(program: object) -> dict[str, Any]:
    if isinstance(program, str):
        return {"code": program}
    if not isinstance(program, Mapping):
        raise wrong_type("programs", program, "source text, or a dict, for each program")
    return checked(program, {"code", *RunOptions.__optional_keys__})


class _Batch:
    def __init__(self, server: Server, jobs: list[dict[str, Any]]) -> None:
        self.server = server
        self.total = len(jobs)
        self.waiting = list(enumerate(jobs))[::-1]
        self.results: dict[int, Result | ShutfastError] = {}
        self.faults: list[BaseException] = []
        self.lock = threading.Lock()

    def complete(self, at_once: int, with_bar: bool) -> list[Result | ShutfastError]:
        workers = [threading.Thread(target=self.work, daemon=True) for _ in range(min(at_once, self.total))]
        started = time.monotonic()
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                while worker.is_alive():
                    worker.join(_REDRAW_SECONDS)
                    if with_bar:
                        self.draw(time.monotonic() - started)
        finally:
            # After Ctrl-C no more begin.
            self.stop()
            if with_bar and self.total:
                self.draw(time.monotonic() - started, end="\n")
        if self.faults:
            raise self.faults[0]
        return [self.results[index] for index in range(self.total)]

    def stop(self) -> None:
        with self.lock:
            self.waiting.clear()

    def work(self) -> None:
        try:
            while True:
                with self.lock:
                    if not self.waiting:
                        return
                    index, job = self.waiting.pop()
                self.results[index] = self.attempt(job)
        except BaseException as fault:
            # Such as one from the caller's own callback.
            self.faults.append(fault)
            self.stop()

    def attempt(self, job: dict[str, Any]) -> Result | ShutfastError:
        pauses = iter(_QUOTA_PAUSES)
        while True:
            try:
                return execute(self.server, None, job.get("code"), job)
            except ShutfastError as error:
                if not isinstance(error, QuotaExceededError) or (pause := next(pauses, None)) is None:
                    return error
            time.sleep(pause)

    def draw(self, seconds: float, end: str = "") -> None:
        done = list(self.results.values())
        failed = sum(not (isinstance(each, Result) and each.ok) for each in done)
        bar = ("#" * (_BAR_WIDTH * len(done) // self.total)).ljust(_BAR_WIDTH, "-")
        rate = len(done) / max(seconds, 1e-3)
        line = f"[{bar}] {len(done)}/{self.total}, {failed} failed, {rate:.0f} a second"
        print(f"\r{line}  ", end=end, file=sys.stderr, flush=True)
