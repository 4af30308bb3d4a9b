"""Many programs at once, each in a fresh sandbox."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from shutfast._batch_state import BatchState
from shutfast._batch_stream import QUOTA_RETRY_DELAYS, run_streamed
from shutfast._errors import InvalidRequestError, QuotaExceededError, ShutfastError
from shutfast._one_shot import OneShotOptions, run_once
from shutfast._options import RunOptions, check_options, wrong_type
from shutfast._results import Result
from shutfast._runs import has_output_callback
from shutfast._server import Server

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_CONCURRENCY = 1024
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
    if not jobs:
        return []
    batch = BatchState(server, jobs)
    # An interpreter needs a sandbox of its own, and a callback a stream of its own.
    if any(job.get("stateful") or has_output_callback(job) for job in jobs):
        _complete(batch, lambda: _run_separately(batch), min(worker_count, len(jobs)), progress)
    else:
        _complete(batch, lambda: run_streamed(batch, worker_count), 1, progress)
    return [batch.results[index] for index in range(len(jobs))]


def _check_program(program: object) -> dict[str, Any]:
    if isinstance(program, str):
        return {"code": program}
    if not isinstance(program, Mapping):
        raise wrong_type("programs", program, "source text, or a dict, for each program")
    return check_options(program, {"code", *RunOptions.__optional_keys__})


def _complete(batch: BatchState, work: Callable[[], None], thread_count: int, show_progress: bool) -> None:
    """The work is done on other threads, so that this one can draw the bar and take Ctrl-C."""
    started = time.monotonic()
    try:
        for worker in [batch.spawn(work) for _ in range(thread_count)]:
            while worker.is_alive():
                worker.join(_REDRAW_SECONDS)
                if show_progress:
                    _draw(batch, time.monotonic() - started)
    finally:
        # After Ctrl-C, no more runs start, and those in progress end.
        batch.end()
        if show_progress:
            _draw(batch, time.monotonic() - started, end="\n")
    if batch.errors:
        raise batch.errors[0]


def _run_separately(batch: BatchState) -> None:
    """Sends one request at a time, until no job is left."""
    while job := batch.take():
        for delay in (*QUOTA_RETRY_DELAYS, None):
            outcome = _run_job(batch, job.options)
            if not isinstance(outcome, QuotaExceededError) or delay is None or batch.stopped.wait(delay):
                break
        batch.finish(job, outcome)


def _run_job(batch: BatchState, options: dict[str, Any]) -> Result | ShutfastError:
    try:
        with batch.live_server() as server:
            return run_once(batch.mode, server, options.get("code"), options, paced=True)
    except ShutfastError as error:
        return error


def _draw(batch: BatchState, seconds: float, end: str = "") -> None:
    done = len(batch.results)
    bar = ("#" * (_BAR_WIDTH * done // batch.total)).ljust(_BAR_WIDTH, "-")
    rate = done / max(seconds, 1e-3)
    line = f"[{bar}] {done}/{batch.total}, {batch.failed} failed, {rate:.0f} a second"
    print(f"\r{line}  ", end=end, file=sys.stderr, flush=True)
