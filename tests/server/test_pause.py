"""What a pause means for a sandbox's runs, calls, lifetime and records, and the usage that a tenant reads."""

import time
from datetime import UTC, datetime, timedelta

from server.test_lifetimes import expiry
from server.test_memory_budget import await_output
from server.test_monitoring import total
from support.client import Reply
from support.command import ending, notes, printed
from support.host import wait_until
from support.server import one_user

MIB = 1 << 20


def pause(box, **fields):
    return box.call("POST", "/pause", fields).ok()


def resume(box, **fields):
    return box.call("POST", "/resume", fields).ok()


def life_left(sandbox):
    return expiry(sandbox) - datetime.now(UTC)


def usage(box):
    return box.call("GET", "/usage").ok()


@one_user
def test_calls_on_a_paused_sandbox_are_refused_until_it_is_resumed(server, api, box):
    printed(box.python("kept = 7"))
    run = box.start("echo began; cat", open_stdin=True, terminal={})
    await_output(api, run, "began")
    assert pause(box) == pause(box) == box.info()
    for reply in (
        box.submit(code="print(kept)"),
        box.put("file", b""),
        box.call("GET", "/processes"),
        api.post(f"/v1/runs/{run}/stdin", b"typed"),
        api.post(f"/v1/runs/{run}/signal", {"signal": "TERM"}),
        api.post(f"/v1/runs/{run}/resize", {"rows": 5, "columns": 5}),
        api.post(f"/v1/runs/{run}/cancel"),
    ):
        assert "the sandbox is paused; resume it" in reply.refusal("conflict")
    listed = server.admin.get(f"/v1/admin/sandboxes/{box.id}").ok()
    assert (listed["status"], len(listed["runs"])) == ("paused", 1)
    assert "processes_kept" not in resume(box)
    assert resume(box)["status"] == "running"
    assert printed(box.python("print(kept)")) == "7"
    assert api.cancel(run)["outcome"] == "cancelled"
    events = [
        entry for entry in server.audit("--tenant", api.tenant) if entry["event"].startswith("sandbox_")
    ]
    assert [entry["event"] for entry in events] == ["sandbox_created", "sandbox_paused", "sandbox_resumed"]
    assert all(entry["details"]["sandbox"] == box.id for entry in events)


@one_user
def test_a_use_resumes_a_sandbox_that_asked_for_that_unless_the_gate_denies_it(api):
    box = api.sandbox(resume_on_use=True)
    printed(box.python("kept = 7"))
    pause(box)
    box.submit(command=["cat"], extra_gate={"deny": ["cat"]}).refusal("denied")
    assert (usage(box)["cpu_percent"], box.info()["status"]) == (0, "paused")
    assert printed(box.python("print(kept)")) == "7"
    pause(box, keep_processes=False)
    assert (box.names(), box.info()["status"]) == ([], "running")


@one_user
def test_paused_time_counts_toward_no_timeout_and_is_not_idleness(api):
    idle = api.sandbox(idle="5s")
    pause(idle)
    box, turns = api.sandbox(), api.sandbox()
    with turns.stream(code="import time; time.sleep(100)") as busy:
        assert next(event for event, _ in busy if event != "queued") == "started"
        (first,) = turns.in_progress()
        began = time.monotonic()
        run = box.start("echo began; sleep 100", limits={"timeout": "5s"})
        # A run that is queued is answered before it has begun.
        await_output(api, run, "began")
        pause(box)
        with turns.send(code="print('served')", limits={"timeout": "5s"}) as waiting:
            wait_until(lambda: len(turns.in_progress()) == 2, "a cell waits for its turn")
            pause(turns)
            time.sleep(5.1)
            resume(turns)
            api.cancel(first["id"])
            reply = Reply.read(waiting)
    if reply.status == 200:
        assert printed(reply.ok()) == "served"
    else:
        # The pause came before the run had begun to wait for its turn.
        assert "the sandbox is paused" in reply.refusal("conflict")
    assert api.get(f"/v1/runs/{run}").ok()["outcome"] == "pending"
    assert idle.info()["processes_kept"]
    resume(box)
    result = api.wait(run)
    assert result["outcome"] == "timeout"
    assert 4900 < result["duration_ms"] <= (time.monotonic() - began - 5.1) * 1000


def test_a_pause_without_processes_ends_the_runs_and_keeps_the_files(api, box, sleeper):
    run = box.start(f"echo kept > file; exec {sleeper}")
    sleeper.wait_for(1)
    pause(box)
    paused = pause(box, keep_processes=False)
    assert (paused["status"], paused["processes_kept"], sleeper.pids()) == ("paused", False, [])
    result = api.wait(run)
    assert ending(result)[0] == "cancelled"
    assert "paused without its processes" in notes(result)
    box.get("file").refusal("conflict")
    resume(box)
    assert box.get("file").content == b"kept\n"


