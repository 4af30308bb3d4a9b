"""Whatever the server accepts it can read back, and a row that it cannot read fails alone."""

import base64
import json
import os
import random

import pytest

from compat.protocols import Neo
from support.command import printed
from support.host import wait_until
from support.server import one_user

pytestmark = one_user
ASK = {"extra_gate": {"default": "ask"}}
NOT_UTF8 = "CAST(x'ff00fe' AS TEXT)"
LONGEST = "36500d"
GENEROUS = f"""
    gate.sources = ["*"]
    limits = {{ timeout = "{LONGEST}", disk = "1T", output = "4G" }}
    [server]
    sandbox_ttl = "{LONGEST}"
    sandbox_idle = "{LONGEST}"
    approval_timeout = "{LONGEST}"
    result_retention = "{LONGEST}"
"""
TEXTS = ["", "a", " ", "é€\U0001f600", "\0", "a\r\nb", '"\\', "\u202e\ufeff", "null", '{"error"', "x" * 255]
LONG_TIMES = [
    LONGEST,
    "3650d",
    "3153599999999ms",
    "1h0.0004s",
    "61.0005m",
    3600.0015,
    "1d 1ms",
    86400 * 36500,
]
TIMES = [*LONG_TIMES, "1ms", 0.0006, "120s", "121s", 0.1 + 0.2]
LIMITS = {
    "timeout": TIMES,
    "cpu_time": [None, 30, "1m 0.5s"],
    "memory": ["1G", "0.999G", 2**30 - 1, "100.5 MiB", 123456789.5],
    "pids": [256, "2_0", 64.0],
    "disk": ["1T", 2**40 - 1, "1.1M", "1048577B"],
    "output": [1, "4G", 2**32 - 1, "0.3K"],
    "cpus": [None, 0.07, 1.0005, 0.1 + 0.2, "1"],
}


class Requests:
    """Random requests over every field, with the values that are least likely to read back."""

    def __init__(self) -> None:
        self.random = random.Random(os.environ.get("SHUTFAST_TEST_SEED", "1"))

    def some(self, choices: dict[str, list]) -> dict:
        return {
            key: self.random.choice(values) for key, values in choices.items() if self.random.random() < 0.4
        }

    def sandbox_fields(self) -> dict[str, list]:
        return {
            "profile": ["default", None],
            "limits": [self.some(LIMITS)],
            "ttl": LONG_TIMES,
            "idle": TIMES,
            "snapshot": [None],
            "on_expiry": ["remove", "pause"],
            "resume_on_use": [True, False],
            "network": [{}, {"allow": []}, {"deny": ["::/0", "*.example.com"], "except": ["10.1.2.3"]}],
            "image": [None],
        }

    def run_fields(self, limits: dict[str, list]) -> dict[str, list]:
        text = self.random.choice(TEXTS)
        encoded = base64.b64encode(self.random.randbytes(9)).decode()
        return {
            "source": TEXTS,
            "stateful": [True, False, None],
            "cwd": [".", "/tmp"],
            "stdin": [*TEXTS, "y" * 70_000],
            "stdin_base64": [encoded, None, None],
            "open_stdin": [True, False, None],
            "merge_stderr": [True, False],
            "name": TEXTS,
            "terminal": [{}, {"rows": 65535, "columns": 1}, None],
            "paced": [True, False],
            "env": [{}, {"NAME": text}],
            "files": [
                [],
                [{"path": "é", "content": text}, {"path": "b", "content_base64": encoded, "mode": "0"}],
            ],
            "limits": [self.some(limits)],
            "profile": ["default"],
            "image": [None],
            "stream": [False, None],
            "background": [True, True, False],
        }

    def works(self) -> list[dict]:
        text = self.random.choice(TEXTS)
        cell = {"interpreter": "other", "interpreter_cwd": "/tmp", "detailed_results": True, "keep_env": True}
        return [
            {"command": ["true", text]},
            {"code": f"#{text!r}"} | cell,
            {"code": f"#{text!r}"},
            {"code": "true", "language": "sh", "args": [text], "filename": "é.sh"},
            {"code": "x=$1", "language": "bash", "args": [text], "shell": "main"},
            {"message": f"{text}\n```sh\ntrue\n```\n```\nskipped\n```", "source": text},
        ]

    def run(self, is_persistent: bool) -> dict:
        limits = {key: LIMITS[key] for key in ("timeout", "output")} if is_persistent else LIMITS
        return self.some(self.run_fields(limits)) | self.random.choice(self.works())


def complaints(server):
    return [line for line in server.log() if line["level"] == "ERROR"]


