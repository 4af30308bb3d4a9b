"""`shutfast run` with a program: arguments, exit status, streams and flags."""

import signal
import subprocess

import pytest

from support.command import ending, finish, notes, printed
from support.host import read_until


def test_version_and_help(shutfast):
    assert shutfast.call("--version").output.startswith("shutfast ")
    assert {"run", "doctor", "completions"} <= set(shutfast.call("--help").output.split())
    usage = shutfast.call("run", "--help").output
    flags = "workspace read write env timeout memory pids disk output-limit cpus backend waive config json"
    assert [flag for flag in flags.split() if f"--{flag}" not in usage] == []


def test_arguments_arrive_untouched_by_any_shell(shutfast):
    words = ["two words", "", "$HOME", "*", "--json", "--", "é\n", "\udcff"]
    done = shutfast.run("--", "printf", r"%s\0", *words)
    assert done.raw_stdout.split(b"\0")[:-1] == [word.encode(errors="surrogateescape") for word in words]


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 42", 42), ("kill -s TERM $$", 143)])
def test_the_exit_status_is_the_workloads(shutfast, script, status):
    assert shutfast.run("--", "sh", "-c", script).status == status


def test_a_plain_run_adds_nothing_to_the_streams(shutfast):
    done = shutfast.run("--", "sh", "-c", "printf out; printf err >&2")
    assert (done.output, done.stderr) == ("out", "err")


def test_streams_are_live(shutfast):
    script = "printf ready; read word; printf $word >&2; read word; printf $word"
    with shutfast.start("--", "sh", "-c", script) as process:
        read_until(process.stdout, b"ready")
        process.stdin.write(b"first\n")
        process.stdin.flush()
        read_until(process.stderr, b"first")
        assert finish(process, "second\n").output == "second"


def test_input_that_stays_open_does_not_hold_up_the_end(shutfast):
    with shutfast.start("--", "true") as process:
        assert process.wait(timeout=30) == 0


def test_input_that_is_never_read_is_no_error(shutfast):
    done = shutfast.run("--", "echo", "ran", stdin=bytes(4 << 20))
    assert (done.output, done.stderr) == ("ran\n", "")


def test_a_reader_that_leaves_ends_the_workload_quietly(shutfast):
    with shutfast.start("--", "yes") as process:
        read_until(process.stdout, b"y\n")
        process.stdout.close()
        assert process.wait(timeout=30) == 128 + signal.SIGPIPE
        assert process.stderr.read() == b""


def test_streams_can_be_files(shutfast, scratch):
    source, log = scratch.file("in", "new\n"), scratch.file("log", "old\n")
    with (
        source.open() as stdin,
        log.open("a") as stdout,
        shutfast.start("--", "cat", stdin=stdin, stdout=stdout) as process,
    ):
        assert finish(process).status == 0
    assert log.read_text() == "old\nnew\n"


def test_a_file_given_as_input_cannot_be_changed_through_it(shutfast, scratch):
    canary = scratch.canary()
    mode = canary.path.stat().st_mode
    script = "cat; chmod 600 /proc/self/fd/0; echo changed > /proc/self/fd/0"
    with canary.path.open() as stdin, shutfast.start("--", "sh", "-c", script, stdin=stdin) as process:
        assert finish(process).stdout.startswith(canary.secret)
    assert (canary.path.read_text(), canary.path.stat().st_mode) == (canary.secret, mode)


def test_merged_streams_keep_their_order(shutfast):
    script = "for n in $(seq 100); do echo out $n; echo err $n >&2; done"
    done = shutfast.run("--", "sh", "-c", script, stderr=subprocess.STDOUT)
    assert done.output == "".join(f"out {n}\nerr {n}\n" for n in range(1, 101))


def test_without_json_a_note_goes_to_stderr(shutfast):
    done = shutfast.run("--timeout", "200ms", "--", "sleep", "30")
    assert (done.status, done.stdout) == (124, "")
    assert done.stderr.startswith("shutfast: ")
    assert "--timeout" in done.stderr


def test_report_prints_the_table_on_stderr(shutfast):
    done = shutfast.run("--report", "--", "echo", "answer")
    assert done.output == "answer\n"
    for word in "native", "filesystem", "network", "processes", "privileges", "syscalls", "memory", "disk":
        assert word in done.stderr


def test_env_sets_passes_and_overrides(shutfast):
    options = ["--env", "SET=a=b c", "--env", "EMPTY=", "--env", "PASSED", "--env", "HOME=/tmp"]
    lines = shutfast.with_env(PASSED="along").run(*options, "--", "env").output.splitlines()
    assert {"SET=a=b c", "EMPTY=", "PASSED=along"} <= set(lines)
    assert [line for line in lines if line.startswith("HOME=")] == ["HOME=/tmp"]


def test_relative_paths_start_from_the_callers_folder(shutfast, scratch, workspace):
    canary = scratch.canary("data/canary")
    printed(shutfast.sh(f"cp {canary.path} copy", "--read", "./data/", "--workspace", "data/../ws"))
    assert (workspace / "copy").read_text() == canary.secret


@pytest.mark.parametrize("name", ["two words", "a,b:c=d", "données", "line\nbreak"], ids=ascii)
def test_a_grant_may_have_any_name(shutfast, scratch, name):
    canary = scratch.canary(f"{name}/canary")
    assert shutfast.run("--read", canary.path.parent, "--", "cat", canary.path).output == canary.secret


def test_a_grant_named_through_a_symlink_appears_under_that_name(shutfast, scratch):
    canary = scratch.canary()
    link = scratch.path / "link"
    link.symlink_to(canary.path.parent)
    assert shutfast.run("--read", link, "--", "cat", link / "canary").output == canary.secret


def test_a_program_in_the_workspace_runs(shutfast, scratch, workspace):
    scratch.file("ws/tool", "#!/bin/sh\necho ran\n", mode=0o755)
    assert shutfast.run("--workspace", workspace, "--", "./tool").output == "ran\n"


def test_a_missing_program_is_127(shutfast):
    done = shutfast.run("--", "no-such-program")
    assert done.status == 127
    assert "no-such-program" in done.stderr


def test_a_file_that_cannot_be_executed_is_126(shutfast, scratch, workspace):
    scratch.file("ws/notes", "text")
    done = shutfast.run("--workspace", workspace, "--", "./notes")
    assert done.status == 126
    assert "notes" in done.stderr


@pytest.mark.parametrize("by_name", [True, False], ids=["on-path", "by-path"])
def test_a_program_that_is_only_on_the_host_names_the_grant(shutfast, scratch, by_name):
    tool = scratch.file("tools/host-tool", "#!/bin/sh\necho ran\n", mode=0o755)
    shutfast = shutfast.with_env(PATH=f"{tool.parent}:{shutfast.env['PATH']}")
    program = tool.name if by_name else tool
    result = shutfast.result("--", program)
    assert ending(result) == ("exited", 127)
    assert f"--read {tool.parent}" in notes(result)
    assert shutfast.run("--read", tool.parent, "--", program).output == "ran\n"
