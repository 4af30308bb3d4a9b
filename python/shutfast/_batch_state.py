"""What the threads of one batch share: its jobs, its results, its server, and the way to stop them."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shutfast._errors import ServerUnavailableError, ShutfastError
from shutfast._modes import InterruptibleMode
from shutfast._results import Result
from shutfast._server import Server

# How long Ctrl-C waits for threads. One that is in the caller's own callback may take longer.
_INTERRUPT_TIMEOUT = 2


class Job(NamedTuple):
    position: int
    options: dict[str, Any]


class BatchState:
    def __init__(self, server: Server, jobs: list[dict[str, Any]]) -> None:
        self.total = len(jobs)
        self.waiting = deque(Job(*each) for each in enumerate(jobs))
        self.results: dict[int, Result | ShutfastError] = {}
        self.failed = 0
        self.errors: list[BaseException] = []
        self.stopped = threading.Event()
        self.mode = InterruptibleMode()
        self.server = server
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def take(self) -> Job | None:
        with suppress(IndexError):
            if not self.stopped.is_set():
                return self.waiting.popleft()
        return None

    def finish(self, job: Job, outcome: Result | ShutfastError) -> None:
        """A job's first outcome stands."""
        with self._lock:
            if job.position not in self.results:
                self.results[job.position] = outcome
                self.failed += not (isinstance(outcome, Result) and outcome.ok)

    def spawn(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                # The caller's own callback may have raised it.
                self.errors.append(error)
                self.stopped.set()
                self.mode.interrupt()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=guarded, daemon=True)
        self._threads.add(thread)
        thread.start()
        return thread

    def end(self) -> None:
        """Ends the calls in progress. This repeats, since a thread may have been about to connect."""
        self.stopped.set()
        deadline = time.monotonic() + _INTERRUPT_TIMEOUT
        while self._threads and time.monotonic() < deadline:
            self.mode.interrupt()
            time.sleep(0.01)

    @contextmanager
    def live_server(self) -> Iterator[Server]:
        """Replaces a private server that has died."""
        server = self.server
        if server.private and server.private.has_ended():
            server = Server(server.options, is_direct=server.is_direct)
            self.server = server
        try:
            yield server
        except ServerUnavailableError:
            # A server's connections end before it does, and the next job must not take it for alive.
            if server.private and not self.stopped.is_set():
                server.private.has_ended(within=1)
            raise
