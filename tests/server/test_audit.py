"""The audit log: what it records, what it keeps out, and how tampering shows."""

import hashlib
import json
import signal
import sqlite3
from contextlib import ExitStack

import pytest

from support.client import Reply
from support.command import printed
from support.files import unique
from support.host import wait_until
from support.server import one_user

pytestmark = one_user

UNGUARD = "DROP TRIGGER audit_is_never_changed; DROP TRIGGER audit_is_never_cut;"


def test_a_run_is_recorded_before_it_starts_and_after_it_ends(server, api, runner, sleeper):
    run = runner.start(str(sleeper), source="coder")
    sleeper.wait_for(1)
    started = server.audit("--tenant", api.tenant)[-1]
    result = api.cancel(run)
    finished = server.audit("--tenant", api.tenant)[-1]
    assert (started["event"], finished["event"]) == ("run_started", "run_finished")
    assert started["token"] == server.details("token_created", "--tenant", api.tenant)[0]["id"]
    before, after = started["details"], finished["details"]
    assert (before["run"], before["source"], before["profile"]) == (run, "coder", "default")
    assert before["sandbox"] == getattr(runner, "id", None)
    assert before["policy_digest"] == result["enforcement"]["policy_digest"]
    assert after["run"] == run
    for key in "outcome", "exit_code", "duration_ms", "usage", "enforcement":
        assert after[key] == result[key]


def test_the_code_digest_identifies_the_code(server, api):
    api.fresh.python("print(1)")
    for words in ["echo", "a b"], ["echo", "a", "b"]:
        api.fresh.run(command=words)
    digests = [entry["code_digest"] for entry in server.details("run_started", "--tenant", api.tenant)]
    assert digests[0].endswith(hashlib.sha256(b"print(1)").hexdigest())
    assert len(set(digests)) == 3


def test_a_sandboxs_life_is_recorded_and_its_file_calls_are_not(server, api, box):
    box.put("file", b"").ok()
    box.get("file")
    api.delete(f"/v1/snapshots/{box.snapshot()['id']}").ok(204)
    box.call("DELETE").ok(204)
    events = [entry["event"] for entry in server.audit("--tenant", api.tenant)]
    assert events[1:] == ["sandbox_created", "snapshot_created", "snapshot_removed", "sandbox_removed"]


def test_refusals_are_recorded(server, api):
    api.fresh.submit(command=["true"], backend="host").refusal("invalid_request")
    api.get("/v1/audit").refusal("denied")
    first, second = server.details("refused", "--tenant", api.tenant)
    assert (first["code"], second["code"]) == ("invalid_request", "denied")
    assert "/v1/runs" in first["route"]


def test_a_flood_of_refusals_is_counted(own_server):
    server = own_server.start()
    api = server.client()
    server.anonymous.get("/v1/runtime").refusal("unauthorized")
    assert [entry["code"] for entry in server.details("refused")] == ["unauthorized"]
    sent = 0

    def refusals_after_more(count):
        nonlocal sent
        for _ in range(count):
            api.get("/v1/audit").refusal("denied")
        sent += count
        return server.details("refused", "--tenant", api.tenant)

    wait_until(lambda: len(refusals_after_more(300)) < sent, "some refusals are only counted")
    wait_until(
        lambda: sum(1 + entry.get("skipped", 0) for entry in refusals_after_more(1)) == sent,
        "every refusal is accounted for",
    )


def test_no_secret_is_in_the_log(own_server):
    secret = unique("secret")
    server = own_server.start(f'env = {{ KEY = "{secret}" }}')
    api = server.client()
    box = api.sandbox()
    fields = {"stdin": secret, "env": {"MINE": secret}, "files": [{"path": secret, "content": secret}]}
    for runner in api.fresh, box:
        assert secret in printed(runner.sh(f"echo {secret}", **fields))
        assert secret in runner.python(f"raise ValueError('{secret}')", **fields)["stderr"]
        runner.submit(code=secret, limits={"timeout": secret}).refusal("invalid_request")
        runner.submit(code="1", files=[{"path": f"/usr/{secret}", "content": ""}]).refusal("denied")
    box.get(f"{secret}/absent").refusal("not_found", "invalid_request", "conflict")
    api.get(f"/v1/{secret}").refusal("not_found")
    api.with_token(secret).get("/v1/runtime").refusal("unauthorized")
    server.reload(f'env = {{ KEY = "{secret}-2" }}').ok(204)
    server.reload(f'env = {{ KEY = "{secret}-3 }}').refusal("invalid_request")
    server.reload(f'env = "{secret}-4"').refusal("invalid_request")
    (change,) = server.details("config_changed")[-1]["changes"]
    assert change["key"].endswith("KEY")
    assert (change["old"], change["new"]) == ("(secret)", "(secret)")
    for line in *map(json.dumps, server.audit()), *server.log_file.read_text().splitlines():
        assert secret not in line
        assert api.token not in line


