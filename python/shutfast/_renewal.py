"""Extends a sandbox's life while this program holds it, so that a server's lifetime loses no files."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from shutfast._errors import NotFoundError, ShutfastError, UnauthorizedError

if TYPE_CHECKING:
    from shutfast._http import Endpoint

# A wait does not count the time that the machine is asleep, so none is long.
_MAX_WAIT_SECONDS = 600
_MIN_WAIT_SECONDS = 0.25
_CALL_TIMEOUT = 30


class Renewal:
    def __init__(self) -> None:
        # Unlike an event, this may be signalled by the garbage collector, on any thread.
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self, endpoint: Endpoint, sandbox: Mapping[str, Any], *, is_new: bool = True) -> None:
        """`sandbox` is the server's description of it, just after its creation or an extension."""
        self.stop()
        self._stops = queue.SimpleQueue()
        # The server's own clock is used where it can be, since this machine's may be wrong.
        now = sandbox["created_at"] if is_new else datetime.now(timezone.utc).isoformat()
        lifetime = _seconds(sandbox["expires_at"]) - _seconds(now)
        # Two renewals in a row may fail before it expires.
        interval = max(_MIN_WAIT_SECONDS, min(lifetime / 4, _MAX_WAIT_SECONDS))
        arguments = [endpoint.with_timeout(_CALL_TIMEOUT), sandbox["id"], interval, self._stops]
        threading.Thread(target=_renew, args=arguments, name="shutfast-renewal", daemon=True).start()

    def stop(self) -> None:
        self._stops.put(None)


def _renew(endpoint: Endpoint, sandbox: str, interval: float, stops: queue.SimpleQueue[None]) -> None:
    while not _is_stopped_within(interval, stops):
        try:
            endpoint.call("POST", f"/v1/sandboxes/{sandbox}/extend", {})
        except (NotFoundError, UnauthorizedError):
            return
        except ShutfastError as error:
            logging.getLogger("shutfast").warning("could not extend %s: %s", sandbox, error)


def _is_stopped_within(seconds: float, stops: queue.SimpleQueue[None]) -> bool:
    try:
        stops.get(timeout=seconds)
    except queue.Empty:
        return False
    return True


def _seconds(timestamp: str) -> float:
    """Only differences are used, so the fraction and the zone are left out."""
    return (datetime.fromisoformat(timestamp[:19]) - datetime.min).total_seconds()
