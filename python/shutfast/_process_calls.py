"""What can be done with a process, which to the server is a run in the background."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from shutfast._errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ProcessEndedError,
    WaitTimeoutError,
)
from shutfast._feeds import Deadline, Feed, Notifier
from shutfast._lifecycle import RunningSandbox
from shutfast._modes import Mode
from shutfast._options import check_whole_number, is_id, wrong_type
from shutfast._process_output import UnreadOutput
from shutfast._results import Result, result_from
from shutfast._runs import await_approval, build_request, content_bytes, has_output_callback

_QUOTED_CHARACTERS = 300


async def spawn(
    mode: Mode, sandbox: RunningSandbox, code: str | None, options: Mapping[str, Any]
) -> ProcessCalls:
    request = build_request(sandbox.server, code, options)
    # One request starts it and follows it, so that no output comes before its reader.
    request |= {"background": True, "stream": True}
    # The default timeout is for runs that someone waits for.
    if "timeout" not in options:
        request["limits"].pop("timeout", None)
    if "stdin" not in options:
        request["open_stdin"] = True
    size = {name: options[name] for name in ("rows", "columns") if name in options}
    if options.get("terminal"):
        request["terminal"] = size
    elif size:
        raise InvalidRequestError("only a terminal has `rows` and `columns`", "give `terminal=True` too")
    endpoint = sandbox.server.endpoint
    route = f"{sandbox.route}/runs"
    follower = _Follower(mode, sandbox, options)
    feed = Feed(mode, lambda mode: endpoint.stream(mode, "POST", route, request), follower.handle)
    try:
        await feed.wait_until(lambda: follower.description, Deadline(None))
        if "approval" in follower.description:
            answer = await await_approval(mode, sandbox.server, follower.description, until_started=True)
            follower.description.setdefault("pid", answer.get("pid"))
    except BaseException:
        feed.stop()
        raise
    follower.description |= {name: options.get(name) for name in ("name", "command")}
    return ProcessCalls(mode, sandbox, follower, feed)


async def list_processes(mode: Mode, sandbox: RunningSandbox) -> list[ProcessCalls]:
    return [_found(mode, sandbox, each, {}) for each in await _describe_all(mode, sandbox)]


async def attach(
    mode: Mode, sandbox: RunningSandbox, process: str, callbacks: Mapping[str, Any]
) -> ProcessCalls:
    found = [each for each in await _describe_all(mode, sandbox) if process in (each["id"], each.get("name"))]
    if len(found) > 1:
        raise ConflictError(
            f"{len(found)} processes are named {process!r}", "give an `id` from `processes()`"
        )
    if found:
        return _found(mode, sandbox, found[0], callbacks)
    if is_id(process):
        # A process that has ended is no longer listed, but its result is kept.
        with suppress(NotFoundError):
            answer = await sandbox.server.endpoint.request(mode, "GET", f"/v1/runs/{process}")
            # One that has not ended, and was not listed, is not this sandbox's to write to or kill.
            if answer["outcome"] != "pending":
                return _found(mode, sandbox, {"id": process}, callbacks)
    remedy = "check `processes()`; one that has ended is found only by its `id`"
    raise NotFoundError(f"there is no process {process!r}", remedy)


def _found(
    mode: Mode, sandbox: RunningSandbox, description: Mapping[str, Any], callbacks: Mapping[str, Any]
) -> ProcessCalls:
    follower = _Follower(mode, sandbox, callbacks)
    follower.description |= description
    return ProcessCalls(mode, sandbox, follower, None)


async def _describe_all(mode: Mode, sandbox: RunningSandbox) -> list[dict[str, Any]]:
    listing = await sandbox.server.endpoint.request(mode, "GET", f"{sandbox.route}/runs")
    return [each for each in listing["runs"] if each["background"]]


class _Follower:
    """Takes a process's events from its feed."""

    def __init__(self, mode: Mode, sandbox: RunningSandbox, callbacks: Mapping[str, Any]) -> None:
        self._mode = mode
        self._endpoint = sandbox.server.endpoint
        self._callbacks = callbacks
        self.has_callbacks = has_output_callback(callbacks)
        self.description: dict[str, Any] = {}
        self.output = UnreadOutput()
        # While it has a member, the feed waits for room in `output`, and so the process waits too.
        self.iterations: set[object] = set()
        self.reader_moved = Notifier(mode)
        self.result: Result | None = None

    async def handle(self, name: str, event: Any) -> bool:
        if name == "result":
            self.result = result_from(event)
        elif name == "pending":
            self.description |= event
        elif name == "started":
            # A run that was queued has had no pid until now. One that has ended is given none.
            self.description["pid"] = event["pid"] or self.description.get("pid")
        elif name == "missed":
            self.output.missed += event["stdout_bytes"] + event["stderr_bytes"]
        elif name in ("stdout", "stderr"):
            await self._deliver(f"on_{name}", event["text"])
        return self.result is None

    async def _deliver(self, callback: str, text: str) -> None:
        if callback not in self._callbacks:
            await self._wait_for_room(text)
            self.output.add(text)
            return
        try:
            await self._mode.call_back(callback, self._callbacks[callback], text)
        except Exception:
            # As with `run`, a callback that raises ends the run.
            await self._endpoint.request(self._mode, "POST", f"/v1/runs/{self.description['id']}/cancel")
            raise

    async def _wait_for_room(self, text: str) -> None:
        while True:
            wait_for_reader = self.reader_moved.expect()
            if not self.iterations or self.output.has_room_for(text):
                return
            await wait_for_reader(Deadline(None).remaining())


