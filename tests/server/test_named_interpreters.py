"""Several interpreters in one sandbox, and a cell's detailed results."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.host import wait_until
from support.needs import need_program

MAIN = "application/vnd.shutfast.main"
ERROR = "application/vnd.shutfast.error+json"
BUSY = "import os, time\nopen('begun', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"


def names(box):
    return [(each["name"], each["runs"]) for each in box.call("GET", "/interpreters").ok()["interpreters"]]


def test_each_interpreter_has_its_own_variables_and_folder(box):
    box.python("import os; os.makedirs('a/b'); x = 0")
    box.python("import os; x = 1", interpreter="one", interpreter_cwd="a")
    box.python("import os; x = 2; os.chdir('b')", interpreter="two", interpreter_cwd="a")
    show = "print(x, os.getcwd())"
    assert box.python(show)["stdout"] == "0 /workspace\n"
    assert box.python(show, interpreter="one")["stdout"] == "1 /workspace/a\n"
    assert box.python(show, interpreter="two", interpreter_cwd="a")["stdout"] == "2 /workspace/a/b\n"
    assert names(box) == [("default", 2), ("one", 2), ("two", 2)]


def test_a_busy_interpreter_holds_up_no_other(box):
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(box.python, BUSY, interpreter="busy")
        wait_until(lambda: "begun" in box.names(), "the cell has begun")
        box.python("open('go', 'w').close()")
        assert busy.result()["exit_code"] == 0


def test_ending_an_interpreter_ends_its_run_and_no_other_state(server, box):
    box.python("x = 'kept'")
    box.python("x = 'lost'", interpreter="busy")
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(box.python, BUSY, interpreter="busy")
        wait_until(lambda: "begun" in box.names(), "the cell has begun")
        assert box.call("DELETE", "/interpreters/busy").status == 204
        assert (busy.result()["outcome"], busy.result()["state_lost"]) == ("signaled", True)
    assert names(box) == [("default", 1)]
    again = box.python("print('x' in dir())", interpreter="busy")
    assert (again["stdout"], again["state_lost"]) == ("False\n", False)
    assert box.python("print(x)")["stdout"] == "kept\n"
    assert {"sandbox": box.id, "interpreter": "busy"} in server.details("interpreter_ended")


def test_every_named_interpreter_says_that_a_rollback_took_its_state(box):
    for name in "one", "two":
        box.python("x = 1", interpreter=name)
    box.rollback(box.snapshot()["id"]).ok()
    lost = [box.python("pass", interpreter=name)["state_lost"] for name in ("one", "two", "two")]
    assert lost == [True, True, False]


def test_javascript_keeps_its_state_until_a_timeout_kills_it(box):
    need_program("node")
    fields = {"language": "javascript", "interpreter": "js"}
    box.run(code="let x = 1", **fields)
    assert box.run(code="x + 1", **fields)["results"] == [{"text/plain": "2"}]
    stuck = box.run(code="while (true);", limits={"timeout": "200ms"}, **fields)
    assert (stuck["outcome"], stuck["state_lost"]) == ("timeout", True)
    wait_until(lambda: "node" not in str(box.processes()), "node has ended")
    assert "x is not defined" in box.run(code="x", **fields)["stderr"]


def test_javascript_that_keeps_its_state_cannot_pass_cpu_time(box):
    need_program("node")
    fields = {"language": "javascript", "interpreter": "js"}
    assert box.run(code="1", **fields)["results"] == [{"text/plain": "1"}]
    spun = box.run(code="while (true);", limits={"cpu_time": "100ms"}, **fields)
    if spun["enforcement"]["backend"] == "landlock":
        assert "nothing ran" in spun["stderr"]
    else:
        assert spun["timeout_cause"] == "cpu_time"


@pytest.mark.parametrize("name", ["", "a/b", "..", "n" * 65])
def test_a_bad_name_is_refused(box, name):
    assert "not an interpreter's name" in box.submit(code="1", interpreter=name).refusal("invalid_request")


def test_only_a_cell_can_name_an_interpreter(api, box):
    for reply in box.submit(command=["true"], interpreter="a"), api.fresh.submit(code="1", interpreter="a"):
        assert "persistent sandbox" in reply.refusal("invalid_request")


def test_detailed_results_mark_the_last_value_and_hold_the_exception(box):
    shown, last = box.python("display(1); {'a': [float('nan')]}", detailed_results=True)["results"]
    assert shown == {"text/plain": "1"}
    assert (last[MAIN], json.loads(last["application/json"])) == ("true", {"a": [None]})

    failed = box.python("raise KeyboardInterrupt('a\\nb')", detailed_results=True)
    error = json.loads(failed["results"][0][ERROR])
    assert (failed["exit_code"], failed["stderr"]) == (1, "")
    assert (error["name"], error["value"]) == ("KeyboardInterrupt", "a\nb")
    assert error["traceback"].startswith("Traceback")
    assert box.python("[1]")["results"] == [{"text/plain": "[1]"}]
