"""Idleness, extension, and what a run is told when its sandbox ends under it."""

from datetime import datetime, timedelta

import pytest

from support.client import Reply
from support.command import ending, notes, printed
from support.host import wait_until
from support.server import one_user

BRIEF_IDLE = 'server = { sandbox_idle = "1s" }\n'
# Uses processor time and memory that its result must report.
WORK = "import time\nheld = b'x' * (30 << 20)\nwhile time.process_time() < 0.05: pass\n"


def wait_until_stopped(box):
    wait_until(lambda: box.info()["status"] == "stopped", "the sandbox is stopped")


def expiry(sandbox):
    return datetime.fromisoformat(sandbox["expires_at"])


def test_idleness_stops_processes_and_keeps_files(own_server, sleeper):
    api = own_server.start(BRIEF_IDLE).client()
    api.post("/v1/sandboxes", {"idle": "1h"}).refusal("invalid_request")
    busy, idle = api.sandbox(), api.sandbox()
    busy.start("sleep 300")
    printed(idle.sh(f"echo kept > file; setsid {sleeper} >/dev/null 2>&1 &"))
    expires_at = idle.info()["expires_at"]
    wait_until_stopped(idle)
    sleeper.wait_for(0)
    assert (busy.info()["status"], len(busy.in_progress())) == ("running", 1)
    assert idle.info()["expires_at"] == expires_at
    result = idle.sh("cat file")
    assert (printed(result), result["state_lost"]) == ("kept", True)
    assert "idle: the workspace is kept" in notes(result)
    assert {"sandbox": idle.id, "reason": "idle"} in own_server.details("sandbox_stopped")
    assert own_server.details("sandbox_removed") == []


@one_user
def test_a_run_approved_after_its_sandbox_went_idle_finds_its_files(own_server):
    api = own_server.start(BRIEF_IDLE).client()
    box = api.sandbox()
    box.put("file", b"kept").ok()
    pending = box.submit(command=["cat", "file"], extra_gate={"ask": ["cat"]}).ok(202)
    wait_until_stopped(box)
    own_server.admin.post(f"/v1/approvals/{pending['approval']['id']}/approve").ok()
    assert printed(api.wait(pending["id"])) == "kept"


@one_user
def test_a_sandbox_whose_calls_were_all_over_quota_keeps_its_files(own_server):
    api = own_server.start(BRIEF_IDLE + "tenants.acme.concurrent_runs = 1").client("acme")
    box = api.sandbox()
    box.put("file", b"kept").ok()
    hog = api.fresh.start("sleep 300")
    box.submit(command=["true"]).refusal("quota_exceeded")
    wait_until_stopped(box)
    api.cancel(hog)
    assert box.get("file").content == b"kept"


@one_user
def test_a_life_is_extended_from_now_and_never_shortened(own_server):
    api = own_server.start().client()
    box = api.sandbox(ttl="1h")
    first = expiry(box.info())
    assert expiry(box.call("POST", "/extend", {"ttl": "1m"}).ok()) == first
    second = expiry(box.call("POST", "/extend", {"ttl": "2h"}).ok())
    assert first + timedelta(hours=1) <= second < first + timedelta(hours=2)
    assert "1d" in box.call("POST", "/extend", {"ttl": "25h"}).refusal("invalid_request")
    extended = box.call("POST", "/extend").ok()
    assert extended == box.info()
    assert expiry(extended) >= first + timedelta(hours=23)
    assert len(own_server.details("sandbox_extended")) == 2
    own_server.restart()
    assert own_server.again(api).attach(box.id).info()["expires_at"] == extended["expires_at"]


@one_user
def test_an_extended_sandbox_outlives_one_that_was_not(own_server):
    api = own_server.start().client()
    kept = api.sandbox(ttl="3s")
    kept.call("POST", "/extend").ok()
    left = api.sandbox(ttl="3s")
    kept.put("file", b"kept").ok()
    wait_until(lambda: not own_server.holds(left.id), "the other sandbox has expired")
    assert kept.get("file").content == b"kept"
    left.call("POST", "/extend").refusal("not_found")


@pytest.mark.parametrize("how", ["was deleted", "expired"])
def test_runs_whose_sandbox_ends_are_told_so_with_their_usage(api, sleeper, how):
    box = api.sandbox(ttl="6s" if how == "expired" else "1h")
    code = f"{WORK}import os\nos.system('{sleeper}')"
    background = box.submit(code=code, background=True).ok(202)["id"]
    with box.send(code=code) as connection:
        sleeper.wait_for(2)
        if how == "was deleted":
            box.call("DELETE").ok(204)
        results = [Reply.read(connection).ok(), api.wait(background)]
    for result in results:
        assert (ending(result), result["state_lost"]) == (("cancelled", 137), True)
        assert notes(result) == f"the sandbox {how} during the run: its processes and its workspace are gone"
        assert result["usage"]["cpu_ms"] > 0
        assert result["usage"]["peak_memory_bytes"] >= 30 << 20


@one_user
def test_a_run_is_told_that_a_host_workspace_outlives_its_sandbox(own_server, workspace, sleeper):
    api = own_server.start(f'filesystem.workspace = "{workspace}"').client()
    box = api.sandbox()
    run = box.start(f"touch file; {sleeper}")
    sleeper.wait_for(1)
    box.call("DELETE").ok(204)
    assert "the host folder that was its workspace remains" in notes(api.wait(run))
    assert (workspace / "file").exists()
