"""Creates a sandbox at its first use or connects to one, and removes its own when it is closed or dropped."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError, NotFoundError, ServerUnavailableError, ShutfastError
from shutfast._private_ids import forget_id, remember_id, server_with_sandbox, server_with_snapshot
from shutfast._renewal import Renewal
from shutfast._results import Enforcement
from shutfast._review import Review
from shutfast._server import Server

if TYPE_CHECKING:
    from shutfast._http import Endpoint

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


@dataclass
class _Ownership:
    """Whether closing or dropping a lifecycle removes its sandbox. The finalizer shares this."""

    removes: bool
    # Whoever pauses a sandbox means to come back to it, so only an explicit close removes it then.
    is_paused: bool = False


class Lifecycle:
    """Its methods block. Any thread may call them."""

    def __init__(
        self, options: Mapping[str, Any], *, is_direct: bool = False, existing_id: str | None = None
    ) -> None:
        """With `existing_id` it connects to that sandbox, which it neither extends nor removes unasked."""
        self.options = options
        self.is_direct = is_direct
        self.running: RunningSandbox | None = None
        self.renewal = Renewal()
        self._ownership = _Ownership(removes=existing_id is None)
        self._existing_id = existing_id
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self) -> RunningSandbox:
        with self._lock:
            if self._is_closed:
                raise InvalidRequestError("this sandbox is closed", "make a new one, or `connect` to it")
            if self.running is None:
                self.running = self._connect(self._existing_id) if self._existing_id else self._create()
            return self.running

    def disown(self) -> None:
        self._ownership.removes = False

    def note_paused(self, is_paused: bool) -> None:
        self._ownership.is_paused = is_paused

    def close(self) -> None:
        running = self._let_go()
        # A forked child that leaves a `with` block must not take its parent's sandbox with it.
        if running is None or running.owner_pid != os.getpid() or not self._ownership.removes:
            return
        # It will expire on a server that cannot be reached now.
        with suppress(ServerUnavailableError):
            _remove(running.server.endpoint, running)

    def remove(self) -> None:
        """Unlike `close`, this removes a sandbox that is not its own, and says if that failed."""
        with self._lock:
            if self._is_closed and not self._ownership.removes:
                raise InvalidRequestError("this sandbox is closed", "`connect` to it, and remove that")
            running = self.running
        if running:
            _remove(running.server.endpoint, running)
        self._ownership.removes = True
        self._let_go()

    def _let_go(self) -> RunningSandbox | None:
        with self._lock:
            running = self.running
            self.running = None
            self._is_closed = True
        if running:
            self._finalizer.detach()
            self.renewal.stop()
        return running

    def for_fork(self, original: RunningSandbox, description: Mapping[str, Any]) -> Lifecycle:
        """The lifecycle of a fork that the server has made. It has no report of its own until it runs."""
        fork = Lifecycle(self.options, is_direct=self.is_direct)
        fork.running = fork._adopt(original.server, {**description, "enforcement": original.enforcement})
        return fork

    def _connect(self, id: str) -> RunningSandbox:
        # An adapter's id may come from a stored conversation, so it must not lead to other grants.
        server = server_with_sandbox(id, self.options) if self.is_direct else Server(self.options)
        self.options = server.options
        description = server.endpoint.call("GET", f"/v1/sandboxes/{id}")
        if description["enforcement"] is None:
            # A stopped sandbox has no report of its own until it runs.
            profile = server.with_options({"profile": description["profile"]}).profile()
            description["enforcement"] = profile["sandbox_enforcement"]
        return self._adopt(server, description)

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
        remember_id(running.id, server)
        self._finalizer = weakref.finalize(self, _close_dropped, running, self.renewal, self._ownership)
        # A private server takes its sandboxes with it.
        self._finalizer.atexit = server.private is None
        # A server that was made from options has no lifetime to run out.
        if self._existing_id is None and not server.is_operator:
            self.renewal.start(server.endpoint, description)
        return running


def _remove(endpoint: Endpoint, sandbox: RunningSandbox) -> None:
    forget_id(sandbox.id)
    with suppress(NotFoundError):
        endpoint.call("DELETE", sandbox.route)


def _close_dropped(sandbox: RunningSandbox, renewal: Renewal, ownership: _Ownership) -> None:
    if os.getpid() != sandbox.owner_pid:
        return
    renewal.stop()
    if ownership.removes and not ownership.is_paused:
        # A finalizer has no caller to tell, and the sandbox expires anyway.
        with suppress(ShutfastError):
            _remove(sandbox.server.endpoint.with_timeout(_FINALIZER_TIMEOUT), sandbox)