def test_a_paused_sandbox_is_saved_forked_rolled_back_and_deleted(api, box, sleeper):
    box.put("file", b"first").ok()
    first = box.snapshot()["id"]
    box.put("file", b"second").ok()
    run = box.start(f"exec {sleeper}")
    sleeper.wait_for(1)
    pause(box)
    copy = api.sandbox(snapshot=box.snapshot()["id"])
    (fork,) = box.fork(1)
    assert [each.get("file").content for each in (copy, fork)] == [b"second"] * 2
    assert (box.info()["processes_kept"], len(sleeper.pids())) == (True, 1)
    assert box.rollback(first).ok()["status"] == "paused"
    assert api.wait(run)["outcome"] == "cancelled"
    assert box.fork(1)[0].get("file").content == b"first"
    assert (box.info()["status"], box.info()["processes_kept"]) == ("paused", False)
    resume(box)
    run = box.start(f"exec {sleeper}")
    wait_until(sleeper.pids, "it sleeps")
    pause(box)
    box.call("DELETE").ok(204)
    assert (sleeper.pids(), api.wait(run)["outcome"]) == ([], "cancelled")


@one_user
def test_a_paused_sandbox_is_kept_for_paused_ttl_and_gets_its_life_back(own_server):
    api = own_server.start().client()
    box = api.sandbox(ttl="1h")
    assert life_left(pause(box)) > timedelta(days=29)
    assert timedelta(minutes=50) < life_left(resume(box)) <= timedelta(hours=1)
    pause(box)
    box.call("POST", "/resume", {"ttl": "25h"}).refusal("invalid_request")
    assert life_left(resume(box, ttl="10m")) <= timedelta(minutes=10)
    assert life_left(resume(box, ttl="1m")) > timedelta(minutes=5)

    own_server.reload('server.paused_ttl = "1s"').ok(204)
    brief = api.sandbox(ttl="0.1s", on_expiry="pause_files")
    wait_until(lambda: own_server.details("sandbox_removed"), "it is paused, and later removed")
    assert own_server.details("sandbox_removed") == [{"sandbox": brief.id, "reason": "paused_ttl"}]


@one_user
def test_expiry_pauses_a_sandbox_that_asked_for_that(server, api, sleeper):
    boxes = {}
    for action in "pause", "pause_files":
        box = boxes[action] = api.sandbox(on_expiry=action)
        box.start(f"echo kept > file; exec {sleeper}")
    sleeper.wait_for(2)
    for box in boxes.values():
        pause(box)
        box.call("POST", "/resume", {"ttl": "0.001s"}).ok()
    wait_until(lambda: all(box.info()["status"] == "paused" for box in boxes.values()), "they expire")
    sleeper.wait_for(1)
    assert [box.info()["processes_kept"] for box in boxes.values()] == [True, False]
    for box in boxes.values():
        assert life_left(resume(box)) > timedelta(minutes=4)
        assert box.get("file").content == b"kept\n"
    reasons = [details["reason"] for details in server.details("sandbox_paused", "--tenant", api.tenant)]
    assert reasons == ["requested", "requested", "ttl", "ttl"]


@one_user
def test_a_narrower_profile_and_a_shutdown_end_paused_processes_and_keep_the_files(own_server, sleeper):
    api = own_server.start('limits.pids = 100\nserver.shutdown_grace = "1h"').client()
    box = api.sandbox()
    box.start(f"echo kept > file; exec {sleeper}")
    sleeper.wait_for(1)
    pause(box)
    own_server.reload('limits.pids = 50\nserver.shutdown_grace = "1h"').ok(204)
    sleeper.wait_for(0)
    assert (box.info()["status"], box.info()["processes_kept"]) == ("paused", False)
    resume(box)
    with box.stream(command=sleeper.argv) as events:
        assert next(events)[0] == "started"
        expires_at = pause(box)["expires_at"]
        own_server.restart()
        ((name, result),) = events
    assert (name, result["outcome"], sleeper.pids()) == ("result", "cancelled", [])
    box = own_server.again(api).attach(box.id)
    assert (box.info()["status"], box.info()["expires_at"]) == ("paused", expires_at)
    resume(box)
    assert box.get("file").content == b"kept\n"


@one_user
def test_a_paused_sandboxs_rate_has_none_of_its_earlier_work(box):
    box.start("while :; do :; done")
    wait_until(lambda: usage(box)["cpu_percent"], "it is seen to be busy")
    assert pause(box)["processes_kept"]
    assert usage(box)["cpu_percent"] == 0
    box.call("DELETE").ok(204)


def test_a_paused_sandboxs_memory_is_still_counted_and_shown(own_server):
    api = own_server.start().client()
    box = api.sandbox()
    printed(box.python("held = b'x' * (60 << 20); open('file', 'wb').write(held[:2 << 20])\nNone"))
    pause(box)
    figures = usage(box)
    assert figures["memory_bytes"] > 60 * MIB
    assert figures["disk_bytes"] >= 2 * MIB
    assert figures["process_count"] == len(figures["processes"]) >= 1
    wait_until(lambda: total(own_server, "shutfast_memory_used_bytes") > 60 * MIB, "it is counted")
    pause(box, keep_processes=False)
    assert (usage(box)["memory_bytes"], usage(box)["process_count"]) == (0, 0)
    wait_until(lambda: total(own_server, "shutfast_memory_used_bytes") < 50 * MIB, "it is given back")


@one_user
def test_a_back_end_that_cannot_hold_processes_says_so(own_server):
    config = 'backend = "host"\ngate.default = "allow"'
    box = own_server.start(config, "--unsafe-host").client().sandbox()
    assert "the `host` back end cannot hold" in box.call("POST", "/pause").refusal("conflict")
    assert "the `host` back end" in box.call("PUT", "/network", {"allow": []}).refusal("conflict")
    assert box.info()["status"] == "running"
    assert pause(box, keep_processes=False)["status"] == "paused"
