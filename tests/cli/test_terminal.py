"""A terminal works, and gives the workload no hold on the user's own."""

import subprocess

import pytest

from support.terminal import on_terminal

CTRL_C, CTRL_D, CTRL_Z, CTRL_BRACKET = "\x03", "\x04", "\x1a", "\x1d"
BASH = ["--env", "PS1=prompt> ", "--", "bash", "--norc"]


def test_bash_is_usable(shutfast):
    with on_terminal(shutfast, *BASH) as terminal:
        terminal.expect("prompt> ")
        terminal.type("test -t 0 -a -t 1 -a -t 2 && echo answer $((6 * 7)) > /dev/tty\r")
        terminal.expect("answer 42")
        terminal.type("exit 5\r")
        assert terminal.exit_status() == 5
        assert b"job control" not in terminal.screen
        assert terminal.modes() == terminal.first_modes


def test_in_a_shell_ctrl_c_and_ctrl_z_go_to_the_job(shutfast, sleeper):
    with on_terminal(shutfast, *BASH) as terminal:
        terminal.expect("prompt> ")
        terminal.type(f"{sleeper}\r")
        sleeper.wait_for(1)
        terminal.type(CTRL_C)
        sleeper.wait_for(0)
        # Longer than the grace that a workload which is not interactive gets.
        terminal.type(f"sleep 1.5; {sleeper}\r")
        sleeper.wait_for(1)
        terminal.type(CTRL_Z)
        terminal.expect("Stopped")
        terminal.type("kill -9 %%; wait; exec true\r")
        assert terminal.exit_status() == 0


def test_ctrl_c_ends_a_whole_tree_that_ignores_it(shutfast, sleeper):
    with on_terminal(shutfast, "--", "sh", "-c", f"trap '' INT; setsid {sleeper} & {sleeper}") as terminal:
        sleeper.wait_for(2)
        terminal.type(CTRL_C)
        assert terminal.exit_status() == 130
        assert sleeper.pids() == []
        assert terminal.modes() == terminal.first_modes


def test_ctrl_c_ends_a_run_whose_output_is_piped(shutfast, sleeper):
    with on_terminal(shutfast, "--", *sleeper.argv, stdout=subprocess.PIPE) as terminal:
        sleeper.wait_for(1)
        terminal.type(CTRL_C)
        assert terminal.exit_status() == 130
        assert sleeper.pids() == []


def test_three_ctrl_brackets_end_even_a_raw_workload(shutfast, sleeper):
    with on_terminal(shutfast, "--", "sh", "-c", f"stty raw; {sleeper}") as terminal:
        sleeper.wait_for(1)
        terminal.type(CTRL_BRACKET * 3)
        assert terminal.exit_status() > 128
        assert sleeper.pids() == []
        assert terminal.modes() == terminal.first_modes


def test_ctrl_d_ends_the_input(shutfast):
    with on_terminal(shutfast, "--", "sh", "-c", "echo ready; echo lines $(wc -l)") as terminal:
        terminal.expect("ready")
        terminal.type(f"one\rtwo\r{CTRL_D}")
        assert terminal.exit_status() == 0
        assert b"lines 2" in terminal.screen


def test_the_window_size_is_passed_on_and_followed(shutfast):
    script = "trap 'stty size; exit' WINCH; stty size; for n in $(seq 600); do sleep 0.05; done"
    with on_terminal(shutfast, "--", "sh", "-c", script) as terminal:
        terminal.expect("24 80")
        terminal.resize(50, 132)
        terminal.expect("50 132")
        assert terminal.exit_status() == 0


def test_the_terminal_is_restored_after_a_timeout(shutfast):
    with on_terminal(
        shutfast, "--timeout", "500ms", "--", "sh", "-c", "stty raw -echo; sleep 30"
    ) as terminal:
        assert terminal.exit_status() == 124
        assert terminal.modes() == terminal.first_modes


INJECT = """
import fcntl, sys, termios
try:
    fcntl.ioctl(0, termios.TIOCSTI, b"x")
except OSError as error:
    print("refused", error.errno, file=sys.stderr)
"""
REDIRECTIONS = {
    "all-terminal": {},
    "stdout-piped": {"stdout": subprocess.PIPE},
    "stdin-empty": {"stdin": subprocess.DEVNULL},
}


@pytest.mark.parametrize("streams", ["all-terminal", "stdout-piped"])
def test_tiocsti_is_denied(shutfast, streams):
    with on_terminal(shutfast, "--", "python3", "-c", INJECT, **REDIRECTIONS[streams]) as terminal:
        assert terminal.exit_status() == 0
        assert b"refused 1\r" in terminal.screen
        assert terminal.pending_input() == b""


@pytest.mark.parametrize("streams", ["all-terminal", "stdout-piped"])
def test_nothing_is_injected_even_with_syscalls_waived(shutfast, streams):
    words = ["--waive", "syscalls", "--", "python3", "-c", INJECT]
    with on_terminal(shutfast, *words, **REDIRECTIONS[streams]) as terminal:
        assert terminal.exit_status() == 0
        assert terminal.pending_input() == b""


@pytest.mark.parametrize("streams", REDIRECTIONS)
@pytest.mark.parametrize(
    "sequence",
    [
        r"\033]52;c;cGF5bG9hZA==\007",
        r"\033]52;c;?\033\\",
        r"\033]0;title\007",
        r"\033P$qm\033\\",
        r"\033[21t",
    ],
    ids=["set-clipboard", "read-clipboard", "set-title", "device-control", "report-title"],
)
def test_sequences_that_act_outside_the_screen_are_dropped(shutfast, streams, sequence):
    script = f"printf 'before{sequence}after' >&2"
    with on_terminal(shutfast, "--", "sh", "-c", script, **REDIRECTIONS[streams]) as terminal:
        assert terminal.exit_status() == 0
        assert b"beforeafter" in terminal.screen


def test_a_sequence_split_across_writes_is_dropped(shutfast):
    script = r"printf 'before\033'; sleep 0.1; printf ']52;c;'; sleep 0.1; printf 'eA==\007after'"
    with on_terminal(shutfast, "--", "sh", "-c", script) as terminal:
        assert terminal.exit_status() == 0
        assert b"beforeafter" in terminal.screen


def test_colour_cursor_movement_and_text_pass(shutfast):
    text = "\x1b[1;31mred €\x1b[0m\x1b[2A\x1b[K"
    with on_terminal(shutfast, "--", "printf", text) as terminal:
        assert terminal.exit_status() == 0
        assert text.encode() in terminal.screen


def test_a_pipe_gets_every_byte(shutfast):
    text = "\x1b]52;c;eA==\x07\r\n"
    assert shutfast.run("--", "printf", text).output == text
