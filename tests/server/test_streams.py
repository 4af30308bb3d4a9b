"""Output as server-sent events."""

import base64

import pytest

from support.command import ending, printed
from support.host import peak_resident_bytes
from support.server import one_user


def joined(events, stream):
    return "".join(data["text"] for name, data in events if name == stream)


@pytest.mark.parametrize("headers", [None, {"Accept": "text/event-stream"}], ids=["field", "header"])
def test_events_come_in_order_and_the_result_repeats_the_output(runner, headers):
    with runner.stream(headers, command=["sh", "-c", "echo out; echo err >&2; exit 3"]) as stream:
        events = list(stream)
    (first, started), *output, (last, result) = events
    assert (first, last) == ("started", "result")
    assert {name for name, _ in output} == {"stdout", "stderr"}
    assert (started["id"], started["enforcement"]["isolation"]) == (result["id"], "full")
    assert ending(result) == ("exited", 3)
    assert (joined(events, "stdout"), joined(events, "stderr")) == ("out\n", "err\n")
    assert (result["stdout"], result["stderr"]) == ("out\n", "err\n")


@one_user
def test_output_arrives_while_the_code_runs(api, runner):
    with runner.stream(code="import time; print('early'); time.sleep(50)") as events:
        run = next(events)[1]["id"]
        name, data = next(events)
        assert (name, data["text"].strip()) == ("stdout", "early")
        assert api.cancel(run)["outcome"] == "cancelled"
        name, result = list(events)[-1]
    assert (name, result["outcome"]) == ("result", "cancelled")


@one_user
def test_no_character_is_split_between_events(runner):
    with runner.stream(code="print('\\u20ac' * 100_000, end='')") as stream:
        events = list(stream)
    assert joined(events, "stdout") == "\u20ac" * 100_000
    assert not any("base64" in data for _, data in events)


@one_user
def test_bytes_that_are_not_utf8_can_be_had(runner):
    with runner.stream(command=["printf", r"a\377b\r\n\ndata: x\342\202"]) as stream:
        events = list(stream)
    pieces = [
        base64.b64decode(data["base64"]) if "base64" in data else data["text"].encode()
        for name, data in events
        if name == "stdout"
    ]
    assert b"".join(pieces) == b"a\xffb\r\n\ndata: x\xe2\x82"
    assert base64.b64decode(events[-1][1]["stdout_base64"]) == b"".join(pieces)


@one_user
def test_a_stream_is_never_cut_and_its_result_is(runner):
    with runner.stream(command=["seq", "200000"], limits={"output": "4K"}) as stream:
        events = list(stream)
    assert joined(events, "stdout").split() == [str(number + 1) for number in range(200000)]
    assert events[-1][1]["truncated"]
    assert len(events[-1][1]["stdout"]) <= 4096


@one_user
def test_a_slow_reader_slows_its_own_code_and_nothing_else(own_server):
    box = own_server.start().client().sandbox()
    flood = "head -c 100000000 /dev/zero | tr '\\0' x; touch done"
    with box.stream(command=["sh", "-c", flood], limits={"output": "1M"}) as events:
        assert next(events)[0] == "started"
        assert printed(box.sh("sleep 1; echo served")) == "served"
        assert box.names() == []
        assert sum(len(data["text"]) for name, data in events if name == "stdout") == 100_000_000
    assert box.names() == ["done"]
    assert peak_resident_bytes(own_server.process.pid) < 80 << 20


@one_user
def test_a_timeout_ends_code_whose_stream_is_not_read(runner, sleeper):
    limits = {"timeout": "3s", "output": "1K"}
    with runner.stream(command=["sh", "-c", f"{sleeper} & yes"], limits=limits) as events:
        sleeper.wait_for(1)
        sleeper.wait_for(0)
        assert list(events)[-1][1]["outcome"] == "timeout"


@one_user
def test_a_refused_stream_is_a_plain_error(runner):
    runner.submit(command=["true"], stream=True, limits={"timeout": "2h"}).refusal("invalid_request")
