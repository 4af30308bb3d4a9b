"""An event stream that is read in the background, so that a wait for it can time out and lose nothing."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._modes import Mode
from shutfast._options import wrong_type

if TYPE_CHECKING:
    from shutfast._http import Reply

# It gets each event's name and data, and returns whether more are to come.
EventHandler = Callable[[str, Any], Awaitable[bool]]
StreamOpener = Callable[[Mode], AbstractAsyncContextManager["Reply"]]


class Feed:
    def __init__(self, mode: Mode, open_stream: StreamOpener, handle: EventHandler) -> None:
        self._changed = Notifier(mode)
        self._error: Exception | None = None
        self._is_stopped = False
        self.has_ended = False
        self._interrupt = mode.in_background(lambda mode: self._read(mode, open_stream, handle))

    def stop(self) -> None:
        """Any thread may call this, and so may the garbage collector."""
        self._is_stopped = True
        self._interrupt()

    async def wait_until(self, is_ready: Callable[[], object], deadline: Deadline) -> bool:
        """Returns False if the time ran out or the stream ended first. Raises the error that ended it."""
        while True:
            # These are read first, so that no event can slip in between the check and the wait.
            wait_for_change = self._changed.expect()
            has_ended = self.has_ended
            if is_ready():
                return True
            if self._error:
                raise self._error
            if has_ended or deadline.remaining() == 0:
                return False
            await wait_for_change(deadline.remaining())

    async def _read(self, mode: Mode, open_stream: StreamOpener, handle: EventHandler) -> None:
        try:
            async with open_stream(mode) as reply:
                while not self._is_stopped and await handle(*await reply.next_event()):
                    self._changed.notify()
        except Exception as error:
            self._fail(error)
        except BaseException:
            remedy = "use `attach` or `watch` again, on the loop that is to read it"
            self._fail(InvalidRequestError("the event loop that was reading this has ended", remedy))
            raise
        finally:
            self.has_ended = True
            self._changed.notify()

    def _fail(self, error: Exception) -> None:
        # `stop` ends the connection, which is no failure.
        if not self._is_stopped:
            self._error = error


class Notifier:
    """Wakes whoever has expected it, from a thread or a task."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._event = mode.new_event()
        # The garbage collector may notify, on a thread that is doing so already.
        self._lock = threading.RLock()

    def expect(self) -> Callable[[float], Awaitable[None]]:
        """Returns a wait, of at most so many seconds, for the first notification from now on."""
        return partial(self._mode.wait_for, self._event)

    def notify(self) -> None:
        with self._lock:
            event = self._event
            self._event = self._mode.new_event()
        event.set()


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, int | float)):
            raise wrong_type("timeout", timeout, "a number of seconds, or None to wait without limit")
        self._end = None if timeout is None else time.monotonic() + timeout

    def remaining(self, at_most: float = 300) -> float:
        """How long the next wait may be. It is 0 once the time has run out."""
        if self._end is None:
            return at_most
        return max(0, min(at_most, self._end - time.monotonic()))
