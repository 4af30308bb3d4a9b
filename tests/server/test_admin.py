"""An operator finds, reads and ends any tenant's runs and sandboxes, through the API and the command line."""

import json
import os
import signal
from datetime import UTC, datetime, timedelta

import pytest

from support.files import unique
from support.history import fill
from support.host import wait_until
from support.server import one_user

BUSY = """
import itertools
held = b"x" * (64 << 20)
open("data", "wb").write(b"x" * (4 << 20))
print("busy", flush=True)
for _ in itertools.count(): pass
"""


def search(client, **query):
    return client.get("/v1/admin/runs", **query).ok()


def found(client, **query):
    return [run["id"] for run in search(client, **query)["runs"]]


def inspect(client, run):
    return client.get(f"/v1/admin/runs/{run}").ok()


def token_id(server, client):
    tokens = map(json.loads, server.command("token", "list", "--json").output.splitlines())
    return next(token["id"] for token in tokens if token["tenant"] == client.tenant)


@one_user
def test_runs_are_found_by_tenant_outcome_and_time(server, api, stranger):
    passed, failed = api.fresh.sh("true")["id"], api.fresh.sh("exit 3")["id"]
    late = api.fresh.sh("sleep 300", limits={"timeout": "50ms"})["id"]
    running = api.fresh.start("sleep 300")
    others = stranger.fresh.sh("true")["id"]
    own = {"client": server.admin, "tenant": api.tenant}
    assert found(**own) == [running, late, failed, passed]
    assert found(server.admin, limit=2) == [others, running]
    outcomes = {"succeeded": [passed], "Failed": [failed], "timeout": [late], "limit": [late], "error": []}
    for outcome, runs in (outcomes | {"running": [running], "exited": [failed, passed]}).items():
        assert found(**own, outcome=outcome) == runs
    middle = inspect(server.admin, running)["started_at"]
    assert (found(**own, since=middle), found(**own, until=middle)) == ([running], [late, failed, passed])
    assert (len(found(**own, since="1h")), found(**own, until="1h")) == (4, [])
    for name, value in ("outcome", "great"), ("since", "soon"), ("before", "x"), ("limit", 0):
        assert name in server.admin.get("/v1/admin/runs", **{name: value}).refusal("invalid_request")


@one_user
def test_pages_miss_and_repeat_nothing_while_runs_arrive(own_server):
    server = own_server.start("")
    fill(server, 300, hours=1)
    server.sql("UPDATE runs SET started = started / 600000 * 600000")
    api, everything, seen, query = server.client(), found(server.admin, limit=1000), [], {}
    while True:
        page = search(server.admin, limit=70, **query)
        seen += [run["id"] for run in page["runs"]]
        if not page["next"]:
            break
        api.fresh.sh("true")
        query = {"before": page["next"]}
    assert (seen, len(seen)) == (everything, 301)


@one_user
def test_by_default_all_of_yesterday_is_kept_and_last_month_is_not(own_server):
    server = own_server.start("")
    api = server.client()
    recent, old = api.fresh.sh("echo recent")["id"], api.fresh.sh("echo old")["id"]
    for run, hours in (recent, 47), (old, 720):
        age = hours * 3_600_000
        server.sql(f"UPDATE runs SET started = started - {age}, ended = ended - {age} WHERE id = '{run}'")
    wait_until(lambda: found(server.admin) == [recent], "the old run has expired")
    day = (datetime.now(UTC) - timedelta(hours=48)).date()
    assert found(server.admin, since=day, until="24h") == [recent]
    assert inspect(server.admin, recent)["code"]["text"] == "sh -c 'echo recent'"


@one_user
def test_code_is_kept_but_not_in_the_audit_log_and_nor_are_secrets(server, api):
    marker, secret = unique("marker"), unique("secret")
    code = f"print(6 * 7)  # {marker}"
    given = {"env": {"KEY": secret}, "stdin": secret, "files": [{"path": "key", "content": secret}]}
    run = api.fresh.run(code=code, args=["two words"], **given)["id"]
    kept = inspect(server.admin, run)
    assert kept["code"] == {"kind": "python", "text": code, "arguments": "'two words'", "truncated": False}
    assert kept["result"]["stdout"] == "42\n"
    assert marker not in json.dumps(server.audit()) + server.log_file.read_text()
    # The write-ahead log is read first, because a checkpoint moves its pages to the database.
    stored = b"".join(path.read_bytes() for path in sorted(server.state.glob("shutfast.db*"), reverse=True))
    assert marker.encode() in stored
    assert secret.encode() not in stored
    long = inspect(server.admin, api.fresh.run(code="#" + "é" * 200_000)["id"])["code"]
    assert (len(long["text"].encode()), long["truncated"]) == ((256 << 10) - 1, True)