def test_the_generated_requests_cover_every_field(server):
    schemas = server.anonymous.get("/openapi.json").ok()["components"]["schemas"]
    requests = Requests()
    run_fields = set(requests.run_fields(LIMITS)).union(ASK, *requests.works())
    assert run_fields == set(schemas["RunRequest"]["properties"])
    assert set(requests.sandbox_fields()) == set(schemas["NewSandbox"]["properties"])
    assert set(LIMITS) == set(schemas["LimitChanges"]["properties"])


def test_every_accepted_request_is_stored_listed_and_read_after_a_restart(own_server):
    api = own_server.start(GENEROUS).client("acme")
    approver = own_server.client("acme", "--role", "approve")
    requests = Requests()
    boxes = [api.sandbox()]
    snapshot = boxes[0].snapshot()
    for _ in range(15):
        reply = api.post("/v1/sandboxes", requests.some(requests.sandbox_fields()))
        if reply.status == 201:
            boxes.append(api.attach(reply.json["id"]))
    routes = ["/v1/approvals?status=all"]
    runs = []
    for number in range(200):
        runner = requests.random.choice([api.fresh, boxes[0], requests.random.choice(boxes)])
        fields = requests.run(is_persistent=runner.route != "/v1")
        reply = runner.submit(**fields, **(ASK if number % 2 else {}))
        assert reply.status != 500, (fields, reply)
        if reply.status < 300:
            runs.append(reply.json["id"])
            if "approval" in reply.json:
                routes.append(f"/v1/approvals/{reply.json['approval']['id']}")
            else:
                api.cancel(reply.json["id"])
    assert (len(boxes) > 5, len(routes) > 30, len(runs) > 80) == (True, True, True), "too few were accepted"

    def read_everything():
        sandboxes = own_server.again(api).get("/v1/sandboxes").ok()["sandboxes"]
        stored = "limits", "expires_at", "on_expiry", "resume_on_use", "network"
        return {
            "sandboxes": {each["id"]: [each.get(key) for key in stored] for each in sandboxes},
            "snapshots": own_server.again(api).get("/v1/snapshots").ok()["snapshots"],
            "runs": [own_server.again(api).get(f"/v1/runs/{run}").ok() for run in runs],
            "approvals": [own_server.again(approver).get(route).ok() for route in routes],
        }

    before = read_everything()
    assert (len(before["sandboxes"]), before["snapshots"]) == (len(boxes), [snapshot])
    assert len(before["approvals"][0]["approvals"]) == len(routes) - 1
    assert complaints(own_server) == []
    own_server.restart()
    assert read_everything() == before
    assert own_server.command("approvals", "list", "--json").output.count("\n") == len(routes) - 1
    assert own_server.command("audit", "verify").status == 0
    assert complaints(own_server) == []


def test_a_background_run_that_the_gate_asks_about_is_an_ordinary_approval(own_server):
    api = own_server.start().client()
    approver = own_server.client(api.tenant, "--role", "approve")
    pending = api.sandbox().submit(command=["true"], background=True, extra_gate={"ask": ["true"]}).ok(202)
    assert len(approver.get("/v1/approvals").ok()["approvals"]) == 1
    own_server.restart()
    own_server.again(approver).post(f"/v1/approvals/{pending['approval']['id']}/approve").ok()
    assert printed(own_server.again(api).wait(pending["id"])) == ""


def damage(server, table, change, key, column="id"):
    server.stop()
    server.sql(f"UPDATE {table} SET {change} WHERE {column} = '{key}'")
    server.start()


def wait_for_one_complaint(server, table):
    wait_until(lambda: complaints(server), "the row is logged")
    assert [line.get("table") for line in complaints(server)] == [table]


@pytest.mark.parametrize(
    "change", ["question = '{}'", "request = '{'", "status = 'odd'", f"token = {NOT_UTF8}"]
)
def test_an_unreadable_approval_is_voided_and_the_others_go_on(own_server, change):
    api = own_server.start().client()
    bad, good = (api.fresh.submit(command=["echo", "ran"], **ASK).ok(202) for _ in range(2))
    damage(own_server, "approvals", change, bad["approval"]["id"])
    api = own_server.again(api)
    listed = own_server.command("approvals", "list", "--json").output.splitlines()
    assert [json.loads(line)["run"] for line in listed] == [good["id"]]
    assert [each["run"] for each in own_server.admin.get("/v1/approvals").ok()["approvals"]] == [good["id"]]
    own_server.admin.post(f"/v1/approvals/{good['approval']['id']}/approve").ok()
    assert printed(api.wait(good["id"])) == "ran"
    wait_until(lambda: own_server.details("approval_voided"), "it is voided")
    assert "cannot be read" in api.get(f"/v1/runs/{bad['id']}").refusal("denied")
    wait_for_one_complaint(own_server, "approvals")


