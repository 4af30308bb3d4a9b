"""An event stream that is read in the background, so that a wait for it can time out and lose nothing."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._modes import Mode
from shutfast._options import wrong_type

if TYPE_CHECKING:
    from shutfast._http import Endpoint

# It gets each event's name and data, and returns whether more are to come.
EventHandler = Callable[[str, Any], Awaitable[bool]]


class Feed:
    def __init__(
        self, mode: Mode, endpoint: Endpoint, route: str, query: Mapping[str, str], handle: EventHandler
    ) -> None:
        self._mode = mode
        self._changed = mode.new_event()
        self._error: Exception | None = None
        self._is_stopped = False
        self.has_ended = False
        self._interrupt = mode.in_background(lambda mode: self._read(mode, endpoint, route, query, handle))

    def stop(self) -> None:
        """Any thread may call this, and so may the garbage collector."""
        self._is_stopped = True
        self._interrupt()

    async def wait_until(self, is_ready: Callable[[], object], deadline: Deadline) -> bool:
        """Returns False if the time ran out or the stream ended first. Raises the error that ended it."""
        while True:
            # These are read first, so that no event can slip in between the check and the wait.
            changed = self._changed
            has_ended = self.has_ended
            if is_ready():
                return True
            if self._error:
                raise self._error
            if has_ended or deadline.remaining() == 0:
                return False
            await self._mode.wait_for(changed, deadline.remaining())

    async def _read(
        self, mode: Mode, endpoint: Endpoint, route: str, query: Mapping[str, str], handle: EventHandler
    ) -> None:
        try:
            async with endpoint.stream(mode, "GET", route, **query) as reply:
                while not self._is_stopped and await handle(*await reply.next_event()):
                    self._notify()
        except Exception as error:
            self._fail(error)
        except BaseException:
            remedy = "use `attach` or `watch` again, on the loop that is to read it"
            self._fail(InvalidRequestError("the event loop that was reading this has ended", remedy))
            raise
        finally:
            self.has_ended = True
            self._notify()

    def _fail(self, error: Exception) -> None:
        # `stop` ends the connection, which is no failure.
        if not self._is_stopped:
            self._error = error

    def _notify(self) -> None:
        changed = self._changed
        self._changed = self._mode.new_event()
        changed.set()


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