@one_user
def test_code_counts_toward_its_tenants_storage(own_server):
    server = own_server.start('server.result_storage = "150K"')
    api = server.client()
    runs = [api.fresh.run(code="#" * 60_000, language="sh")["id"] for _ in range(3)]
    wait_until(lambda: found(server.admin) == runs[:0:-1], "the oldest run has gone")


@one_user
def test_turning_code_off_keeps_none_and_removes_what_was_kept(own_server):
    gate = 'gate.ask = ["tee"]\n'
    server = own_server.start(gate)
    api = server.client()
    earlier = api.fresh.run(code="pass  # earlier")["id"]
    asked = api.fresh.submit(command=["tee", "private"]).ok(202)
    approval = f"/v1/approvals/{asked['approval']['id']}"
    server.admin.post(f"{approval}/deny", {"note": "no"}).ok()
    denied = inspect(server.admin, asked["id"])
    assert (denied["code"]["text"], denied["approval"]["note"]) == ("tee private", "no")
    server.reload(gate + "server.keep_code = false").ok(204)
    later = api.fresh.run(code="pass  # unkept")["id"]
    assert inspect(server.admin, later)["code"] is None
    assert all(b"# unkept" not in path.read_bytes() for path in server.state.glob("shutfast.db*"))
    wait_until(lambda: b"tee private" not in server.admin.get(approval).content, "the request has gone")
    assert [inspect(server.admin, run)["code"] for run in (earlier, asked["id"])] == [None, None]
    assert server.admin.get(approval).ok()["request"] is None


def test_usage_is_live_and_does_not_wait_for_a_frozen_guest(own_server):
    server = own_server.start("")
    box = server.client().sandbox()
    (guest,) = server.first_processes()
    run = box.submit(code=BUSY, background=True, limits={"timeout": "60s"}).ok(202)["id"]
    fresh = box.client.fresh.start("sleep 300 & sleep 300; true")

    def watched():
        return server.admin.get(f"/v1/admin/sandboxes/{box.id}").ok()

    def is_seen():
        usage = watched()["usage"] or {"cpu_percent": None}
        return usage["cpu_percent"] and usage["memory_bytes"] > 64 << 20 and usage["disk_bytes"] >= 4 << 20

    def fresh_processes():
        (only,) = server.admin.get("/v1/admin/sandboxes").ok()["fresh_runs"]
        return only["id"], (only["usage"] or {}).get("process_count")

    wait_until(is_seen, "its CPU, memory and disk show")
    wait_until(lambda: fresh_processes() == (fresh, 3), "the fresh run's processes show")
    before = watched()
    assert [each["id"] for each in before["runs"]] == [run]
    assert before["usage"]["processes"][0]["name"].startswith("python")
    os.kill(guest, signal.SIGSTOP)
    try:
        cpu_ms = watched()["usage"]["cpu_ms"]
        wait_until(lambda: watched()["usage"]["cpu_ms"] > cpu_ms, "the figures go on changing")
    finally:
        os.kill(guest, signal.SIGCONT)


@one_user
@pytest.mark.parametrize("config", ['backend = "landlock"', 'waive = ["disk"]'])
def test_usage_has_only_the_figures_that_are_measured(own_server, config):
    api = own_server.start(config).client("operator", "--role", "admin")
    box = api.sandbox()
    box.sh("sleep 300 > /dev/null 2>&1 &")

    def usage():
        return api.get(f"/v1/admin/sandboxes/{box.id}").ok()["usage"] or {"processes": []}

    wait_until(lambda: [each["name"] for each in usage()["processes"]] == ["sleep"], "the process shows")
    assert usage()["memory_bytes"] > 0
    assert (usage()["disk_bytes"] is None) == ("waive" in config)


