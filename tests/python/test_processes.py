"""Processes in the background, terminals and the lasting shell."""

import asyncio
import gc
import queue
import re
import signal

import pytest

import shutfast
from shutfast import (
    AsyncSandbox,
    ConflictError,
    DeniedError,
    InvalidRequestError,
    NotFoundError,
    ProcessEndedError,
    Sandbox,
    WaitTimeoutError,
    _process_output,
)
from support.host import wait_until

COUNT = ["seq", "500000"]
NUMBERS = "".join(f"{number}\n" for number in range(1, 500_001))


def test_a_process_takes_input_and_gives_a_result(either):
    with Sandbox() as box:
        process = box.spawn("echo $$; cat; echo done >&2; exit 3", language="sh")
        assert process.read_until("\n") == f"{process.pid}\n"
        assert (process.poll(), process.read(timeout=0.01)) == (None, "")
        process.write("é\n")
        process.write(b"\xff")
        process.close_stdin()
        result = process.wait()
        assert (result.exit_code, result.stderr) == (3, "done\n")
        assert result.stdout_bytes == f"{process.pid}\né\n".encode() + b"\xff"
        assert sorted("".join(process)) == sorted("é\n\ufffddone\n")
        assert process.poll() == result


def test_a_process_that_has_ended_takes_no_input_and_ignores_signals(box):
    process = box.spawn(command=["cat"], stdin="given")
    assert process.wait().stdout == "given"
    process.close_stdin()
    process.send_signal("TERM")
    process.kill()
    assert process.wait().ok
    with pytest.raises(ProcessEndedError):
        process.write("more")
    with pytest.raises(ProcessEndedError, match="ends with 'given'"):
        process.read_until("more")
    assert process.read() == "given"


@pytest.mark.parametrize("which", [signal.SIGUSR1, 10, "USR1", "SIGUSR1"], ids=repr)
def test_a_signal_reaches_the_process(box, which):
    process = box.spawn(command=["sleep", "600"])
    process.send_signal(which)
    assert process.wait().signal == signal.SIGUSR1


def test_a_wait_that_times_out_loses_nothing_and_kill_ends_the_whole_tree(either, sleeper):
    with Sandbox() as box:
        process = box.spawn(f"echo one; setsid {' '.join(sleeper.argv)} & wait", language="sh")
        sleeper.wait_for(1)
        with pytest.raises(TimeoutError):
            process.wait(timeout=0.05)
        with pytest.raises(WaitTimeoutError, match="did not print 'two'"):
            process.read_until("two", timeout=0.05)
        assert process.read_until(re.compile(r"o\w+")) == "one"
        process.kill()
        assert process.wait().outcome == "cancelled"
        sleeper.wait_for(0)


def test_only_its_own_timeout_ends_a_process():
    with Sandbox(timeout=0.1) as box:
        lasting = box.spawn(command=["cat"])
        assert box.spawn(command=["cat"], timeout=0.3).wait().outcome == "timeout"
        assert lasting.poll() is None


def test_a_terminal_has_a_size_and_control_keys(either):
    with Sandbox() as box:
        process = box.spawn("while read _; do stty size; done", language="sh", terminal=True, columns=100)
        process.write("\n")
        process.read_until("24 100\r\n")
        process.resize(50, 132)
        process.write("\n")
        process.read_until("50 132\r\n")
        process.write("\x03")
        assert process.wait().signal == signal.SIGINT


def test_processes_are_listed_and_attached_to(either):
    with Sandbox() as box, Sandbox.connect(box.id) as other:
        first = box.spawn(command=["cat"], name="echo")
        first.write("before\n")
        first.read_until("before\n")
        [listed] = other.processes()
        assert (listed.id, listed.pid, listed.name, listed.command) == (first.id, first.pid, "echo", ["cat"])
        again = other.attach("echo")
        again.write("after\n")
        assert again.read_until("after\n") == "before\nafter\n"
        again.close_stdin()
        assert first.wait().ok
        wait_until(lambda: other.processes() == [], "it is no longer listed")
        assert "".join(other.attach(first.id)) == "before\nafter\n"
        with pytest.raises(NotFoundError, match="no process 'echo'"):
            other.attach("echo")


def test_another_sandboxs_process_is_not_attached_to(box):
    process = box.spawn(command=["cat"])
    with Sandbox() as other, pytest.raises(NotFoundError):
        other.attach(process.id)
    assert box.attach(process.id).pid == process.pid


def test_waiting_for_a_program_that_never_started_says_why(box):
    with pytest.raises(ProcessEndedError, match="exit code 127; `absent` was not found"):
        box.spawn(command=["absent"]).read_until("ready")


def test_a_process_keeps_its_sandbox_from_being_collected():
    process = Sandbox().spawn(command=["cat"])
    gc.collect()
    process.write("alive\n")
    assert process.read_until("\n") == "alive\n"


def test_a_name_that_two_processes_have_finds_neither(box):
    for _ in range(2):
        box.spawn(command=["cat"], name="twin")
    with pytest.raises(ConflictError, match="2 processes"):
        box.attach("twin")


