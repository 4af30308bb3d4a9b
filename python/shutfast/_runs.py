"""One run: its request, its stream, and the wait for approval."""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shutfast._errors import DeniedError, InvalidRequestError, ShutfastError
from shutfast._options import refuse_sources, wrong_type
from shutfast._results import Approval, Result, known_fields, result_from
from shutfast._server import Server
from shutfast._threads import awaited, call_back, uninterrupted

if TYPE_CHECKING:
    from shutfast._http import Reply

_AS_GIVEN = (
    "command",
    "message",
    "source",
    "language",
    "args",
    "filename",
    "stateful",
    "cwd",
    "merge_stderr",
)
_STREAMS = ("stdout", "stderr")


def execute(server: Server, sandbox: str | None, code: str | None, how: Mapping[str, Any]) -> Result:
    """`how` holds checked run options."""
    # A lasting sandbox may take messages, and its owner's own code between them.
    if "message" not in how and (sandbox is None or "source" in how):
        refuse_sources(server.options, "send the code as a `message`, or remove `sources`")
    request = _request(server, code, how)
    if sandbox is None:
        policy = server.new_sandbox()
        request |= {**policy, "limits": policy["limits"] | request["limits"]}
    route = "/v1/runs" if sandbox is None else f"/v1/sandboxes/{sandbox}/runs"
    return submit(server, route, request, how)


def submit(server: Server, route: str, request: Mapping[str, Any], how: Mapping[str, Any]) -> Result:
    with server.endpoint.open("POST", route, request) as reply:
        if reply.is_stream:
            return _follow(reply, how)
        answer = reply.json()
    if answer["outcome"] == "pending":
        answer = _await_approval(server, answer)
        # The server does not stream a run that had to wait.
        for stream in _STREAMS:
            _deliver(how, stream, answer[stream])
    return result_from(answer)


def _request(server: Server, code: str | None, how: Mapping[str, Any]) -> dict[str, Any]:
    request = {name: how[name] for name in _AS_GIVEN if name in how}
    if code is not None:
        if not isinstance(code, str):
            raise wrong_type("code", code, "source text, or a program and its arguments as `command`")
        request["code"] = code
    if "stdin" in how:
        request |= _content("stdin", how["stdin"])
    if "files" in how:
        request["files"] = [
            {"path": path, **_content("content", data)} for path, data in how["files"].items()
        ]
    if env := {**server.options.get("env", {}), **how.get("env", {})}:
        request["env"] = env
    # The private profile leaves sources to the request, so naming none must admit none.
    nobody: dict[str, Any] = {"sources": []} if server.is_operator and "message" in how else {}
    if gate := nobody | server.options.get("gate", {}) | how.get("gate", {}):
        request["extra_gate"] = gate
    if any(f"on_{stream}" in how for stream in _STREAMS):
        request["stream"] = True
    return request | {"limits": server.timeout(how.get("timeout"))}


def _content(field: str, data: object) -> dict[str, str]:
    if isinstance(data, str):
        return {field: data}
    if isinstance(data, bytes | bytearray | memoryview):
        return {f"{field}_base64": base64.b64encode(data).decode()}
    raise wrong_type("stdin" if field == "stdin" else "files", data, "text or bytes")


def _follow(reply: Reply, how: Mapping[str, Any]) -> Result:
    events = reply.events()
    while True:
        name, event = next(events)
        if name == "result":
            return result_from(event)
        if name in _STREAMS:
            _deliver(how, name, event["text"])


def _deliver(how: Mapping[str, Any], stream: str, text: str) -> None:
    name = f"on_{stream}"
    if text and name in how:
        call_back(name, how[name], text)


def _await_approval(server: Server, answer: Any) -> Any:
    route = f"/v1/runs/{answer['id']}"
    try:
        _decide(server, answer["approval"])
        while answer["outcome"] == "pending":
            answer = server.endpoint.call("GET", route, wait="5m")
    except BaseException:
        # Hanging up does not withdraw such a run, and a late yes must not start it.
        with uninterrupted(), suppress(ShutfastError):
            server.endpoint.call("POST", f"{route}/cancel")
        raise
    return answer


def _decide(server: Server, pending: Mapping[str, Any]) -> None:
    approve, route = server.options.get("approve"), f"/v1/approvals/{pending['id']}"
    if approve is None:
        if server.private:
            message = f"nothing ran: it needs approval ({pending['reason']}), and there is nobody to ask"
            raise DeniedError(message, "give an `approve` function, or change the gate")
        logging.getLogger("shutfast").warning("waiting for approval %s: %s", pending["id"], pending["reason"])
        return
    assert server.approver
    approval = Approval(**known_fields(Approval, server.approver.call("GET", route)))
    # Not on the event loop: a plain function here may wait for a person.
    verdict = awaited("approve", approve(approval))
    if not isinstance(verdict, bool):
        raise InvalidRequestError(f"`approve` returned {type(verdict).__name__}", "return True or False")
    try:
        server.approver.call("POST", f"{route}/{'approve' if verdict else 'deny'}")
    except ShutfastError as error:
        # Someone else decided first, or it expired. The run's own answer says which.
        if error.code != "conflict":
            raise
