"""Runs that wait for a person."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gate.desk import GATE, Desk
from support.command import REFUSED, printed
from support.files import unique
from support.server import one_user


def test_a_run_waits_is_approved_and_runs_once(desk):
    run, approval = desk.ask(source="coder")
    assert desk.api.get(f"/v1/runs/{run}").ok()["approval"]["id"] == approval
    (shown,) = desk.approver.get("/v1/approvals").ok()["approvals"]
    assert (shown["request"]["code"], shown["source"], shown["run"]) == (desk.script, "coder", run)
    assert (shown["reason"], shown["enforcement"]["isolation"]) == ("matches the ask rule `tee`", "full")
    assert desk.runs == 0
    assert desk.decide(approval).ok()["status"] == "approved"
    assert printed(desk.api.wait(run)) == "ran"
    for verb in "approve", "deny":
        assert "already approved" in desk.decide(approval, verb).refusal("conflict")
    desk.ask()
    assert desk.runs == 1
    events = [entry["event"] for entry in desk.server.audit() if entry["details"].get("run") == run]
    assert events == ["approval_requested", "approval_approved", "run_started", "run_finished"]


@one_user
def test_a_denial_reaches_the_caller_with_its_reason(desk):
    run, approval = desk.ask()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(desk.denial, run)
        desk.decide(approval, "deny", note="not on a Friday").ok()
        assert "not on a Friday" in waiting.result()
    desk.decide(approval).refusal("conflict")
    assert (desk.runs, desk.pending()) == (0, [])
    assert desk.server.details("approval_denied")[0]["note"] == "not on a Friday"


def test_approvers_at_once_give_one_run(desk):
    run, approval = desk.ask()
    by_command = lambda: desk.server.command("approvals", "approve", approval).status == 0  # noqa: E731
    by_route = lambda: desk.decide(approval).status == 200  # noqa: E731
    with ThreadPoolExecutor(10) as pool:
        won = list(pool.map(lambda way: way(), [by_command] * 2 + [by_route] * 8))
    assert won.count(True) == 1
    printed(desk.api.wait(run))
    assert (desk.runs, len(desk.server.details("run_started"))) == (1, 1)


@one_user
def test_the_token_that_asked_cannot_approve(desk):
    admin = desk.server.client(desk.api.tenant, "--role", "admin")
    run, approval = desk.ask(admin.fresh)
    assert "asked" in desk.decide(approval, by=admin).refusal("denied")
    assert desk.runs == 0
    desk.decide(approval, by=desk.server.admin).ok()
    printed(admin.wait(run))


@one_user
def test_an_approval_is_for_its_tenants_approvers_alone(desk):
    run, approval = desk.ask()
    outsider = desk.server.client(None, "--role", "approve")
    for method, suffix in (
        ("GET", ""),
        ("GET", f"/{approval}"),
        *(("POST", f"/{approval}/{verb}") for verb in ("approve", "deny")),
    ):
        desk.server.anonymous.call(method, f"/v1/approvals{suffix}").refusal("unauthorized")
        desk.api.call(method, f"/v1/approvals{suffix}").refusal("denied")
        if suffix:
            outsider.call(method, f"/v1/approvals{suffix}").refusal("not_found")
    assert outsider.get("/v1/approvals", status="all").ok()["approvals"] == []
    desk.server.client().get(f"/v1/runs/{run}").refusal("not_found")
    desk.server.client().post(f"/v1/runs/{run}/cancel").refusal("not_found")
    assert desk.pending() == [approval]


@one_user
def test_an_approval_expires_to_a_denial(own_server):
    desk = Desk(own_server, 'server.approval_timeout = "1s"\n' + GATE)
    run, approval = desk.ask()
    assert "in time" in desk.denial(run)
    desk.decide(approval).refusal("conflict")
    assert (desk.status(approval), desk.runs) == ("expired", 0)
    assert desk.server.details("approval_expired")[0]["run"] == run


@one_user
@pytest.mark.parametrize(
    "change", ['env.KEY = "new"\n', 'env.KEY = "old"\nlimits.memory = "2G"\n'], ids=["value", "limit"]
)
def test_a_policy_changed_after_the_request_voids_the_approval(own_server, change):
    desk = Desk(own_server, first := 'env.KEY = "old"\n' + GATE)
    run, approval = desk.ask()
    own_server.reload(desk.base + first + "[profiles.unrelated]").ok(204)
    assert desk.status(approval) == "pending"
    own_server.reload(desk.base + change + GATE).ok(204)
    own_server.reload(desk.base + first).ok(204)
    assert "voided" in desk.decide(approval).refusal("conflict")
    assert "policy changed" in desk.denial(run)
    assert desk.runs == 0


@one_user
@pytest.mark.parametrize("fault", ["policy", "request", "token", "default profile", None])
def test_an_approved_run_starts_only_as_it_was_asked(desk, fault):
    run, approval = desk.ask()
    colleague, config = desk.server.client(desk.api.tenant), desk.base + GATE
    desk.server.stop()
    assert desk.server.command("approvals", "approve", approval).status == 0
    if fault == "policy":
        config = 'waive = ["pids"]\n' + config
    elif fault == "request":
        desk.server.sql("UPDATE approvals SET request = replace(request, 'echo ran', 'echo other')")
    elif fault == "token":
        assert desk.server.command("token", "revoke", desk.api.token).status == 0
    elif fault:
        config += f'[profiles.other]\n[tenants.{desk.api.tenant}]\nprofiles = ["other", "default"]'
    reply = desk.server.start(config).again(colleague).get(f"/v1/runs/{run}", wait="30s")
    assert "void" in reply.refusal("denied") if fault else printed(reply.ok()) == "ran"
    assert desk.runs == (0 if fault else 1)


def test_an_approval_survives_a_crash(desk):
    run, approval = desk.ask()
    desk.server.restart(number=signal.SIGKILL)
    desk.reconnect()
    assert desk.api.get(f"/v1/runs/{run}").ok()["outcome"] == "pending"
    desk.decide(approval).ok()
    assert printed(desk.api.wait(run)) == "ran"


@one_user
def test_a_crash_during_an_approved_run_does_not_repeat_it(desk, sleeper):
    run, approval = desk.ask(code=f"{desk.script}; {sleeper}")
    desk.decide(approval).ok()
    sleeper.wait_for(1)
    desk.server.restart(number=signal.SIGKILL)
    desk.reconnect()
    desk.api.get(f"/v1/runs/{run}", wait="30s").refusal("sandbox_lost")
    assert desk.runs == 1


@one_user
def test_an_approved_run_keeps_its_sandbox_input_and_files(desk):
    box = desk.api.sandbox()
    box.sh("echo kept > /tmp/kept")
    fields = {
        "stdin": "in\n",
        "files": [{"path": "f", "content": "file\n"}],
        "env": {"V": "var"},
        "stream": True,
    }
    run, approval = desk.ask(box, code="cat /tmp/kept - f | tee copy; echo $V", **fields)
    assert box.names() == []
    desk.decide(approval).ok()
    assert printed(desk.api.wait(run)).split() == ["kept", "in", "file", "var"]


@one_user
def test_a_cancel_withdraws_it(desk):
    run, approval = desk.ask()
    assert "cancelled" in desk.api.post(f"/v1/runs/{run}/cancel").refusal("denied")
    desk.decide(approval).refusal("conflict")
    assert (desk.status(approval), desk.runs) == ("withdrawn", 0)


@one_user
def test_an_approver_can_wait_for_one(desk):
    assert desk.approver.get("/v1/approvals", wait="100ms").ok()["approvals"] == []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(desk.approver.get, "/v1/approvals", wait="30s")
        _, approval = desk.ask()
        assert [each["id"] for each in waiting.result().ok()["approvals"]] == [approval]


@one_user
def test_approvals_have_limits(own_server):
    desk = Desk(own_server, GATE + "[tenants.small]\npending_approvals = 1")
    small = own_server.client("small").fresh
    desk.ask(small)
    small.submit(command=["tee"]).refusal("quota_exceeded")
    desk.api.fresh.submit(command=["tee"], stdin="x" * (9 << 20)).refusal("too_large")
    _, large = desk.ask(stdin="x" * (1 << 20))
    assert desk.approver.get("/v1/approvals").ok()["approvals"][0]["request"] is None
    assert len(desk.approver.get(f"/v1/approvals/{large}").ok()["request"]["stdin"]) == 1 << 20


@one_user
def test_the_log_of_an_approval_holds_no_code(desk):
    secret = unique("secret")
    run, approval = desk.ask(code=f"echo {secret} | tee", env={"KEY": secret})
    desk.decide(approval).ok()
    assert printed(desk.api.wait(run)) == secret
    assert secret not in str(desk.server.audit()) + desk.server.log_file.read_text()


def test_the_operator_decides_from_the_command_line(desk):
    files = [{"path": "a.sh", "content_base64": "aGlkZGVuIHRleHQ="}]
    (run, approval), (other_run, other) = (
        desk.ask(code=f"{desk.script} # \x1b[2J\u202e", files=files),
        desk.ask(),
    )
    listed = desk.server.command("approvals", "list").output
    assert approval in listed
    assert r"# \u{1b}[2J\u{202e}" in listed
    assert "  | hidden text" in listed
    assert desk.server.command("approvals", "approve", approval).status == 0
    assert desk.server.command("approvals", "deny", other, "--note", "no").status == 0
    assert desk.server.command("approvals", "approve", other).status == REFUSED
    assert printed(desk.api.wait(run)) == "ran"
    desk.denial(other_run)
    assert desk.server.command("approvals", "list", "--json").output == ""
