"""What can be done with a process, which to the server is a run in the background."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shutfast._errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ProcessEndedError,
    WaitTimeoutError,
)
from shutfast._feeds import Deadline, Feed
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
    request.pop("stream", None)
    request["background"] = True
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
    answer = await sandbox.server.endpoint.request(mode, "POST", f"{sandbox.route}/runs", request)
    if "approval" in answer:
        answer = await await_approval(mode, sandbox.server, answer, until_started=True)
    description = {"name": options.get("name"), "command": options.get("command"), **answer}
    return ProcessCalls(mode, sandbox, description, options)


async def list_processes(mode: Mode, sandbox: RunningSandbox) -> list[ProcessCalls]:
    return [ProcessCalls(mode, sandbox, each, {}) for each in await _describe_all(mode, sandbox)]


async def attach(
    mode: Mode, sandbox: RunningSandbox, process: str, callbacks: Mapping[str, Any]
) -> ProcessCalls:
    found = [each for each in await _describe_all(mode, sandbox) if process in (each["id"], each.get("name"))]
    if len(found) > 1:
        raise ConflictError(
            f"{len(found)} processes are named {process!r}", "give an `id` from `processes()`"
        )
    if found:
        return ProcessCalls(mode, sandbox, found[0], callbacks)
    if is_id(process):
        # A process that has ended is no longer listed, but its result is kept.
        with suppress(NotFoundError):
            await sandbox.server.endpoint.request(mode, "GET", f"/v1/runs/{process}")
            return ProcessCalls(mode, sandbox, {"id": process}, callbacks)
    remedy = "check `processes()`; one that has ended is found only by its `id`"
    raise NotFoundError(f"there is no process {process!r}", remedy)


async def _describe_all(mode: Mode, sandbox: RunningSandbox) -> list[dict[str, Any]]:
    listing = await sandbox.server.endpoint.request(mode, "GET", f"{sandbox.route}/runs")
    return [each for each in listing["runs"] if each["background"]]


class _Follower:
    """Takes a process's events from its feed."""

    def __init__(self, mode: Mode, sandbox: RunningSandbox, route: str, callbacks: Mapping[str, Any]) -> None:
        self._mode = mode
        self._endpoint = sandbox.server.endpoint
        self._route = route
        self._callbacks = callbacks
        self.output = UnreadOutput()
        self.pid: int | None = None
        self.result: Result | None = None

    async def handle(self, name: str, event: Any) -> bool:
        if name == "result":
            self.result = result_from(event)
        elif name == "started":
            self.pid = event["pid"]
        elif name == "missed":
            self.output.missed += event["stdout_bytes"] + event["stderr_bytes"]
        elif name in ("stdout", "stderr"):
            await self._deliver(f"on_{name}", event["text"])
        return self.result is None

    async def _deliver(self, callback: str, text: str) -> None:
        if callback not in self._callbacks:
            self.output.add(text)
            return
        try:
            await self._mode.call_back(callback, self._callbacks[callback], text)
        except Exception:
            # As with `run`, a callback that raises ends the run.
            await self._endpoint.request(self._mode, "POST", f"{self._route}/cancel")
            raise


class ProcessCalls:
    """A process's calls in one mode. `Process` documents them."""

    def __init__(
        self,
        mode: Mode,
        sandbox: RunningSandbox,
        description: Mapping[str, Any],
        callbacks: Mapping[str, Any],
    ) -> None:
        self.id: str = description["id"]
        self.description = description
        self._mode = mode
        self._endpoint = sandbox.server.endpoint
        self._route = f"/v1/runs/{self.id}"
        self._has_callbacks = has_output_callback(callbacks)
        self._follower = _Follower(mode, sandbox, self._route, callbacks)
        self._feed: Feed | None = None
        self._lock = threading.Lock()
        if self._has_callbacks:
            self._follow()

    @property
    def pid(self) -> int | None:
        # One that was in the server's queue has none until it starts.
        return self.description.get("pid") or self._follower.pid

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
        return await self._take(None, Deadline(timeout)) or ""

    async def read_until(self, expected: str | re.Pattern[str], timeout: float | None) -> str:
        pattern = re.compile(re.escape(expected)) if isinstance(expected, str) else expected
        if not isinstance(pattern, re.Pattern) or not isinstance(pattern.pattern, str):
            raise wrong_type("expected", expected, "text, or a pattern compiled from text")
        text = await self._take(pattern, Deadline(timeout))
        if text is not None:
            return text
        remedy = f"its unread output ends with {self._follower.output.tail(_QUOTED_CHARACTERS)!r}"
        if self._follower.result:
            raise ProcessEndedError(f"the process ended without printing {expected!r}", remedy)
        raise WaitTimeoutError(f"the process did not print {expected!r} within {timeout} s", remedy)

    async def _take(self, through: re.Pattern[str] | None, deadline: Deadline) -> str | None:
        text = None

        def take() -> bool:
            nonlocal text
            text = self._follower.output.take(through)
            return text is not None

        await self._follow().wait_until(take, deadline)
        return text

    async def _result_within(self, deadline: Deadline) -> Result | None:
        if self._has_callbacks:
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
        """A process costs no connection until its output is wanted."""
        with self._lock:
            if self._feed is None:
                route = f"{self._route}/events"
                self._feed = Feed(self._mode, self._endpoint, route, {}, self._follower.handle)
                # Callbacks are still called when nobody holds the process.
                if not self._has_callbacks:
                    weakref.finalize(self, self._feed.stop)
            return self._feed

    async def _post(self, action: str, body: Mapping[str, Any] | bytes | None, **query: str) -> None:
        await self._endpoint.request(self._mode, "POST", f"{self._route}/{action}", body, **query)

    async def _post_unless_ended(
        self, action: str, body: Mapping[str, Any] | bytes | None, **query: str
    ) -> None:
        # A process may end at any moment, so its caller could not avoid this error.
        with suppress(NotFoundError):
            await self._post(action, body, **query)
