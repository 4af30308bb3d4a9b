"""Runs that are followed, written to and signalled by later requests."""

import base64
import signal
from contextlib import ExitStack

import pytest

from support.client import Reply
from support.host import status, wait_until
from support.server import one_user

SHELL = {"command": ["bash", "--norc", "-i"], "terminal": {"rows": 30, "columns": 100}}
NUMBERS = "".join(f"{number}\n" for number in range(1, 3_000_001))


def spawn(runner, **fields):
    return runner.submit(background=True, open_stdin=True, **fields).ok(202)["id"]


def write(api, run, data, **query):
    return api.post(f"/v1/runs/{run}/stdin", data, **query)


def send(api, run, name):
    return api.post(f"/v1/runs/{run}/signal", {"signal": name})


def read_until(events, wanted):
    text = ""
    for name, data in events:
        text += data["text"] if name == "stdout" else ""
        if wanted in text:
            return text
    pytest.fail(f"{wanted!r} is not in {text!r}")


def text_of(events, stream="stdout"):
    return "".join(data["text"] for name, data in events if name == stream)


def test_a_run_is_listed_with_the_pid_that_it_has_inside(api, box):
    command = ["sh", "-c", "echo $$; exec cat"]
    started = box.submit(command=command, name="web", env={"KEY": "hush"}, background=True, open_stdin=True)
    run, pid = started.ok(202)["id"], started.json["pid"]
    (listed,) = box.in_progress()
    assert listed | {"pid": pid, "name": "web", "command": command, "terminal": None} == listed
    assert "hush" not in str(listed)
    assert box.sh(f"kill -0 {pid}")["exit_code"] == 0
    with api.follow(run) as events:
        assert next(events)[1]["pid"] == pid
        assert read_until(events, "\n") == f"{pid}\n"
    api.cancel(run)
    assert box.sh(f"kill -0 {pid}")["exit_code"] != 0


def test_input_and_signals_work_straight_after_the_spawn(api, runner):
    for number in range(5):
        run = spawn(runner, command=["cat"])
        write(api, run, b"%d" % number, close=True).ok(204)
        assert api.wait(run)["stdout"] == str(number)
        run = spawn(runner, command=["cat"])
        send(api, run, ["TERM", "SIGTERM", "term", 15, "15"][number]).ok(204)
        result = api.wait(run)
        assert (result["outcome"], result["signal"]) == ("signaled", signal.SIGTERM)


def test_a_signal_can_be_handled_and_is_audited(server, api, box):
    code = "import signal; signal.signal(signal.SIGUSR1, lambda *_: print('got')); print('ready'); input()"
    run = spawn(box, code=code)
    with api.follow(run) as events:
        read_until(events, "ready")
        for wrong in "TERMINATE", 0, 64, -9, None, 1.5:
            send(api, run, wrong).refusal("invalid_request")
        send(api, run, "USR1").ok(204)
        read_until(events, "got")
        send(api, run, "KILL").ok(204)
        assert list(events)[-1][1]["exit_code"] == 128 + signal.SIGKILL
    send(api, run, "KILL").refusal("not_found")
    rows = server.details("run_signaled", "--tenant", api.tenant)
    assert rows == [{"run": run, "sandbox": box.id, "signal": name} for name in ("USR1", "KILL")]


def test_readers_come_and_go_and_each_gets_everything(api, box):
    run = spawn(box, command=["sh", "-c", r"echo one; read x; printf '\377' >&2; echo $x"])
    with api.follow(run) as events:
        read_until(events, "one")
    with api.follow(run) as first, api.follow(run) as second, api.follow(run, only_new=True) as late:
        write(api, run, b"two\n").ok(204)
        heard = [list(events) for events in (first, second, late)]
    with api.follow(run) as after_the_end:
        heard.append(list(after_the_end))
    assert [text_of(events) for events in heard] == ["one\ntwo\n", "one\ntwo\n", "two\n", "one\ntwo\n"]
    for events in heard:
        assert (events[0][0], events[-1]) == ("started", ("result", api.wait(run)))
        assert [base64.b64decode(data["base64"]) for name, data in events if name == "stderr"] == [b"\xff"]


@one_user
def test_a_stalled_reader_holds_up_no_one_and_is_told_what_it_missed(api, box):
    run = spawn(box, command=["sh", "-c", "read x; seq 3000000"], limits={"output": "1K"})
    with api.follow(run) as stalled:
        write(api, run, b"\n").ok(204)
        assert api.wait(run)["exit_code"] == 0
        events = list(stalled)
    position = 0
    for name, data in events:
        if name == "stdout":
            assert NUMBERS.startswith(data["text"], position)
        position += data.get("stdout_bytes", 0) + len(data.get("text", ""))
    assert position == len(NUMBERS)
    assert "missed" in dict(events)
    assert events[-1][0] == "result"


