"""A run's request and result, in a fresh sandbox and in a persistent one."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import ending, printed
from support.host import peak_resident_bytes, wait_until
from support.server import one_user


def test_a_result_has_both_streams_the_status_and_what_held_it(api, runner):
    result = runner.sh("echo out; echo err >&2; exit 3")
    assert ending(result) == ("exited", 3)
    assert (result["stdout"], result["stderr"], result["truncated"]) == ("out\n", "err\n", False)
    assert result["id"].startswith("run_")
    assert result["enforcement"]["isolation"] == "full"
    assert not result.get("state_lost")
    assert api.get(f"/v1/runs/{result['id']}").ok() == result


@one_user
def test_a_signal_and_a_missing_program_are_results(runner):
    assert ending(runner.sh("kill -s KILL $$")) == ("signaled", 137)
    assert runner.run(command=["no-such-program"])["exit_code"] == 127


@one_user
def test_code_is_python_unless_it_says_otherwise(runner):
    assert printed(runner.python("print(6 * 7)")) == "42"
    assert printed(runner.python("import sys; print(sys.argv[1:])", args=["a b"])) == "['a b']"
    assert printed(runner.run(code='echo "$1"', language="bash", args=["a b"])) == "a b"


@one_user
def test_input_arrives_whole_and_is_empty_by_default(runner):
    assert printed(runner.run(command=["cat"])) == ""
    assert printed(runner.run(command=["wc", "-c"], stdin="x" * 3_000_000)) == "3000000"
    assert printed(runner.run(command=["true"], stdin="x" * 3_000_000)) == ""
    assert printed(runner.python("print(input())", stdin="typed\n")) == "typed"
    raw = base64.b64encode(bytes(range(256))).decode()
    assert runner.run(command=["cat"], stdin_base64=raw)["stdout_base64"] == raw


@one_user
def test_variables_last_for_one_run(runner):
    show = "import os; print(os.environ.get('MINE'))"
    assert printed(runner.sh("echo $MINE", env={"MINE": "a b"})) == "a b"
    assert printed(runner.sh("echo $MINE")) == ""
    assert printed(runner.python(show, env={"MINE": "a b"})) == "a b"
    assert printed(runner.python(show)) == "None"


def test_files_are_written_first(runner):
    files = [
        {"path": "bin/tool", "content": "#!/bin/sh\nod -An -tx1 /tmp/raw\n", "mode": "755"},
        {"path": "/tmp/raw", "content_base64": "AP8="},
    ]
    assert printed(runner.run(command=["bin/tool"], files=files)) == "00 ff"


@one_user
def test_a_file_that_cannot_be_written_stops_the_run(box):
    box.submit(command=["touch", "ran"], files=[{"path": "/usr/x", "content": ""}]).refusal("denied")
    assert box.names() == []


@one_user
def test_five_megabytes_of_code_or_file_work(runner):
    filler = "x" * 5_000_000
    assert printed(runner.run(code=f"print(len('{filler}'))")) == "5000000"
    assert printed(runner.sh("wc -c < big", files=[{"path": "big", "content": filler}])) == "5000000"


def test_a_timeout_keeps_the_output_and_leaves_no_survivor(runner, sleeper):
    result = runner.sh(f"echo before; setsid {sleeper} & {sleeper}", limits={"timeout": "1500ms"})
    assert (result["outcome"], result["stdout"]) == ("timeout", "before\n")
    sleeper.wait_for(0)


def test_a_child_left_behind_does_not_hold_up_the_answer(runner, sleeper):
    assert printed(runner.sh(f"{sleeper} & echo done")) == "done"


def test_a_fresh_sandbox_leaves_no_process(api, sleeper):
    assert printed(api.fresh.sh(f"setsid {sleeper} & sleep 0.1; kill -0 $! && echo alive")) == "alive"
    sleeper.wait_for(0)


@one_user
def test_a_flood_of_output_is_capped_in_flat_memory(own_server):
    api = own_server.start().client()
    for runner in api.fresh, api.sandbox():
        result = runner.sh("yes | head -c 200000000", limits={"output": "1M"})
        assert result["truncated"]
        assert 0 < len(result["stdout"]) <= 1 << 20
    assert peak_resident_bytes(own_server.process.pid) < 100 << 20


def test_runs_at_one_time_keep_their_own_output(runner):
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda number: runner.sh(f"cat; echo {number}", stdin="n"), range(24)))
    assert [printed(result) for result in results] == [f"n{number}" for number in range(24)]


@one_user
def test_a_result_is_kept_for_its_retention(own_server):
    api = own_server.start('server = { result_retention = "1h" }').client()
    route = f"/v1/runs/{api.fresh.sh('true')['id']}"
    api.get(route).ok()
    own_server.reload('server = { result_retention = "1s" }').ok(204)
    wait_until(lambda: api.get(route).status != 200, "the result has gone")
    api.get(route).refusal("not_found")


@one_user
def test_a_tenants_oldest_results_make_room(own_server):
    server = own_server.start('server = { result_storage = "1M" }')
    api, other = server.client(), server.client()
    theirs = other.fresh.sh("true")["id"]
    routes = [f"/v1/runs/{api.fresh.sh('yes many | head -c 300000')['id']}" for _ in range(5)]
    wait_until(lambda: api.get(routes[0]).status == 404, "the oldest result has gone")
    api.get(routes[-1]).ok()
    other.get(f"/v1/runs/{theirs}").ok()


@one_user
@pytest.mark.parametrize("wait", ["soon", "-1s", "6m"])
def test_a_wait_has_bounds(api, wait):
    route = f"/v1/runs/{api.fresh.sh('true')['id']}"
    api.get(route, wait=wait).refusal("invalid_request")
    api.get(route, wait="5m").ok()


@one_user
def test_a_run_can_name_its_folder_and_its_file(runner):
    files = [{"path": "src/data", "content": ""}]
    assert printed(runner.python("import os; print(os.listdir())", cwd="src", files=files)) == "['data']"
    assert printed(runner.python("import os; print(os.getcwd())")) == "/workspace"
    assert "`cwd`" in runner.submit(command=["true"], cwd="absent").refusal("invalid_request")
    assert printed(runner.python("print(__file__)", filename="a/b.py")) == "/workspace/a/b.py"


@one_user
def test_errors_can_be_merged_into_the_output(runner):
    result = runner.sh("echo 1; echo 2 >&2; echo 3", merge_stderr=True)
    assert (result["stdout"], result["stderr"]) == ("1\n2\n3\n", "")


@one_user
def test_python_can_leave_the_interpreter_alone(box):
    box.python("x = 1")
    assert "NameError" in box.python("x", stateful=False)["stderr"]
    assert printed(box.python("print(x)")) == "1"


@one_user
def test_a_large_result_is_whole_however_it_is_fetched(api):
    fields = {"command": ["head", "-c", "2000000", "/dev/zero"]}
    result = api.fresh.run(**fields)
    assert result["stdout"] == "\0" * 2_000_000
    assert api.wait(result["id"]) == result
    with api.fresh.stream(**fields) as events:
        assert list(events)[-1][1]["stdout"] == result["stdout"]
