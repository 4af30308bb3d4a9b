"""`run_batch`, and `preload`."""

import os
import signal
import subprocess
import sys

import pytest

import shutfast
from python.test_private_server import servers


def test_results_come_in_order_and_a_refusal_spoils_no_other(capsys):
    programs = [
        f"import sys, time; time.sleep({9 - n} / 100); print({n}, 'decimal' in sys.modules)" for n in range(9)
    ]
    extra = [{"code": "print(input())", "stdin": "given"}, {"command": ["rm", "x"]}, "1 / 0"]
    *results, given, refused, failed = shutfast.run_batch(
        programs + extra, concurrency=4, progress=True, preload=["decimal"], gate={"deny": ["rm"]}
    )
    assert [result.stdout for result in results] == [f"{n} True\n" for n in range(9)]
    assert all(result.enforcement["warm"] for result in results)
    assert (given.stdout, type(refused), failed.exit_code) == ("given\n", shutfast.DeniedError, 1)
    assert "12/12, 2 failed" in capsys.readouterr().err


def test_there_is_no_bar_off_a_terminal(capsys):
    assert (shutfast.run_batch([]), shutfast.run_batch(["1"])[0].ok, capsys.readouterr().err) == (
        [],
        True,
        "",
    )


@pytest.mark.parametrize(
    ("programs", "options", "named"),
    [
        ("print(1)", {}, "list"),
        ([{"cod": ""}], {}, "`code`"),
        ([""], {"concurrency": 0}, "concurrency"),
        ([""], {"preload": ["absent"]}, "No module named"),
    ],
)
def test_a_mistake_in_the_call_is_raised_before_anything_runs(programs, options, named):
    with pytest.raises(shutfast.InvalidRequestError, match=named):
        shutfast.run_batch(programs, **options)


@pytest.mark.parametrize("stateful", [False, True])
def test_ctrl_c_ends_the_runs_in_progress_and_starts_no_more(program, sleeper, stateful):
    code = f"import subprocess; subprocess.run({sleeper.argv})"
    source = f"""if True:
        import signal, shutfast
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            shutfast.run_batch([{code!r}] * 6, concurrency=2, stateful={stateful})
        except KeyboardInterrupt:
            input()
            print(shutfast.run("print('usable')").stdout, end="")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as caller:
        sleeper.wait_for(2)
        caller.send_signal(signal.SIGINT)
        sleeper.wait_for(0)
        assert caller.communicate(b"\n")[0] == b"usable\n"


def test_a_batch_outlives_its_private_server(sleeper, workspace, meanwhile):
    before = servers()
    programs = [{"command": sleeper.argv}, *(f"print({n})" for n in range(4))]
    batch = meanwhile(shutfast.run_batch, programs, concurrency=1, workspace=workspace)
    sleeper.wait_for(1)
    [server] = set(servers()) - set(before)
    os.kill(server, signal.SIGKILL)
    lost, *rest = batch.result()
    assert isinstance(lost, shutfast.ServerUnavailableError)
    assert [result.stdout for result in rest] == ["0\n", "1\n", "2\n", "3\n"]
