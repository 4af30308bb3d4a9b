"""Creates a sandbox at its first use, and removes it when it is closed or dropped."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shutfast._errors import InvalidRequestError, NotFoundError, ServerUnavailableError, ShutfastError
from shutfast._renewal import Renewal
from shutfast._results import Enforcement
from shutfast._review import Review
from shutfast._server import Server
from shutfast._snapshots import server_with_snapshot

# How long a sandbox that nobody closed may hold up the garbage collector, or the program's exit.
_FINALIZER_TIMEOUT = 5


@dataclass(frozen=True)
class RunningSandbox:
    server: Server
    id: str
    enforcement: Enforcement
    limits: dict[str, Any]
    review: Review | None = None
    owner_pid: int = field(default_factory=os.getpid)

    @property
    def route(self) -> str:
        return f"/v1/sandboxes/{self.id}"


class Lifecycle:
    """Its methods block. Any thread may call them."""

    def __init__(self, options: Mapping[str, Any], *, is_direct: bool = False) -> None:
        self.options = options
        self.is_direct = is_direct
        self.running: RunningSandbox | None = None
        self.renewal = Renewal()
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> RunningSandbox:
        with self._lock:
            if self._is_closed:
                raise InvalidRequestError("this sandbox is closed", "make a new one")
            if self.running is None:
                self.running = self._create()
            return self.running

    def close(self) -> None:
        with self._lock:
            running = self.running
            self.running = None
            self._is_closed = True
        # A forked child that leaves a `with` block must not take its parent's sandbox with it.
        if running is None or running.owner_pid != os.getpid():
            return
        self._finalizer.detach()
        self.renewal.stop()
        # The sandbox has gone already, or it will expire on a server that cannot be reached now.
        with suppress(NotFoundError, ServerUnavailableError):
            running.server.endpoint.call("DELETE", running.route)

    def for_fork(self, original: RunningSandbox, description: Mapping[str, Any]) -> Lifecycle:
        """The lifecycle of a fork that the server has made. It has no report of its own until it runs."""
        fork = Lifecycle(self.options, is_direct=self.is_direct)
        fork.running = fork._adopt(original.server, {**description, "enforcement": original.enforcement})
        return fork

    def _create(self) -> RunningSandbox:
        if "snapshot" in self.options:
            server = server_with_snapshot(self.options, is_direct=self.is_direct)
            self.options = server.options
            request = {**server.policy_fields(), "snapshot": self.options["snapshot"]}
        else:
            server = Server(self.options, is_direct=self.is_direct)
            request = server.policy_fields()
        return self._adopt(server, server.endpoint.call("POST", "/v1/sandboxes", request))

    def _adopt(self, server: Server, description: Mapping[str, Any]) -> RunningSandbox:
        review = Review(server, description["changes_id"]) if "changes_id" in description else None
        running = RunningSandbox(
            server, description["id"], description["enforcement"], description["limits"], review
        )
        self._finalizer = weakref.finalize(self, _remove_dropped, running, self.renewal)
        # A private server takes its sandboxes with it.
        self._finalizer.atexit = server.private is None
        # A server that was made from options has no lifetime to run out.
        if not server.is_operator:
            self.renewal.start(server.endpoint, description)
        return running


def _remove_dropped(sandbox: RunningSandbox, renewal: Renewal) -> None:
    if os.getpid() != sandbox.owner_pid:
        return
    renewal.stop()
    # A finalizer has no caller to tell, and the sandbox expires anyway.
    with suppress(ShutfastError):
        sandbox.server.endpoint.with_timeout(_FINALIZER_TIMEOUT).call("DELETE", sandbox.route)
