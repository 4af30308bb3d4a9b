"""One run: its request, its stream, and the wait for approval."""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shutfast._errors import DeniedError, InvalidRequestError, ShutfastError, TooLargeError
from shutfast._modes import Mode
from shutfast._options import PYTHON_NAMES, wrong_type
from shutfast._results import Approval, Result, known_fields, result_from
from shutfast._server import Server

if TYPE_CHECKING:
    from shutfast._http import Reply

_SENT_UNCHANGED = (
    "command",
    "message",
    "source",
    "language",
    "args",
    "filename",
    "stateful",
    "cwd",
    "merge_stderr",
    "shell",
    "name",
)
_STREAMS = ("stdout", "stderr")


def build_request(server: Server, code: str | None, run_options: Mapping[str, Any]) -> dict[str, Any]:
    """The body of a run's request. `run_options` have been checked."""
    if run_options.get("stateful"):
        _require_interpreter(run_options)
    request = {name: run_options[name] for name in _SENT_UNCHANGED if name in run_options}
    if "shell" in request:
        request.setdefault("language", "bash")
    if code is not None:
        if not isinstance(code, str):
            raise wrong_type("code", code, "source text, or a program and its arguments as `command`")
        request["code"] = code
    if "stdin" in run_options:
        request |= _content_field("stdin", run_options["stdin"])
    if "files" in run_options:
        files = run_options["files"].items()
        request["files"] = [{"path": path, **_content_field("content", data)} for path, data in files]
    if env := {**server.options.get("env", {}), **run_options.get("env", {})}:
        request["env"] = env
    gate = {**server.options.get("gate", {}), **run_options.get("gate", {})}
    if server.is_operator and "message" in run_options:
        # The private profile leaves sources to the request, so naming none must admit none.
        gate.setdefault("sources", [])
    if gate:
        request["extra_gate"] = gate
    if has_output_callback(run_options):
        request["stream"] = True
    request["limits"] = server.timeout_field(run_options.get("timeout"))
    if (cpu_time := run_options.get("cpu_time", server.options.get("cpu_time"))) is not None:
        request["limits"]["cpu_time"] = str(cpu_time)
    return request


def has_output_callback(run_options: Mapping[str, Any]) -> bool:
    return "on_stdout" in run_options or "on_stderr" in run_options


def _require_interpreter(run_options: Mapping[str, Any]) -> None:
    """The server starts a new process for each of these, whatever `stateful` says."""
    conflicts = [
        name for name in ("command", "message", "args", "filename", "shell") if run_options.get(name)
    ]
    if str(run_options.get("language", "python")).lower() not in PYTHON_NAMES:
        conflicts.append("language")
    if conflicts:
        message = f"`stateful=True` cannot be used with this `{conflicts[0]}`, which needs a new process"
        raise InvalidRequestError(message, "remove `stateful`: only plain Python `code` keeps its variables")


def _content_field(field: str, data: object) -> dict[str, str]:
    if isinstance(data, str):
        return {field: data}
    if isinstance(data, bytes | bytearray | memoryview):
        return {f"{field}_base64": base64.b64encode(data).decode()}
    raise wrong_type("stdin" if field == "stdin" else "files", data, "text or bytes")


def content_bytes(name: str, content: object) -> bytes:
    if not isinstance(content, str | bytes | bytearray | memoryview):
        raise wrong_type(name, content, "text or bytes")
    return content.encode() if isinstance(content, str) else bytes(content)


async def submit(
    mode: Mode, server: Server, route: str, request: Mapping[str, Any], run_options: Mapping[str, Any]
) -> Result:
    """Sends a run's request, and waits for its result."""
    output = _OutputReceiver(mode, run_options)
    async with server.endpoint.stream(mode, "POST", route, request) as reply:
        if reply.is_event_stream:
            return await _read_events(reply, output)
        answer = await reply.json()
    was_pending = answer["outcome"] == "pending"
    if was_pending:
        answer = await await_approval(mode, server, answer)
    result = result_from(answer)
    check_output_size(len(result.stdout_bytes) + len(result.stderr_bytes), run_options)
    if was_pending:
        # The server does not stream a run that had to wait.
        for stream in _STREAMS:
            await output.deliver(stream, answer[stream])
    return result


class _OutputReceiver:
    """Passes a run's output to the callbacks in `run_options`, up to any `download_limit` among them."""

    def __init__(self, mode: Mode, run_options: Mapping[str, Any]) -> None:
        self._mode = mode
        self._run_options = run_options
        self._delivered_bytes = 0

    async def deliver(self, stream: str, text: str) -> None:
        self._delivered_bytes += len(text.encode())
        check_output_size(self._delivered_bytes, self._run_options)
        name = f"on_{stream}"
        if text and name in self._run_options:
            await self._mode.call_back(name, self._run_options[name], text)


def check_output_size(size: int, run_options: Mapping[str, Any]) -> None:
    limit = run_options.get("download_limit")
    if limit is not None and size > limit:
        message = f"the code ran, but its output is larger than {limit} bytes"
        raise TooLargeError(message, "raise `download_limit`, or cut the output with `output_limit`")


async def _read_events(reply: Reply, output: _OutputReceiver) -> Result:
    while True:
        name, event = await reply.next_event()
        if name == "result":
            await reply.discard_rest()
            return result_from(event)
        if name in _STREAMS:
            await output.deliver(name, event["text"])


async def await_approval(mode: Mode, server: Server, answer: Any, *, until_started: bool = False) -> Any:
    """Returns the run's result, or with `until_started` its first state after the decision."""
    route = f"/v1/runs/{answer['id']}"
    try:
        await decide(mode, server, answer["approval"])
        while answer["outcome"] == "pending" and ("approval" in answer or not until_started):
            # The server ends such a wait early only for the run's end.
            answer = await server.endpoint.request(
                mode, "GET", route, wait="200ms" if until_started else "5m"
            )
    except BaseException:
        # Ending the connection does not withdraw such a run, and a late approval must not start it.
        # If the withdrawal fails too, the first error is the one to report.
        with suppress(ShutfastError):
            await mode.uninterrupted(lambda: server.endpoint.call("POST", f"{route}/cancel"))
        raise
    return answer


async def decide(mode: Mode, server: Server, pending: Mapping[str, Any]) -> None:
    approve = server.options.get("approve")
    if approve is None:
        if server.private:
            message = f"nothing ran: it needs approval ({pending['reason']}), and there is nobody to ask"
            raise DeniedError(message, "give an `approve` function, or change the gate")
        logging.getLogger("shutfast").warning("waiting for approval %s: %s", pending["id"], pending["reason"])
        return
    assert server.approver
    route = f"/v1/approvals/{pending['id']}"
    description = await server.approver.request(mode, "GET", route)
    approval = Approval(**known_fields(Approval, description))
    is_approved = await mode.call_back_slow("approve", approve, approval)
    if not isinstance(is_approved, bool):
        raise InvalidRequestError(f"`approve` returned {type(is_approved).__name__}", "return True or False")
    decision = "approve" if is_approved else "deny"
    try:
        await server.approver.request(mode, "POST", f"{route}/{decision}")
    except ShutfastError as error:
        # Someone else decided first, or it expired. The run's own answer says which.
        if error.code != "conflict":
            raise
