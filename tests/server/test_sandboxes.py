"""A persistent sandbox from creation to removal: expiry, health and snapshots."""

import os
import signal

import pytest

from support.command import notes, printed
from support.files import fingerprint, unique
from support.host import is_alive, wait_until
from support.server import one_user


def test_a_sandbox_is_created_listed_and_removed_with_its_workspace(server, api):
    created = api.post("/v1/sandboxes", {}).ok(201)
    assert created["enforcement"]["isolation"] == "full"
    box, name = api.attach(created["id"]), unique()
    info = box.info()
    assert (info["id"], info["profile"], info["status"]) == (box.id, "default", "running")
    assert info["created_at"] < info["expires_at"]
    assert info["enforcement"] == created["enforcement"]
    assert api.sandbox_ids() == [box.id]
    printed(box.sh(f"mkdir locked; touch locked/{name}"))
    assert server.holds(name)
    printed(box.sh("chmod 0 locked"))
    box.call("DELETE").ok(204)
    for reply in box.call("GET"), box.call("DELETE"), box.submit(code="1"), box.get(name):
        reply.refusal("not_found")
    assert api.sandbox_ids() == []
    wait_until(lambda: not server.holds(name) + server.holds(f"*{box.id}*"), "the workspace has gone")


@one_user
def test_a_sandbox_needs_no_request_body(api):
    assert api.post("/v1/sandboxes").ok(201)["id"] in api.sandbox_ids()


def test_removal_follows_no_link_out_of_the_workspace(server, box, scratch):
    outside, name = scratch.canary().path.parent, unique()
    before = fingerprint(outside)
    printed(box.sh(f"ln -s {outside} {name}; ln -s {outside}/canary file"))
    box.call("DELETE").ok(204)
    wait_until(lambda: not server.holds(name), "the workspace has gone")
    assert fingerprint(outside) == before


@one_user
def test_a_ttl_ends_even_a_busy_sandbox(server, api, box, sleeper):
    api.post("/v1/sandboxes", {"ttl": "25h"}).refusal("invalid_request")
    brief, name = api.sandbox(ttl="4s"), unique()
    brief.start(f"touch {name}; {sleeper}")
    sleeper.wait_for(1)
    sleeper.wait_for(0)
    brief.call("GET").refusal("not_found")
    wait_until(lambda: not server.holds(name), "the workspace has gone")
    assert api.sandbox_ids() == [box.id]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_sandbox_that_does_not_answer_is_rebuilt_and_says_so(own_server, number):
    box = own_server.start().client().sandbox()
    assert not box.python("lost = open('kept', 'w').write('kept')").get("state_lost")
    (first,) = own_server.first_processes()
    os.kill(first, number)
    if number == signal.SIGKILL:
        wait_until(lambda: not is_alive(first), "the sandbox has died")
    result = box.python("print('lost' in globals(), open('kept').read())")
    assert printed(result) == "False kept"
    assert result["state_lost"]
    assert notes(result)
    assert result["enforcement"]["isolation"] == "full"
    assert not box.sh("true").get("state_lost")
    wait_until(lambda: not is_alive(first), "the old sandbox has gone")
    assert box.id in str(own_server.details("sandbox_rebuilt"))


@one_user
def test_a_loss_found_by_a_file_call_is_told_to_the_next_run(own_server, sleeper):
    api = own_server.start().client()
    box = api.sandbox()
    run = box.start(f"echo kept > kept; {sleeper}")
    sleeper.wait_for(1)
    os.kill(own_server.first_processes()[0], signal.SIGKILL)
    api.get(f"/v1/runs/{run}", wait="30s").refusal("sandbox_lost")
    assert [(entry["run"], entry["code"]) for entry in own_server.details("run_failed")] == [
        (run, "sandbox_lost")
    ]
    assert box.get("kept").content == b"kept\n"
    assert box.sh("true")["state_lost"]


def test_a_snapshot_is_a_copy_that_outlives_its_sandbox(server, api, box):
    name = unique()
    printed(box.sh(f"mkdir -p a/empty; echo then > a/{name}; chmod 750 a/{name}; ln -s a/{name} link"))
    snapshot = box.snapshot()
    assert snapshot["sandbox"] == box.id
    assert snapshot["size"] > 0
    box.sh("echo later > link")
    box.call("DELETE").ok(204)
    assert api.get("/v1/snapshots").ok() == {"snapshots": [snapshot]}
    look = "cat link; stat -L -c %a link; readlink link; ls -d a/empty; echo mine > link; touch a/new"
    copies = [api.sandbox(snapshot=snapshot["id"]) for _ in range(2)]
    api.delete(f"/v1/snapshots/{snapshot['id']}").ok(204)
    for copy in copies:
        assert printed(copy.sh(look)).split() == ["then", "750", f"a/{name}", "a/empty"]
    api.post("/v1/sandboxes", {"snapshot": snapshot["id"]}).refusal("not_found")


def test_a_snapshot_is_never_restored_over_a_host_workspace(own_server, workspace, scratch):
    notes_file = scratch.file(workspace / "notes", "then")
    config = f"""
        profiles.project.filesystem.workspace = "{workspace}"
        tenants.acme.profiles = ["project", "default"]
    """
    api = own_server.start(config).client("acme")
    box = api.sandbox()
    snapshot = box.snapshot()["id"]
    notes_file.write_text("edited")
    assert "`profile`" in api.post("/v1/sandboxes", {"snapshot": snapshot}).refusal("invalid_request")
    assert api.sandbox_ids() == [box.id]
    assert api.sandbox(snapshot=snapshot, profile="default").get("notes").content == b"then"
    assert notes_file.read_text() == "edited"


@one_user
def test_a_snapshot_that_was_cut_is_not_restored(server, api, box):
    printed(box.sh("echo 1 > a; echo 2 > b"))
    snapshot, archive = server.archive_snapshot(box)
    assert api.sandbox(snapshot=snapshot).names() == ["a", "b"]
    os.truncate(archive, 1024)
    assert "not a whole" in api.post("/v1/sandboxes", {"snapshot": snapshot}).refusal("invalid_request")


def test_a_snapshot_takes_nothing_through_a_link_and_waits_on_no_fifo(api, box, scratch):
    canary = scratch.canary()
    printed(box.sh(f"ln -s {canary.path} file; ln -s {canary.path.parent} dir; mkfifo pipe; echo own > own"))
    copy = api.sandbox(snapshot=box.snapshot()["id"])
    assert copy.sh("cat file dir/canary own")["stdout"] == "own\n"


@one_user
def test_a_snapshot_must_fit_the_new_sandbox(api, box):
    box.put("big", b"x" * (8 << 20)).ok()
    snapshot = box.snapshot()["id"]
    reply = api.post("/v1/sandboxes", {"snapshot": snapshot, "limits": {"disk": "2M"}})
    reply.refusal("too_large", "invalid_request")
    assert api.sandbox_ids() == [box.id]
    assert api.sandbox(snapshot=snapshot, limits={"disk": "16M"}).names() == ["big"]
