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


@pytest.mark.parametrize("options", [{}, {"on_stdout": print}], ids=["streamed", "separate"])
def test_busy_programs_do_not_time_each_other_out(options):
    program = "import time\nend = time.process_time() + 0.2\nwhile time.process_time() < end: pass"
    timeout = 5 if options else 2
    results = shutfast.run_batch([program] * 32, timeout=timeout, concurrency=32, **options)
    causes = [result.timeout_cause for result in results if result.outcome != "exited"]
    # A crowd outside this server can still starve a few, and they then say so.
    assert causes == ["starved"] * min(len(causes), 4)


def test_each_program_gets_its_own_approval():
    programs = [{"command": ["echo", word]} for word in ("yes", "no", "yes")]
    asked = shutfast.run_batch(
        programs, gate={"ask": ["echo"]}, approve=lambda approval: "yes" in approval.request["command"]
    )
    assert [type(each) for each in asked] == [shutfast.Result, shutfast.DeniedError, shutfast.Result]
    unasked, plain = shutfast.run_batch([programs[0], "print(1)"], gate={"ask": ["echo"]})
    assert ("nobody to ask" in unasked.message, plain.stdout) == (True, "1\n")


def test_an_error_in_the_callers_function_ends_the_batch(sleeper):
    def approve(_):
        sleeper.wait_for(1)
        raise ZeroDivisionError

    programs = [{"command": sleeper.argv}, {"command": ["echo"]}]
    with pytest.raises(ZeroDivisionError):
        shutfast.run_batch(programs, concurrency=2, gate={"ask": ["echo"]}, approve=approve)
    sleeper.wait_for(0)


def test_a_batch_that_is_too_large_for_one_request_is_split():
    counting = [{"command": ["wc", "-c"], "stdin": "," * 100_000 + "x" * n} for n in range(3)]
    *counts, unsendable, long = shutfast.run_batch(
        [*counting, {"code": "\ud800"}, "print('x' * 100)"], download_limit=50
    )
    assert [int(result.stdout) for result in counts] == [100_000, 100_001, 100_002]
    assert (type(unsendable), type(long)) == (shutfast.InvalidRequestError, shutfast.TooLargeError)
