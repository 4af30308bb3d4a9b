"""`shutfast.run`, and `Sandbox.run`."""

import base64
import pickle
import sys

import pytest

import shutfast
from shutfast import InvalidRequestError, Sandbox, TooLargeError
from support import REPOSITORY
from support.files import unique
from support.listeners import listen


def test_a_result_has_the_output_and_what_held_it(either):
    result = shutfast.run("import sys; print('out'); sys.exit('err')")
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == ("out\n", "err\n", 1, False)
    assert (result.outcome, result.enforcement["isolation"]) == ("exited", "full")
    assert result.usage["peak_memory_bytes"] > 0


def test_a_command_gets_its_arguments_input_variables_and_files(either):
    script = 'cat - in/a in/b; echo "$1 $NAME $PWD"'
    result = shutfast.run(
        command=["sh", "-c", script, "sh", "a b"],
        stdin="é ",
        env={"NAME": "x"},
        files={"sub/in/a": "text ", "sub/in/b": b"bytes "},
        cwd="sub",
    )
    assert (result.ok, result.stdout) == (True, "é text bytes a b x /workspace/sub\n")


def test_code_may_be_in_another_language_with_arguments():
    assert shutfast.run("echo $1 >&2", language="bash", args=["one"], merge_stderr=True).stdout == "one\n"


def test_bytes_that_are_not_text_can_be_had():
    result = shutfast.run(command=["cat"], stdin=b"a\xff")
    assert (result.stdout, result.stdout_bytes, result.stderr_bytes) == ("a\ufffd", b"a\xff", b"")


def test_five_megabytes_of_code_run():
    assert shutfast.run(f"print(len('{'x' * 5_000_000}'))").stdout == "5000000\n"


def test_a_timeout_keeps_what_was_printed(either):
    result = shutfast.run("echo before; sleep 20", language="sh", timeout=1.5)
    assert (result.outcome, result.exit_code, result.stdout) == ("timeout", 124, "before\n")


@pytest.mark.parametrize(("memory", "outcome"), [("64M", "out_of_memory"), (512 << 20, "exited")])
def test_the_memory_limit_holds(either, memory, outcome):
    seconds = 30 if outcome == "out_of_memory" else 0.2
    code = f"import time; held = b'x' * (200 << 20); time.sleep({seconds})"
    assert shutfast.run(code, memory=memory).outcome == outcome


def test_output_is_capped_and_flagged(either):
    result = shutfast.run("print('x' * 100_000)", output_limit="1K")
    assert (result.truncated, len(result.stdout)) == (True, 1024)


def test_variables_last_unless_a_run_opts_out(either):
    with Sandbox() as box:
        box.run("x = 6")
        assert box.run("x * 7").results == [{"text/plain": "42"}]
        assert "NameError" in box.run("x", stateful=False).stderr


def test_a_one_shot_run_may_ask_for_an_interpreter(serving):
    serving("[tenants.acme]\nsandboxes = 1")
    assert shutfast.run("x = 6; x * 7", stateful=True).results == [{"text/plain": "42"}]
    assert "NameError" in shutfast.run("x", stateful=True).stderr
    assert shutfast.run("6 * 7", stateful=False).results == []
    assert shutfast.run_batch(["6 * 7"], stateful=True, url="")[0].results == [{"text/plain": "42"}]


@pytest.mark.parametrize("other", [{"language": "bash"}, {"args": ["a"]}, {"filename": "a.py"}], ids=str)
def test_state_is_refused_where_none_could_be_kept(box, other):
    for run in box.run, shutfast.run:
        with pytest.raises(InvalidRequestError, match=f"`stateful=True`.*`{next(iter(other))}`"):
            run("true", stateful=True, **other)


def test_a_download_limit_bounds_the_output_of_a_one_shot_run(sleeper):
    assert len(shutfast.run("print('x' * 1023)", download_limit="1K").stdout) == 1024
    with pytest.raises(TooLargeError, match=r"the code ran.*1024 bytes"):
        shutfast.run("print('x' * 1024)", download_limit="1K")
    pieces = []
    with pytest.raises(TooLargeError, match="download_limit"):
        shutfast.run(f"{sleeper} & yes", language="sh", on_stdout=pieces.append, download_limit="1M")
    assert len("".join(pieces)) <= 1 << 20
    sleeper.wait_for(0)


