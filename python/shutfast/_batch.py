"""Many programs at once, each in a fresh sandbox."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError, QuotaExceededError, ServerUnavailableError, ShutfastError
from shutfast._modes import InterruptibleMode
from shutfast._one_shot import OneShotOptions, run_once
from shutfast._options import RunOptions, check_options, wrong_type
from shutfast._results import Result
from shutfast._server import Server

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_CONCURRENCY = 1024
_QUOTA_RETRY_DELAYS = (0.05, 0.2, 1, 2, 5, 10)
_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1
# How long Ctrl-C waits for workers. One that is in the caller's own callback may take longer.
_INTERRUPT_TIMEOUT = 2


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
    worker_count = concurrency
    if worker_count is None:
        worker_count = 2 * (os.cpu_count() or 1)
    if not isinstance(worker_count, int) or not 1 <= worker_count <= _MAX_CONCURRENCY:
        raise InvalidRequestError(f"`concurrency` is {worker_count!r}", f"give 1 to {_MAX_CONCURRENCY}")
    shared = check_options(options, OneShotOptions.__optional_keys__)
    jobs = [shared | _check_program(program) for program in programs]
    server = Server(shared, is_direct=True)
    # The profile is fetched first, so that a policy that cannot be proved is one error and not thousands.
    server.profile()
    if concurrency is None and not server.is_operator:
        quotas = server.endpoint.call("GET", "/v1/runtime")["quotas"]
        worker_count = min(worker_count, quotas["concurrent_runs"])
    if progress is None:
        progress = sys.stderr.isatty()
    return _Batch(server, jobs).complete(worker_count, progress)


def _check_program(program: object) -> dict[str, Any]:
    if isinstance(program, str):
        return {"code": program}
    if not isinstance(program, Mapping):
        raise wrong_type("programs", program, "source text, or a dict, for each program")
    return check_options(program, {"code", *RunOptions.__optional_keys__})


class _Batch:
    def __init__(self, server: Server, jobs: list[dict[str, Any]]) -> None:
        self.server = server
        self.total = len(jobs)
        self.waiting = deque(enumerate(jobs))
        self.results: dict[int, Result | ShutfastError] = {}
        self.running: set[int] = set()
        self.errors: list[BaseException] = []
        self.lock = threading.Lock()
        self.stopped = threading.Event()
        self.mode = InterruptibleMode()

    def complete(self, worker_count: int, show_progress: bool) -> list[Result | ShutfastError]:
        workers = [
            threading.Thread(target=self.work, daemon=True) for _ in range(min(worker_count, self.total))
        ]
        started = time.monotonic()
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                while worker.is_alive():
                    worker.join(_REDRAW_SECONDS)
                    if show_progress:
                        self.draw(time.monotonic() - started)
        finally:
            # After Ctrl-C, no more runs start, and those in progress end.
            self.stop()
            self.interrupt()
            if show_progress and self.total:
                self.draw(time.monotonic() - started, end="\n")
        if self.errors:
            raise self.errors[0]
        return [self.results[index] for index in range(self.total)]

    def stop(self) -> None:
        with self.lock:
            self.waiting.clear()
        self.stopped.set()

    def interrupt(self) -> None:
        """This repeats, since a worker may have been about to connect."""
        deadline = time.monotonic() + _INTERRUPT_TIMEOUT
        while self.running and time.monotonic() < deadline:
            self.mode.interrupt()
            time.sleep(0.01)

    def work(self) -> None:
        try:
            while True:
                with self.lock:
                    if not self.waiting:
                        return
                    index, job = self.waiting.popleft()
                    self.running.add(index)
                try:
                    self.results[index] = self.run_with_retries(job)
                finally:
                    self.running.discard(index)
        except BaseException as error:
            # The caller's own callback may have raised it.
            self.errors.append(error)
            self.stop()

    def run_with_retries(self, job: dict[str, Any]) -> Result | ShutfastError:
        for delay in _QUOTA_RETRY_DELAYS:
            outcome = self.run_job(job)
            if not isinstance(outcome, QuotaExceededError) or self.stopped.wait(delay):
                return outcome
        return self.run_job(job)

    def run_job(self, job: dict[str, Any]) -> Result | ShutfastError:
        try:
            server = self.live_server()
            try:
                return run_once(self.mode, server, job.get("code"), job)
            except ServerUnavailableError:
                # A server's connections end before it does, and the next job must not take it for alive.
                if server.private and not self.stopped.is_set():
                    server.private.has_ended(within=1)
                raise
        except ShutfastError as error:
            return error

    def live_server(self) -> Server:
        """Replaces a private server that has died. Its runs may have had effects, so none is sent again."""
        server = self.server
        if server.private and server.private.has_ended():
            server = Server(server.options, is_direct=server.is_direct)
            self.server = server
        return server

    def draw(self, seconds: float, end: str = "") -> None:
        done = list(self.results.values())
        failed = sum(not (isinstance(each, Result) and each.ok) for each in done)
        bar = ("#" * (_BAR_WIDTH * len(done) // self.total)).ljust(_BAR_WIDTH, "-")
        rate = len(done) / max(seconds, 1e-3)
        line = f"[{bar}] {len(done)}/{self.total}, {failed} failed, {rate:.0f} a second"
        print(f"\r{line}  ", end=end, file=sys.stderr, flush=True)
