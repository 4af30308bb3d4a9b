"""DB-GPT's sandbox routes. It ships no client for them."""

import ast
import base64
import subprocess
import sys
from pathlib import Path

import pytest

from compat.protocols import DbGpt
from support import REPOSITORY
from support.files import unique
from support.server import one_user


class Task:
    def __init__(self, api, user_id="ann", task_id="1"):
        self.api, self.pair, self.id = api, {"user_id": user_id, "task_id": task_id}, f"{user_id}_{task_id}"

    def post(self, route, **fields):
        return self.api.post(f"/dbgpt/api/{route}", {"session_id": self.id, **self.pair, **fields})

    def connect(self, image="python"):
        return self.post("connect", image_type=image)

    def execute(self, code):
        return self.post("execute", code_type="python", code_content=code).ok()


@pytest.fixture
def task(api):
    task = Task(api)
    assert task.connect().ok()["status"] == "success"
    return task


def test_dbgpts_csv_job_leaves_no_marker_on_the_host(api):
    task, marker = Task(api), Path("/tmp", unique("marker"))
    before = [api.get("/dbgpt/api/health").ok(), task.connect().ok()]
    task.execute(r"open('sales.csv', 'w').write('units\n2\n40\n')")
    ran = task.execute(
        f"import csv; open('{marker}', 'w').write('here')\n"
        "print(sum(int(row['units']) for row in csv.DictReader(open('sales.csv'))))"
    )
    assert (ran["status"], ran["output"], ran["error"]) == ("success", "42\n", "")
    assert base64.b64decode(task.post("get_file", file_name=str(marker)).ok()["output"]["output"]) == b"here"
    assert not marker.exists()
    for reply in *before, ran, task.post("status").ok():
        assert (reply["enforcement"]["backend"], reply["enforcement"]["isolation"]) == ("native", "full")


def test_each_execute_is_a_new_process(task):
    assert task.execute("kept = 1")["status"] == "success"
    failed = task.execute("print('before'); kept")
    assert (failed["status"], failed["output"], failed["exit_code"]) == ("error", "before\n", 1)
    assert "NameError" in failed["error"]


def test_a_limit_has_its_own_status(own_server):
    api = own_server.start('limits = { memory = "64M" }').client()
    task = Task(api)
    task.connect().ok()
    assert task.execute("import time; a = b'x' * (256 << 20); time.sleep(9)")["status"] == "resource_limit"
    own_server.reload('limits = { timeout = "300ms" }').ok(204)
    late = task.execute("import time; time.sleep(30)")
    assert late["status"] == "timeout"
    assert "time limit" in late["error"]


@one_user
def test_a_session_is_listed_described_and_destroyed(api, task):
    assert api.get("/dbgpt/api/sessions").ok() == {"sessions": [task.id]}
    assert ast.literal_eval(task.post("status").ok()["output"])["status"] == "running"
    assert task.post("disconnect").ok()["status"] == "success"
    assert api.sandbox_ids() == []
    for route in "status", "disconnect":
        reply = task.post(route)
        assert (reply.status, DbGpt.refusal(reply)[0]) == (200, "not_found")


@one_user
def test_every_listed_method_is_served(api):
    methods = api.get("/dbgpt/api/methods").ok()["methods"]
    statuses = {
        (each["method"], api.call(each["method"], "/dbgpt" + each["path"]).status) for each in methods
    }
    assert statuses == {("GET", 200), ("POST", 422)}


@one_user
def test_pairs_with_the_same_session_id_do_not_meet(api):
    first, second = Task(api, "a_b", "c"), Task(api, "a", "b_c")
    assert first.connect().ok()["status"] == "success"
    for reply in second.connect(), second.post("configure", config_info={}), second.post("disconnect"):
        assert DbGpt.refusal(reply)[0] == "conflict"
    assert DbGpt.refusal(first.connect("javascript"))[0] == "conflict"
    assert first.connect("python-vnc").ok()["status"] == "success"


@one_user
def test_dependencies_are_refused_by_name(task):
    assert task.post("configure", config_info={"dependencies": []}).ok()["status"] == "success"
    reply = task.post("configure", config_info={"dependencies": ["seaborn"]})
    assert reply.status == 200
    assert "`seaborn` was not installed" in DbGpt.refusal(reply)[1]


@one_user
def test_get_file_reports_a_missing_file_inside_and_a_huge_one_outside(task):
    missing = task.post("get_file", file_name="absent").ok()
    assert (missing["status"], missing["output"]["status"]) == ("success", "error")
    task.execute("open('huge', 'w').truncate((16 << 20) + 1)")
    assert DbGpt.refusal(task.post("get_file", file_name="huge"))[0] == "too_large"


@one_user
def test_a_bad_request_names_its_fault(api, task):
    [fault] = api.post("/dbgpt/api/execute", {"session_id": task.id, "code_type": ""}).ok(422)["detail"]
    assert "code_content" in fault["msg"]
    assert "choose one of python" in DbGpt.refusal(Task(api, "bob").connect("ubuntu:latest"))[1]
    assert DbGpt.refusal(Task(api, "x" * 2000).connect())[0] == "too_large"
    assert "no desktop" in DbGpt.refusal(task.post("manual", action="open"))[1]


@one_user
def test_the_dbgpt_routes_example(api):
    example = REPOSITORY / "examples/dbgpt-routes/sum_sales.py"
    env = {"SHUTFAST_URL": api.url, "SHUTFAST_TOKEN": api.token}
    printed = subprocess.check_output([sys.executable, example], env=env, text=True)
    assert "North" in printed
    assert printed.endswith("marker on the host: False\n")
