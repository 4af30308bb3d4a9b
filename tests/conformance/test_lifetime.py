"""A run ends when it should, and nothing outlives it."""

import signal
from pathlib import Path

import pytest

from support import host
from support.command import ending, finish, notes, printed


def test_a_timeout_keeps_what_was_printed_and_names_its_flag(box, sleeper):
    result = box.sh(f"echo before; echo warning >&2; {sleeper}", "--timeout", "1s")
    assert ending(result) == ("timeout", 124)
    assert (result["stdout"], result["stderr"]) == ("before\n", "warning\n")
    assert "--timeout" in notes(result)
    assert "1s" in notes(result)


def test_python_output_survives_a_timeout_unflushed(box):
    result = box.python("import time; print('before'); time.sleep(30)", "--timeout", "1500ms")
    assert (result["outcome"], result["stdout"]) == ("timeout", "before\n")


def test_a_timeout_leaves_no_survivor(box, sleeper):
    script = f"trap '' TERM HUP INT; setsid {sleeper} & ({sleeper} &); {sleeper}"
    with box.start("--json", "--timeout", "2s", "--", "sh", "-c", script) as process:
        sleeper.wait_for(3)
        assert ending(finish(process).result) == ("timeout", 124)
    assert sleeper.pids() == []


@pytest.mark.parametrize("script", ["kill -s STOP $$", "exec >&- 2>&-; sleep 30"], ids=["stopped", "mute"])
def test_a_workload_cannot_dodge_the_timeout(box, script):
    assert ending(box.sh(script, "--timeout", "300ms")) == ("timeout", 124)


def test_a_reader_that_stalls_does_not_hold_off_the_timeout(box, sleeper):
    with box.start("--timeout", "2s", "--", "sh", "-c", f"{sleeper} & head -c 64M /dev/zero") as process:
        sleeper.wait_for(1)
        sleeper.wait_for(0)
        assert finish(process).status == 124


def test_a_background_process_neither_delays_the_result_nor_survives(box, sleeper):
    with box.start("--json", "--", "sh", "-c", f"setsid {sleeper} & read line; echo done") as process:
        sleeper.wait_for(1)
        assert printed(finish(process, "\n").result) == "done"
    assert sleeper.pids() == []


def test_there_is_no_hidden_shorter_timeout(long_runs, place):
    assert finish(long_runs[place]).output == "woke\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_cancels_the_run_and_leaves_nothing(box, sleeper, number):
    script = f"trap '' TERM HUP INT; echo started; setsid {sleeper} & {sleeper}"
    with box.start("--json", "--", "sh", "-c", script) as process:
        sleeper.wait_for(2)
        tree = host.descendants(process.pid)
        process.send_signal(number)
        result = finish(process).result
    assert ending(result) == ("cancelled", 128 + number)
    assert result["stdout"] == "started\n"
    assert sleeper.pids() == []
    host.wait_until(lambda: not any(map(host.is_alive, tree)), "every process of the run has gone")
    host.wait_until(lambda: not host.cgroups_of(process.pid), "the run's cgroups have gone")


def test_sigkill_leaves_nothing_for_good(box, sleeper, workspace, place):
    script = f"setsid {sleeper} & {sleeper}"
    with box.start("--workspace", workspace, "--", "sh", "-c", script) as process:
        sleeper.wait_for(2)
        tree = host.descendants(process.pid)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    sleeper.wait_for(0)
    host.wait_until(lambda: not any(map(host.is_alive, tree)), "every process of the run has gone")
    assert str(workspace) not in Path("/proc/self/mountinfo").read_text()

    def swept():
        # A killed process cannot tidy up, so a later run has to.
        return box.run("--", "true").status == 0 and not host.cgroups_of(process.pid)

    # A delegated cgroup is that run's alone, and goes with its scope.
    if place[1] != "delegated":
        host.wait_until(swept, "a later run removes the cgroups")


def test_a_finished_run_leaves_no_cgroup_or_file(box, scratch):
    temporary = scratch.folder("tmp")
    with box.with_env(TMPDIR=temporary).start("--code", "-") as process:
        assert finish(process, "print('ran')").output == "ran\n"
    host.wait_until(lambda: not host.cgroups_of(process.pid), "the run's cgroups have gone")
    assert sorted(scratch.path.rglob("*")) == [scratch.path / "home", temporary]