@pytest.mark.parametrize(
    "change", ["limits = '{\"disk\": 0}'", "label = ''", "idle_ms = -1", f"id = {NOT_UTF8}"]
)
def test_an_unreadable_sandbox_keeps_its_workspace(own_server, change):
    api = own_server.start().client()
    bad, good = api.sandbox(), api.sandbox()
    bad.put("precious", b"kept").ok()
    damage(own_server, "sandboxes", change, bad.id)
    api = own_server.again(api)
    assert api.sandbox_ids() == [good.id]
    assert printed(api.attach(good.id).sh("echo ran")) == "ran"
    api.get(bad.route).refusal("not_found" if change.startswith("id =") else "internal")
    own_server.client().get(bad.route).refusal("not_found")
    wait_for_one_complaint(own_server, "sandboxes")
    damage(
        own_server,
        "sandboxes",
        f"id = '{bad.id}', limits = '{{}}', label = 'null', idle_ms = 9999",
        1,
        "rowid",
    )
    assert own_server.again(api).attach(bad.id).get("precious").content == b"kept"


def test_an_unreadable_snapshot_keeps_its_file(own_server):
    api = own_server.start().client()
    bad, good = (api.sandbox().snapshot() for _ in range(2))
    damage(own_server, "snapshots", f"sandbox = {NOT_UTF8}", bad["id"])
    api = own_server.again(api)
    assert api.get("/v1/snapshots").ok()["snapshots"] == [good]
    api.sandbox(snapshot=good["id"])
    api.post("/v1/sandboxes", {"snapshot": bad["id"]}).refusal("internal")
    assert len(own_server.holds("layer_*")) == 2
    wait_for_one_complaint(own_server, "snapshots")


@pytest.mark.parametrize(
    "change", ["answer = '{'", "answer = '{\"error\": 1}'", f"ended = NULL, tenant = {NOT_UTF8}"]
)
def test_an_unreadable_run_fails_alone(own_server, change):
    api = own_server.start().client()
    bad, good = api.fresh.sh("true"), api.fresh.sh("true")
    damage(own_server, "runs", change, bad["id"])
    api = own_server.again(api)
    api.get(f"/v1/runs/{bad['id']}").refusal("not_found" if "tenant" in change else "internal")
    assert api.get(f"/v1/runs/{good['id']}").ok() == good
    wait_for_one_complaint(own_server, "runs")


@pytest.mark.parametrize("change", ["role = 'odd'", "sources = '['"])
def test_an_unreadable_token_grants_nothing(own_server, change):
    bad, good = own_server.start().client("bad"), own_server.client("good")
    damage(own_server, "tokens", change, "bad", "tenant")
    own_server.again(bad).get("/v1/runtime").refusal("unauthorized")
    assert printed(own_server.again(good).fresh.sh("echo ran")) == "ran"
    listed = own_server.command("token", "list", "--json")
    assert [json.loads(line)["tenant"] for line in listed.stdout.splitlines()] == ["good"]
    assert "cannot be read" in listed.stderr
    wait_for_one_complaint(own_server, "tokens")


@pytest.mark.parametrize("column", ["details", "event", "hash"])
def test_an_unreadable_audit_entry_is_shown_and_breaks_only_the_chain(own_server, column):
    own_server.start().stop()
    last = own_server.audit()[-1]["seq"]
    own_server.sql("DROP TRIGGER audit_is_never_changed")
    damage(own_server, "audit", f"{column} = {NOT_UTF8}", last, "seq")
    assert printed(own_server.client().fresh.sh("echo ran")) == "ran"
    numbers = [entry["seq"] for entry in own_server.admin.get("/v1/audit").ok()["entries"]]
    assert numbers[: last + 1] == list(range(1, last + 2))
    verified = own_server.command("audit", "verify")
    assert (verified.status, verified.stdout) == (1, f"broken: entry {last} was changed\n")
    wait_for_one_complaint(own_server, "audit")


def test_an_unreadable_history_entry_or_setting_fails_alone(own_server):
    session = Neo(own_server.start().client())
    session.sh("echo bad")
    session.sh("echo good")
    own_server.sql(f"UPDATE settings SET value = {NOT_UTF8}")
    damage(own_server, "history", "entry = '{'", 1, "number")
    session.client = own_server.again(session.client)
    entries = session.call("GET", f"{session.route}/history").ok()["entries"]
    assert [entry["code"] for entry in entries] == ["echo good"]
    wait_for_one_complaint(own_server, "history")