class ProcessCalls:
    """A process's calls in one mode. `Process` documents them."""

    def __init__(self, mode: Mode, sandbox: RunningSandbox, follower: _Follower, feed: Feed | None) -> None:
        self.id: str = follower.description["id"]
        self.description = follower.description
        self._mode = mode
        self._endpoint = sandbox.server.endpoint
        self._route = f"/v1/runs/{self.id}"
        self._follower = follower
        self._feed: Feed | None = None
        self._lock = threading.Lock()
        if feed:
            self._own(feed)
        elif follower.has_callbacks:
            self._follow()

    @property
    def missed(self) -> int:
        return self._follower.output.missed

    async def write(self, data: str | bytes) -> None:
        try:
            await self._post("stdin", content_bytes("data", data))
        except NotFoundError:
            raise ProcessEndedError("the process has ended", "get its result with `wait()`") from None

    async def close_stdin(self) -> None:
        await self._post_unless_ended("stdin", b"", close="true")

    async def resize(self, rows: int, columns: int) -> None:
        size = {"rows": check_whole_number("rows", rows), "columns": check_whole_number("columns", columns)}
        await self._post_unless_ended("resize", size)

    async def send_signal(self, signal: int | str) -> None:
        if isinstance(signal, bool) or not isinstance(signal, int | str):
            raise wrong_type("signal", signal, 'a number, or a name such as "TERM"')
        await self._post_unless_ended("signal", {"signal": signal})

    async def kill(self) -> None:
        await self._post_unless_ended("cancel", None)

    async def poll(self) -> Result | None:
        return await self._result_within(Deadline(0))

    async def wait(self, timeout: float | None) -> Result:
        result = await self._result_within(Deadline(timeout))
        if result is None:
            raise WaitTimeoutError(
                f"the process is still running after {timeout} s", "wait again, or `kill()` it"
            )
        return result

    async def read(self, timeout: float | None) -> str:
        return await self._take(self._follower.output.take, Deadline(timeout)) or ""

    async def read_piece(self) -> str:
        """Reading little by little keeps the connection moving, which the server would otherwise end."""
        return await self._take(self._follower.output.take_oldest, Deadline(None)) or ""

    @contextmanager
    def iterating(self) -> Iterator[None]:
        iteration = object()
        self._follower.iterations.add(iteration)
        try:
            yield
        finally:
            self._follower.iterations.remove(iteration)
            self._follower.reader_moved.notify()

    async def read_until(self, expected: str | re.Pattern[str], timeout: float | None) -> str:
        pattern = re.compile(re.escape(expected)) if isinstance(expected, str) else expected
        if not isinstance(pattern, re.Pattern) or not isinstance(pattern.pattern, str):
            raise wrong_type("expected", expected, "text, or a pattern compiled from text")
        text = await self._take(partial(self._follower.output.take, pattern), Deadline(timeout))
        if text is not None:
            return text
        remedy = f"its unread output ends with {self._follower.output.tail(_QUOTED_CHARACTERS)!r}"
        if result := self._follower.result:
            ending = "; ".join([f"exit code {result.exit_code}", *result.notes])
            raise ProcessEndedError(f"the process ended without printing {expected!r} ({ending})", remedy)
        raise WaitTimeoutError(f"the process did not print {expected!r} within {timeout} s", remedy)

    async def _take(self, take: Callable[[], str | None], deadline: Deadline) -> str | None:
        text = None

        def has_taken() -> bool:
            nonlocal text
            text = take()
            return text is not None

        await self._follow().wait_until(has_taken, deadline)
        self._follower.reader_moved.notify()
        return text

    async def _result_within(self, deadline: Deadline) -> Result | None:
        if self._follower.has_callbacks or self._follower.result:
            # The callbacks get all of the output before anyone gets the result.
            await self._follow().wait_until(lambda: self._follower.result, deadline)
            return self._follower.result
        while True:
            milliseconds = int(deadline.remaining() * 1000)
            query = {"wait": f"{milliseconds}ms"} if milliseconds else {}
            answer = await self._endpoint.request(self._mode, "GET", self._route, **query)
            if answer["outcome"] != "pending":
                return result_from(answer)
            if not milliseconds:
                return None

    def _follow(self) -> Feed:
        """A process that was found costs no connection until its output is wanted."""
        with self._lock:
            if self._feed:
                return self._feed
            # The feed must not refer to this object, or that would never be collected.
            endpoint = self._endpoint
            route = f"{self._route}/events"
            return self._own(
                Feed(
                    self._mode,
                    lambda mode: endpoint.stream(mode, "GET", route, lossless="true"),
                    self._follower.handle,
                )
            )

    def _own(self, feed: Feed) -> Feed:
        self._feed = feed
        # Callbacks are still called when nobody holds the process.
        if not self._follower.has_callbacks:
            weakref.finalize(self, feed.stop)
        return feed

    async def _post(self, action: str, body: Mapping[str, Any] | bytes | None, **query: str) -> None:
        await self._endpoint.request(self._mode, "POST", f"{self._route}/{action}", body, **query)

    async def _post_unless_ended(
        self, action: str, body: Mapping[str, Any] | bytes | None, **query: str
    ) -> None:
        # A process may end at any moment, so its caller could not avoid this error.
        with suppress(NotFoundError):
            await self._post(action, body, **query)