def test_the_route_pages_and_filters_as_the_command_does(own_server):
    server = own_server.start()
    admin, api = server.admin, server.client("acme")
    api.fresh.sh("true")
    page = admin.get("/v1/audit").ok()
    entries = page["entries"]
    assert entries == server.audit()
    assert [entry["seq"] for entry in entries] == list(range(1, len(entries) + 1))
    head = server.command("audit", "head").output.strip()
    assert page["head"] == head == f"{len(entries)}:{entries[-1]['hash']}"
    assert admin.get("/v1/audit", after=1, limit=2).ok()["entries"] == entries[1:3]
    assert server.audit("--after", 2) == entries[2:]
    assert admin.get("/v1/audit", tenant="acme", event="run_finished").ok()["entries"] == entries[-1:]
    assert "run_finished" in server.command("audit", "list").output
    admin.get("/v1/audit", limit=1001).refusal("invalid_request")


@pytest.fixture
def history(own_server):
    """A stopped server whose log verifies, and that log's head."""
    own_server.start().client().fresh.sh("true")
    own_server.stop()
    head = own_server.command("audit", "head").output.strip()
    assert own_server.command("audit", "verify", "--head", head).status == 0
    return own_server, head


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE audit SET details = '{}' WHERE event = 'run_started'",
        "UPDATE audit SET tenant = 'other' WHERE seq = 3",
        "UPDATE audit SET time = time + 1 WHERE seq = (SELECT max(seq) FROM audit)",
        "DELETE FROM audit WHERE seq = 1",
        "DELETE FROM audit WHERE seq = 3",
        "DELETE FROM audit WHERE seq = 3; UPDATE audit SET seq = seq - 1 WHERE seq > 3",
    ],
    ids=["details", "tenant", "time", "first", "middle", "renumbered"],
)
def test_verify_finds_an_edited_or_removed_entry(history, change):
    server, _ = history
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        server.sql(change)
    server.sql(UNGUARD + change)
    done = server.command("audit", "verify")
    assert done.status == 1
    assert "entry" in done.stdout + done.stderr


def test_a_saved_head_shows_a_cut_tail_even_once_it_has_regrown(history):
    server, head = history
    server.client()
    assert server.command("audit", "verify", "--head", head).status == 0
    server.sql(f"{UNGUARD} DELETE FROM audit WHERE seq >= {head.partition(':')[0]}")
    for _ in range(2):
        assert server.command("audit", "verify").status == 0
        assert server.command("audit", "verify", "--head", head).status == 1
        server.client()


@pytest.mark.parametrize("failure", ["ABORT, 'disk full'", "IGNORE"], ids=["fails", "lies"])
def test_if_the_log_cannot_be_written_nothing_runs(own_server, scratch, failure):
    folder = scratch.folder("shared")
    server = own_server.start(f'filesystem = {{ write = ["{folder}"] }}\nserver = {{ flush_audit = true }}')
    api = server.client()
    runners = api.fresh, api.sandbox()
    marks = {"code": f"open('{folder}/ran', 'w')", "files": [{"path": f"{folder}/file", "content": ""}]}
    server.sql(f"CREATE TRIGGER broken BEFORE INSERT ON audit BEGIN SELECT RAISE({failure}); END")
    for runner in runners:
        for how in {}, {"stream": True}, {"background": True}:
            runner.submit(**marks, **how).refusal("audit_unavailable")
    api.post("/v1/sandboxes", {}).refusal("audit_unavailable")
    assert server.command("token", "create", "--tenant", "unrecorded").stdout == ""
    assert (api.get("/readyz").status, api.get("/healthz").status) == (503, 200)
    assert list(folder.iterdir()) == []
    server.sql("DROP TRIGGER broken")
    printed(runners[0].run(**marks))
    assert (folder / "ran").exists()
    assert api.get("/readyz").status == 200


def test_if_the_database_is_removed_nothing_runs(own_server):
    api = own_server.start().client()
    printed(api.fresh.sh("true"))
    (own_server.state / "shutfast.db").unlink()
    api.fresh.submit(command=["true"]).refusal("audit_unavailable")
    assert api.get("/readyz").status == 503


def test_starts_and_stops_are_recorded(own_server):
    own_server.start().restart()
    own_server.restart(number=signal.SIGKILL)
    events = [entry["event"].removeprefix("server_") for entry in own_server.audit()]
    assert [event for event in events if "config" not in event] == [
        "started",
        "stopped",
        "started",
        "started",
    ]


def test_a_burst_of_runs_is_recorded_whole(own_server):
    api = own_server.start("server.flush_audit = true\ntenants.acme.concurrent_runs = 500").client("acme")
    boxes = [api.sandbox() for _ in range(10)]
    with ExitStack() as stack:
        calls = [stack.enter_context(box.send(command=["true"])) for box in boxes * 50]
        results = [Reply.read(call).ok() for call in calls]
    ids = sorted(result["id"] for result in results)
    for event in "run_started", "run_finished":
        assert sorted(entry["run"] for entry in own_server.details(event)) == ids
    assert own_server.command("audit", "verify").status == 0
