"""The server gives up on a caller that stalls, and never on code that is within its timeout."""

import pytest

from compat.protocols import every_protocol
from support.client import Reply
from support.command import printed


def test_another_tenant_is_served_beside_stalled_requests(slow_calls):
    assert slow_calls.stranger_was_served


@pytest.mark.parametrize("kind", ["silence", "headers"])
def test_a_connection_with_no_whole_request_is_closed(slow_calls, kind):
    with slow_calls.connections[kind].makefile("rb") as stream:
        said = stream.read()
    assert said == b"" or said.startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("kind", ["json", "upload", "archive"])
def test_a_stalled_body_gets_an_error_and_changes_no_file(slow_calls, kind):
    Reply.read(slow_calls.connections[kind]).refusal("request_timeout")
    assert slow_calls.box.get("kept").content == b"old"


def test_a_long_run_meets_no_hidden_limit(slow_calls):
    assert printed(Reply.read(slow_calls.connections["long run"]).ok()) == "woke"


@every_protocol
def test_a_long_borrowed_run_meets_no_hidden_limit(slow_calls, protocol):
    assert protocol.printed(Reply.read(slow_calls.connections[protocol.__name__]).ok()).strip() == "woke"


def test_a_reader_that_takes_nothing_loses_its_run(slow_calls):
    result = slow_calls.api.get(f"/v1/runs/{slow_calls.unread_run}", wait="80s").ok()
    assert result["outcome"] == "cancelled"