def test_a_sandboxs_timeout_and_variables_are_defaults_for_its_runs(either):
    with Sandbox(timeout=0.2, env={"A": "1", "B": "2"}) as box:
        assert box.run(command=["sleep", "20"]).outcome == "timeout"
        assert box.run("sleep 0.6; echo $A$B", language="sh", timeout="20s", env={"B": "3"}).stdout == "13\n"


def test_code_can_be_saved_under_a_name_and_imported(box):
    assert box.run("print(__file__)", filename="tool.py").stdout == "/workspace/tool.py\n"
    assert box.run("import tool").stdout == "/workspace/tool.py\n"


def test_code_has_the_callers_packages_and_draws_a_chart(box):
    result = box.run("import sys, matplotlib.pyplot as plt; print(sys.prefix); plt.plot([1, 2]);")
    assert (result.stdout, result.stderr) == (f"{sys.prefix}\n", "")
    assert base64.b64decode(result.results[0]["image/png"]).startswith(b"\x89PNG")


def test_the_callers_environment_is_read_only():
    code = "import os, pytest; print([os.access(pytest.__file__, mode) for mode in (os.R_OK, os.W_OK)])"
    assert shutfast.run(code).stdout == "[True, False]\n"


def test_the_callers_variables_stay_out(monkeypatch):
    secret = unique()
    monkeypatch.setenv("CANARY", secret)
    # A new policy, so that its server starts with the variable set.
    assert secret not in shutfast.run(command=["env"], pids=77).stdout
    assert secret in shutfast.run(command=["env"], pids=77, env={"CANARY": secret}).stdout


def test_a_host_file_is_read_only_when_granted(scratch):
    canary = scratch.canary('odd "name" \\ é\n/canary')
    assert not shutfast.run(command=["cat", canary.path]).ok
    assert shutfast.run(command=["cat", canary.path], read=[canary.path.parent]).stdout == canary.secret
    assert not shutfast.run(command=["rm", canary.path], read=[canary.path.parent]).ok
    assert shutfast.run(command=["rm", canary.path], write=[canary.path.parent]).ok
    assert not canary.path.exists()


def test_a_workspace_is_a_host_folder_that_outlasts_the_sandbox(workspace, monkeypatch):
    monkeypatch.chdir(workspace.parent)
    with Sandbox(workspace=workspace.name) as box:
        box.run("open('made', 'w').write('inside')", stateful=False)
    assert (workspace / "made").read_text() == "inside"


@pytest.mark.parametrize("waive", [[], ["network"]])
def test_the_network_is_off_unless_waived(scratch, waive):
    with listen("tcp", scratch.path) as listener:
        result = shutfast.run(f"import socket\n{listener.dial}", waive=waive)
        assert listener.was_reached() == result.ok == bool(waive)
    assert result.enforcement["waived"] == waive


def test_a_config_file_is_the_policy_and_options_narrow_it(scratch):
    config = scratch.file("etc/policy.toml", "[profiles.quick]\nlimits.timeout = '5s'\nenv.WHO = 'file'")
    code = "import os; print(os.environ['WHO'])"
    assert shutfast.run(code, config_file=config, profile="quick").stdout == "file\n"
    with pytest.raises(InvalidRequestError, match="above the 5s"):
        shutfast.run(code, config_file=config, profile="quick", timeout=6)


def test_results_and_errors_can_cross_processes():
    result = shutfast.run(command=["true"])
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(InvalidRequestError) as caught:
        shutfast.run("1", language="cobol")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/python/tour.py")
    assert "North    6,996.00" in printed
    assert "denied: nothing ran" in printed


def test_cpu_time_is_a_default_that_a_run_can_replace(either):
    spin = "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass"
    endless = "while True: pass"
    assert shutfast.run(endless, cpu_time=0.1).timeout_cause == "cpu_time"
    with Sandbox(cpu_time="100ms") as box:
        assert box.run(endless).timeout_cause == "cpu_time"
        result = box.run(spin, cpu_time=5)
    assert (result.ok, result.timeout_cause) == (True, None)
