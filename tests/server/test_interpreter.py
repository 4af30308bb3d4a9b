"""The Python interpreter that a persistent sandbox keeps."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import ending, printed
from support.host import wait_until
from support.server import one_user


def values(result):
    printed(result)
    return [value["text/plain"] for value in result["results"]]


def test_variables_imports_and_the_working_folder_carry_over(api, box):
    printed(box.python("import os\ndef double(n): return 2 * n\nn = 21\nos.chdir('/tmp')"))
    assert printed(box.python("print(double(n), os.getcwd(), __name__)")) == "42 /tmp __main__"
    assert printed(box.sh("pwd")) == "/workspace"
    assert "NameError" in api.sandbox().python("n")["stderr"]


@one_user
def test_code_with_arguments_or_in_the_background_is_a_script(api, box):
    box.python("n = 1")
    assert "NameError" in box.python("n", args=["x"])["stderr"]
    assert "NameError" in api.wait(box.submit(code="n", background=True).ok(202)["id"])["stderr"]
    assert values(box.python("n")) == ["1"]


@one_user
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1\n6 * 7", ["42"]),
        ("'text'", ["'text'"]),
        ("6 * 7;", []),
        ("None", []),
        ("n = 1", []),
        ("# nothing", []),
        ("display(1); display('a')\n3", ["1", "'a'", "3"]),
        ("import asyncio\nawait asyncio.sleep(0.01, 42)", ["42"]),
        ("import asyncio\nasyncio.run(asyncio.sleep(0.01, 42))", ["42"]),
        ("import pickle\nclass Mine: n = 42\npickle.loads(pickle.dumps(Mine())).n", ["42"]),
    ],
)
def test_the_last_value_is_in_the_results(box, source, expected):
    result = box.python(source)
    assert (values(result), result["stdout"]) == (expected, "")


@one_user
def test_a_value_offers_its_other_forms(box):
    source = """
        class Rich:
            def __repr__(self): return "rich"
            def _repr_html_(self): return "<b>rich</b>"
            def _repr_png_(self): return b"\\x89PNG"
        Rich()
    """
    expected = {"text/plain": "rich", "text/html": "<b>rich</b>", "image/png": "iVBORw=="}
    assert box.python(source)["results"] == [expected]


@one_user
def test_results_are_bounded_by_the_output_limit(box):
    result = box.python("for _ in range(50): display('x' * 100_000)", limits={"output": "256K"})
    assert result["truncated"]
    assert len(str(result["results"])) < 300_000


@one_user
def test_an_exception_gives_a_traceback_and_keeps_the_variables(box):
    box.python("def divide(n):\n    return n / 0")
    result = box.python("kept = 42\nprint('before')\ndivide(kept)")
    assert (ending(result), result["stdout"]) == (("exited", 1), "before\n")
    for expected in "Traceback", "divide(kept)", "return n / 0", "ZeroDivisionError":
        assert expected in result["stderr"]
    assert result["stderr"].count('  File "') == 2
    assert "SyntaxError" in box.python("def (")["stderr"]
    assert ending(box.python("raise SystemExit(3)")) == ("exited", 3)
    assert "EOFError" in box.python("input()")["stderr"]
    assert values(box.python("kept")) == ["42"]


def test_output_from_children_and_c_code_is_captured(box):
    source = """
        import ctypes, os, subprocess
        print("python")
        subprocess.run("echo child; echo child-error >&2", shell=True)
        os.write(1, b"descriptor\\n")
        ctypes.CDLL(None).puts(b"c");
    """
    result = box.python(source)
    assert (printed(result).split(), result["stderr"]) == (
        ["python", "child", "descriptor", "c"],
        "child-error\n",
    )
    assert box.python("pass")["stdout"] == ""


@one_user
def test_workspace_modules_and_multiprocessing_work(box):
    box.put("json.py", b"raise SystemExit('the interpreter imported a workspace file')").ok()
    box.put("mine.py", b"n = 3").ok()
    source = """
        import mine, multiprocessing
        def square(n): return n * n
        with multiprocessing.get_context("fork").Pool(2) as pool:
            squares = pool.map(square, range(mine.n))
        squares
    """
    assert values(box.python(source)) == ["[0, 1, 4]"]


@one_user
def test_runs_take_turns(box):
    box.python("import time; count = 0")
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(box.python, ["n = count; time.sleep(0.02); count = n + 1; count"] * 6))
    assert sorted(value for result in results for value in values(result)) == list("123456")


@one_user
@pytest.mark.parametrize("wait", ["while True: pass", "time.sleep(50)", "await asyncio.sleep(50)"])
def test_a_timeout_interrupts_and_keeps_the_variables(box, wait):
    box.python("import asyncio, time; kept = 42")
    result = box.python(f"print('before')\n{wait}", limits={"timeout": "1s"})
    assert (result["outcome"], result["stdout"]) == ("timeout", "before\n")
    assert not result.get("state_lost")
    assert values(box.python("kept")) == ["42"]


def test_a_cancel_ends_that_runs_children_and_keeps_the_rest(api, box, sleeper):
    doomed = type(sleeper)()
    box.python(f"import subprocess, time; earlier = subprocess.Popen({sleeper.argv})")
    with box.stream(
        code=f"subprocess.Popen({doomed.argv}, start_new_session=True); time.sleep(50)"
    ) as events:
        doomed.wait_for(1)
        result = api.cancel(next(events)[1]["id"])
    assert result["outcome"] == "cancelled"
    assert "KeyboardInterrupt" in result["stderr"]
    doomed.wait_for(0)
    assert values(box.python("earlier.poll() is None")) == ["True"]
    assert len(sleeper.pids()) == 1


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(50)", "timeout"),
        ("os._exit(3)", "exited"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signaled"),
    ],
    ids=["deaf", "exit", "killed"],
)
def test_a_lost_interpreter_is_reported_and_replaced(box, source, outcome):
    box.python("import os, signal, time; lost = open('/tmp/kept', 'w').write('kept')")
    result = box.python(source, limits={"timeout": "1s" if outcome == "timeout" else "60s"})
    assert (result["outcome"], result.get("state_lost")) == (outcome, True)
    assert printed(box.python("print('lost' in globals(), open('/tmp/kept').read())")) == "False kept"


@one_user
def test_an_interpreter_that_died_between_runs_is_reported(box):
    (pid,) = values(box.python("import os; os.getpid()"))
    box.call("DELETE", f"/processes/{pid}").ok(204)
    wait_until(lambda: int(pid) not in [entry["pid"] for entry in box.processes()], "it has gone")
    result = box.python("'os' in globals()")
    assert (values(result), result.get("state_lost")) == (["False"], True)


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_run_is_not_given_to_an_interpreter_that_is_still_dying(box, signal):
    # Freeing this takes longer than the next request does to arrive.
    pid = printed(box.python("import os; held = b'x' * (400 << 20); print(os.getpid())"))
    box.sh(f"kill -{signal} {pid}")
    result = box.python("'held' in dir()")
    assert (values(result), result["state_lost"]) == (["False"], True)


def test_frames_come_as_html_and_charts_as_png(own_server, venv_python):
    box = own_server.start(f'python = {{ interpreter = "{venv_python}" }}').client().sandbox()
    box.put("data.csv", b"n\n1\n42\n").ok()
    result = box.python("import pandas; frame = pandas.read_csv('data.csv'); frame")
    assert "42" in values(result)[0]
    assert "<table" in result["results"][0]["text/html"]

    def charts(source):
        result = box.python(source)
        assert (printed(result), result["stderr"]) == ("", "")
        return [
            base64.b64decode(value["image/png"])[:4] for value in result["results"] if "image/png" in value
        ]

    assert charts("import matplotlib.pyplot as plt; plt.plot(frame.n); plt.show()") == [b"\x89PNG"]
    assert charts("frame.plot(); plt.figure(); plt.plot([1]);") == [b"\x89PNG"] * 2
    assert charts("pass") == []
