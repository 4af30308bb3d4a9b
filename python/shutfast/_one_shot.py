"""A run in a fresh sandbox of its own."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shutfast._errors import InvalidRequestError
from shutfast._lifecycle import Lifecycle
from shutfast._modes import BLOCKING, BlockingMode, run_blocking
from shutfast._options import Options, RunOptions, check_options, refuse_sources
from shutfast._results import Result
from shutfast._runs import build_request, submit
from shutfast._server import Server

if TYPE_CHECKING:
    from typing_extensions import Unpack


class OneShotOptions(Options, RunOptions, total=False):
    pass


def run(code: str | None = None, **options: Unpack[OneShotOptions]) -> Result:
    """Runs `code`, a `command` or a `message` in a fresh sandbox. Takes `Options` and `RunOptions`.

    With `stateful=True`, Python code runs in an interpreter, so the result has its last value and its charts.
    Output past a given `download_limit` raises `TooLargeError`.
    """
    checked = check_options(options, OneShotOptions.__optional_keys__)
    return run_once(BLOCKING, Server(checked, is_direct=True), code, checked)


def run_once(
    mode: BlockingMode,
    server: Server,
    code: str | None,
    run_options: Mapping[str, Any],
    *,
    paced: bool = False,
) -> Result:
    request = one_shot_request(server, code, run_options)
    if paced:
        request["paced"] = True
    if run_options.get("stateful"):
        # Only a persistent sandbox has an interpreter.
        with closing(Lifecycle(server.options, is_direct=server.is_direct)) as lifecycle:
            sandbox = lifecycle.start()
            route = f"{sandbox.route}/runs"
            result = run_blocking(submit(mode, sandbox.server, route, request, run_options))
            if sandbox.review is None:
                return result
            changes = run_blocking(sandbox.review.changes(mode))
            if not (changes["added"] or changes["modified"] or changes["deleted"]):
                changes["id"] = None
            return replace(result, changes=changes)
    return run_blocking(submit(mode, server, "/v1/runs", request, run_options))


def one_shot_request(server: Server, code: str | None, run_options: Mapping[str, Any]) -> dict[str, Any]:
    if "message" not in run_options:
        refuse_sources(server.options, "send the code as a `message`, or remove `sources`")
    request = build_request(server, code, run_options)
    if run_options.get("stateful"):
        # The policy is chosen when its sandbox is created.
        return request
    if "snapshot" in server.options:
        raise InvalidRequestError("a fresh run cannot start from a `snapshot`", "use `Sandbox(snapshot=...)`")
    policy = server.policy_fields()
    policy["limits"] |= request["limits"]
    return request | policy