def test_callbacks_get_the_output_with_no_call_waiting(box):
    lines = queue.Queue()
    process = box.spawn("echo out; echo err >&2; read _; echo last", language="sh", on_stdout=lines.put)
    assert lines.get(timeout=60) == "out\n"
    assert process.read() == "err\n"
    process.write("\n")
    process.wait()
    assert lines.get_nowait() == "last\n"


def test_a_callback_that_raises_ends_the_process(box):
    process = box.spawn("echo 1; read _", language="sh", on_stdout=lambda text: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        process.wait()
    assert box.attach(process.id).wait().outcome == "cancelled"


def test_output_that_nobody_reads_is_bounded(box, monkeypatch):
    monkeypatch.setattr(_process_output, "_MAX_UNREAD_CHARACTERS", 200_000)
    process = box.spawn("print('x' * 3_000_000 + 'end', end=''); input()", env={"PYTHONUNBUFFERED": "1"})
    text = process.read_until("end")
    assert 3_000_003 - process.missed <= 200_000
    assert (
        text
        == f"\n[shutfast: {process.missed} bytes are left out]\n" + "x" * (3_000_000 - process.missed) + "end"
    )


def test_output_is_whole_however_late_it_is_read(either):
    with Sandbox(output_limit="1K") as box:
        process = box.spawn(command=COUNT)
        assert process.wait().truncated
        assert "".join(process) == NUMBERS


def test_one_that_attaches_late_is_told_what_is_left_out(box):
    process = box.spawn(f"{' '.join(COUNT)}; read _", language="sh")
    process.read_until(NUMBERS[-14:])
    late = box.attach(process.id)
    text = late.read_until(NUMBERS[-14:])
    assert text == f"\n[shutfast: {late.missed} bytes are left out]\n{NUMBERS[late.missed :]}"


def test_a_process_waits_for_a_loop_over_it_until_that_is_left(box, monkeypatch):
    monkeypatch.setattr(_process_output, "_MAX_UNREAD_CHARACTERS", 200_000)
    process = box.spawn(f"echo go; for _ in 1 2; do read _; {' '.join(COUNT)}; done", language="sh")
    text = ""
    for piece in process:
        if not text:
            process.write("\n")
            wait_until(lambda: not process._calls._follower.output.has_room_for("x" * 140_000), "it is full")
            with pytest.raises(WaitTimeoutError):
                process.wait(timeout=0.2)
        text += piece
        if len(text) >= len("go\n" + NUMBERS):
            break
    assert text == "go\n" + NUMBERS
    process.write("\n")
    assert process.wait().ok
    process.read_until(NUMBERS[-14:])
    assert process.missed > 0


def test_a_spawn_meets_the_gate():
    asked = []
    gate = {"deny": ["rm"], "ask": ["cat", "tac"]}
    with Sandbox(gate=gate, approve=lambda it: asked.append(it) or it.request["command"] == ["cat"]) as box:
        for command in ["rm", "x"], ["tac"]:
            with pytest.raises(DeniedError):
                box.spawn(command=command)
        approved = box.spawn(command=["cat"], stdin="let through")
        assert approved.wait().stdout == "let through"
        assert len(asked) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda box: box.spawn(command=["cat"], rows=3), "terminal=True"),
        (lambda box: box.spawn(command=["cat"], terminal="yes"), "`terminal` was given str"),
        (lambda box: box.spawn(command=["cat"]).write(1), "`data` was given int"),
        (lambda box: box.spawn(command=["cat"]).send_signal("NOPE"), "NOPE"),
        (lambda box: box.spawn(command=["cat"]).wait("5s"), "`timeout` was given str"),
        (lambda box: box.spawn(command=["cat"]).read_until(b"x"), "`expected` was given bytes"),
        (lambda box: box.run("ls", shell=True), 'shell="main"'),
        (lambda box: shutfast.run("ls", shell="main"), "no option `shell`"),
    ],
)
def test_a_bad_argument_is_named(box, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(box)


def test_a_named_shell_keeps_its_folder_and_variables(either):
    with Sandbox() as box:
        assert box.run("mkdir src; cd src; A=1", shell="main").ok
        assert box.run("echo $PWD $A", shell="main").stdout == "/workspace/src 1\n"
        assert box.spawn("echo $A", shell="main").wait().stdout == "1\n"
        assert box.run("echo $PWD $A", shell="other").stdout == "/workspace\n"


def test_async_processes(either):
    heard = []

    async def hear(text):
        heard.append(text)

    async def main():
        async with AsyncSandbox() as box:
            process = await box.spawn(command=["cat"], name="echo")
            listener = await box.attach("echo", on_stdout=hear)
            assert [each.id for each in await box.processes()] == [process.id]
            # Neither of these ends the process or its feed.
            for call in process.wait(), process.read():
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.05)
            await process.write("one\ntwo\n")
            assert await process.read_until("\n") == "one\n"
            await process.close_stdin()
            assert "".join([text async for text in process]) == "two\n"
            assert (await listener.wait()).ok

    asyncio.run(main())
    assert "".join(heard) == "one\ntwo\n"