@one_user
def test_a_run_waits_for_lossless_readers_until_it_is_cancelled(api, box):
    fields = {"background": True, "open_stdin": True, "limits": {"output": "1K"}}
    with box.stream(command=["sh", "-c", "echo one; read x; seq 3000000"], **fields) as first:
        name, pending = next(first)
        assert name == "pending"
        run = pending["id"]
        with api.follow(run, lossless=True) as second:
            write(api, run, b"\n").ok(204)
            # Any other reader would be passed in this time.
            assert api.get(f"/v1/runs/{run}", wait="2500ms").ok()["outcome"] == "pending"
            assert api.cancel(run)["outcome"] == "cancelled"
            heard = [list(first), list(second)]
    for events in heard:
        assert "missed" not in dict(events)
        assert f"one\n{NUMBERS}".startswith(text_of(events))
        assert events[-1][0] == "result"


def test_a_background_stream_can_be_left_without_ending_its_run(api, box):
    with box.stream(command=["cat"], background=True, open_stdin=True) as events:
        run = next(events)[1]["id"]
    write(api, run, b"still here", close=True).ok(204)
    assert api.wait(run)["stdout"] == "still here"


def test_a_run_ends_with_its_program_though_a_child_keeps_its_streams(api, box, sleeper):
    for fields in {}, {"terminal": {}}:
        script = f"trap '' HUP; {sleeper} & echo done"
        with api.follow(spawn(box, command=["sh", "-c", script], **fields)) as events:
            *output, (name, result) = events
        assert (text_of(output).strip(), name, result["exit_code"]) == ("done", "result", 0)
    sleeper.wait_for(2)


def test_a_terminal_has_a_size_and_ctrl_c_ends_only_its_foreground_job(api, box):
    run = spawn(box, **SHELL)
    with api.follow(run) as events:
        write(api, run, b"stty size; echo is-$TERM >&2\n").ok(204)
        assert "30 100" in read_until(events, "is-xterm-256color")
        api.post(f"/v1/runs/{run}/resize", {"rows": 0, "columns": 9}).refusal("invalid_request")
        api.post(f"/v1/runs/{run}/resize", {"rows": 40, "columns": 120}).ok(204)
        assert box.in_progress()[0]["terminal"] == {"rows": 40, "columns": 120}
        write(api, run, b"sh -c 'stty size; exec sleep 300'\n").ok(204)
        read_until(events, "40 120")
        write(api, run, b"\x03").ok(204)
        read_until(events, "^C")
        write(api, run, b"exit $?\n").ok(204)
        result = list(events)[-1][1]
    assert (result["outcome"], result["exit_code"]) == ("exited", 128 + signal.SIGINT)


def test_closing_ends_a_pipe_for_good_and_types_ctrl_d_in_a_terminal(api, box):
    run = spawn(box, command=["sh", "-c", "cat; exec sleep 300"])
    api.post(f"/v1/runs/{run}/resize", {}).refusal("conflict")
    write(api, run, b"", close=True).ok(204)
    assert "closed" in write(api, run, b"more").refusal("conflict")

    run = spawn(box, command=["sh", "-c", "cat; read x; exit $x"], terminal={})
    write(api, run, b"no line end", close=True).ok(204)
    write(api, run, b"7\n").ok(204)
    assert api.wait(run)["exit_code"] == 7


@one_user
def test_under_a_gate_with_rules_a_shell_gets_no_later_input(own_server):
    server = own_server.start('gate.deny = ["rm -r"]')
    api = server.client()
    box = api.sandbox()
    box.submit(command=["rm", "-r", "x"], terminal={}, background=True).refusal("denied")
    control = spawn(box, command=["cat"], terminal={})
    write(api, control, b"x").ok(204)

    run = spawn(box, command=["sh", "-c", "sh; echo over; exec sleep 300"], terminal={})
    with api.follow(run) as events:
        name, pending = next(events)
        assert name == "pending"
        write(api, run, b"touch typed\n").refusal("not_found")
        server.admin.post(f"/v1/approvals/{pending['approval']['id']}/approve").ok()
        read_until(events, "over")
        assert "approved" in write(api, run, b"touch typed\n").refusal("conflict")
        send(api, run, "TERM").ok(204)
        assert list(events)[-1][1]["signal"] == signal.SIGTERM
    assert box.names() == []
    assert [row.get("open_stdin") for row in server.details("run_started")] == [True, None]


@one_user
def test_processes_readers_and_blocked_writers_take_no_thread_each(own_server):
    server = own_server.start()
    api = server.client()
    box = api.sandbox()

    def threads():
        return int(status(server.process.pid)["Threads"])

    before = threads()
    count = 40
    with ExitStack() as stack:
        for _ in range(count):
            run = spawn(box, command=["sleep", "300"])
            assert next(stack.enter_context(api.follow(run)))[0] == "started"
            # This is more than the window and the pipe take.
            writer = stack.enter_context(api.begin("POST", f"/v1/runs/{run}/stdin", 700_000, bytes(700_000)))
        wait_until(lambda: threads() < before + count // 2, "the server has let its spare threads go")
        api.cancel(run)
        Reply.read(writer).ok(204)
