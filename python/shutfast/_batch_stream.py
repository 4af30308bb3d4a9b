"""Sends a batch's jobs to `POST /v1/batches`, and collects the answers as they are streamed back."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from shutfast._batch_state import BatchState, Job
from shutfast._errors import QuotaExceededError, ServerUnavailableError, ShutfastError, error_from
from shutfast._modes import run_blocking
from shutfast._one_shot import one_shot_request
from shutfast._results import result_from
from shutfast._runs import check_output_size, decide
from shutfast._server import Server

# One request stays within the server's limits of 10,000 runs, 64 MiB and 200,000 values.
_MAX_RUNS = 10_000
_MAX_BYTES = 32 << 20
_MAX_COMMAS = 190_000
# Reading several small results at one waking takes much less CPU time than waking for each.
_GATHER_SECONDS = 0.02
_MIN_IDLE_SECONDS = 0.0005
_MAX_GATHERED_BYTES = 4096
_MIN_LEFT_TO_GATHER = 16
QUOTA_RETRY_DELAYS = (0.05, 0.2, 1, 2, 5, 10)


def run_streamed(batch: BatchState, concurrency: int) -> None:
    can_resume = _can_resume(batch.server)
    max_runs = _MAX_RUNS
    while batch.waiting and not batch.stopped.is_set():
        unanswered: dict[int, Job] = {}
        try:
            with batch.live_server() as server:
                runs = _take_runs(batch, server, max_runs, unanswered)
                body = b'{"concurrency":%d,"runs":[%s]}' % (concurrency, b",".join(runs))
                _send_with_retries(batch, server, body, unanswered)
            max_runs = _MAX_RUNS
        except ShutfastError as error:
            # While the server is down, encoding all the jobs for each try would take very long.
            max_runs = concurrency
            if not unanswered:
                # No server could be started, and the next job tries again.
                unanswered = {0: job} if (job := batch.take()) else {}
            lost = list(unanswered.values())
            if isinstance(error, ServerUnavailableError) and can_resume:
                # These were in progress, and one of them may be the cause, so none is sent again.
                batch.waiting.extendleft(reversed(lost[concurrency:]))
                del lost[concurrency:]
            for job in lost:
                batch.finish(job, error)


def _can_resume(server: Server) -> bool:
    """Whether the runs behind the first `concurrency` unanswered ones may be sent again after a loss.

    A private server's socket loses no answer, so those have not started. A network can lose any number.
    """
    if server.private:
        return True
    report = server.profile()["enforcement"]
    grants = report["grants"]
    return report["isolation"] == "full" and not (report["waived"] or grants["write"] or grants.get("hosts"))


def _take_runs(batch: BatchState, server: Server, max_runs: int, taken: dict[int, Job]) -> list[bytes]:
    """Encodes as many jobs as fit in one request, and adds each to `taken` under its index there."""
    # httpx is slow to import, and the server has loaded it by now.
    from shutfast._http import encode_json

    runs: list[bytes] = []
    size = commas = 0
    while len(runs) < max_runs and (job := batch.take()):
        try:
            run = encode_json(one_shot_request(server, job.options.get("code"), job.options))
        except ShutfastError as error:
            batch.finish(job, error)
            continue
        size += len(run)
        commas += run.count(b",") + 1
        if runs and (size > _MAX_BYTES or commas > _MAX_COMMAS):
            batch.waiting.appendleft(job)
            break
        taken[len(runs)] = job
        runs.append(run)
    return runs


def _send_with_retries(batch: BatchState, server: Server, body: bytes, unanswered: dict[int, Job]) -> None:
    """A quota can refuse only the request as a whole, before any of its runs has started."""
    for delay in QUOTA_RETRY_DELAYS:
        try:
            return run_blocking(_send(batch, server, body, unanswered))
        except QuotaExceededError:
            if batch.stopped.wait(delay):
                raise
    return run_blocking(_send(batch, server, body, unanswered))


async def _send(batch: BatchState, server: Server, body: bytes, unanswered: dict[int, Job]) -> None:
    async with server.endpoint.stream(batch.mode, "POST", "/v1/batches", body) as reply:
        if not reply.is_event_stream:
            raise reply.not_shutfast()
        while unanswered:
            asked = time.monotonic()
            name, event = await reply.next_event()
            was_idle = time.monotonic() - asked > _MIN_IDLE_SECONDS
            if name == "result":
                job = unanswered.pop(event["index"])
                result = result_from(event["result"])
                size = len(result.stdout_bytes) + len(result.stderr_bytes)
                batch.finish(job, _size_error(size, job) or result)
                if was_idle and size <= _MAX_GATHERED_BYTES and len(unanswered) > _MIN_LEFT_TO_GATHER:
                    time.sleep(_GATHER_SECONDS)
            elif name == "refusal":
                batch.finish(unanswered.pop(event["index"]), error_from(event["refusal"]))
            elif name == "pending":
                # The `approve` function may wait for a person, and the other runs go on meanwhile.
                batch.spawn(partial(_decide, batch, server, unanswered[event["index"]], event["pending"]))
        await reply.discard_rest()


def _size_error(size: int, job: Job) -> ShutfastError | None:
    try:
        check_output_size(size, job.options)
    except ShutfastError as error:
        return error
    return None


def _decide(batch: BatchState, server: Server, job: Job, pending: Mapping[str, Any]) -> None:
    try:
        run_blocking(decide(batch.mode, server, pending["approval"]))
    except ShutfastError as error:
        batch.finish(job, error)
        # If the withdrawal fails too, the first error is the one to report.
        with suppress(ShutfastError):
            server.endpoint.call("POST", f"/v1/runs/{pending['id']}/cancel")