def test_an_admin_cancels_stops_and_deletes_for_any_tenant_and_is_audited(server, api, box, sleeper):
    admin = server.client(None, "--role", "admin")
    box.put("file", b"kept").ok()
    run = box.start(f"exec {sleeper}")
    sleeper.wait_for(1)
    assert admin.post(f"/v1/admin/runs/{run}/cancel").ok()["outcome"] == "cancelled"
    assert "operator cancelled" in api.wait(run)["notes"][0]
    box.start(f"exec {sleeper}")
    sleeper.wait_for(1)
    admin.post(f"/v1/admin/sandboxes/{box.id}/stop").ok(204)
    sleeper.wait_for(0)
    assert box.info()["status"] == "stopped"
    assert box.get("file").content == b"kept"
    admin.delete(f"/v1/admin/sandboxes/{box.id}").ok(204)
    assert api.sandbox_ids() == []
    for _ in range(2):
        inspect(admin, run)
        search(admin, tenant=api.tenant)
    actor = token_id(server, admin)
    done = [entry["event"] for entry in server.audit("--tenant", api.tenant) if entry["token"] == actor]
    assert done == ["run_cancelled", "run_viewed", "sandbox_stopped", "sandbox_removed", "runs_listed"]


@one_user
def test_an_auditor_reads_every_tenant_and_changes_nothing(server, api, box):
    auditor, run = server.client(None, "--role", "audit"), box.start("sleep 300")
    outsiders = [api, server.client(api.tenant, "--role", "approve")]
    sandbox = f"admin/sandboxes/{box.id}"
    for route in "audit", "admin/runs", f"admin/runs/{run}", "admin/sandboxes", sandbox, "admin/statistics":
        auditor.get(f"/v1/{route}").ok()
        for client in outsiders:
            client.get(f"/v1/{route}").refusal("denied")
    for client in auditor, *outsiders:
        client.delete(f"/v1/{sandbox}").refusal("denied")
        for route in f"admin/runs/{run}/cancel", f"{sandbox}/stop", "config/reload":
            client.post(f"/v1/{route}").refusal("denied")
    for route in "runs", "sandboxes", "approvals/apr_0/approve":
        auditor.post(f"/v1/{route}").refusal("denied")
    assert [each["id"] for each in box.in_progress()] == [run]


@one_user
def test_the_command_line_does_the_same(server, api, box, scratch):
    token_file = scratch.file("token", f"\ufeff{server.admin.token}\r\n")

    def command(*words):
        return server.shutfast.call(*words, "--url", server.url, "--token-file", token_file)

    done = box.sh(r"printf '1%%\r\033[32m100%%\033[0m\n'; exit 3")["id"]
    run = box.start("sleep 300")
    table = command("runs", "list", "--tenant", api.tenant, "--since", "1h", "--outcome", "failed").output
    assert (done in table, run in table, "exit 3" in table) == (True, False, True)
    shown = command("runs", "show", done).output
    assert "  command\n  | sh -c " in shown
    assert "  stdout\n  | 100%\n" in shown
    (listed,) = command("sandboxes", "list", "--tenant", api.tenant, "--json").output.splitlines()
    assert json.loads(listed)["id"] == box.id
    assert run in command("sandboxes", "show", box.id).output
    assert "cancelled" in command("runs", "cancel", run).output
    assert "stopped" in command("sandboxes", "stop", box.id).output
    assert "deleted" in command("sandboxes", "delete", box.id).output
    assert api.sandbox_ids() == []
    assert command("sandboxes", "delete", box.id).status == 125
    assert server.shutfast.call("runs", "list").status == 125


@one_user
@pytest.mark.parametrize("span", ["1h", "24h", "7d"])
def test_statistics_count_each_run_once(server, api, span):
    for script in "true", "true", "false":
        api.fresh.sh(script)
    api.fresh.start("sleep 300")
    statistics = server.admin.get("/v1/admin/statistics", tenant=api.tenant, range=span).ok()
    total = statistics["total"]
    assert {name: count for name, count in total["outcomes"].items() if count} == {
        "succeeded": 2,
        "failed": 1,
        "running": 1,
    }
    assert sum(interval["runs"] for interval in statistics["intervals"]) == total["runs"] == 4
    assert total["peak_in_progress"] == 1
    assert total["median_ms"] <= total["p95_ms"]
