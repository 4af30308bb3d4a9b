"""Stopping the server, gently or not, and what the next one finds."""

import signal

import pytest

from support.client import Reply
from support.command import finish, notes, printed
from support.files import unique
from support.host import cgroups_of, descendants, is_alive, read_until, wait_until
from support.server import one_user


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_records_and_workspaces_survive_and_processes_do_not(own_server, sleeper, number):
    server = own_server.start()
    api = server.client()
    box = api.sandbox(limits={"pids": 50})
    box.python("lost = 1")
    result = box.sh(f"echo kept > kept; touch /tmp/lost; setsid {sleeper} &")
    snapshot, before = box.snapshot(), box.info()
    api.fresh.start(str(sleeper))
    sleeper.wait_for(2)
    pid = server.process.pid
    tree = descendants(pid)

    server.stop(number)
    wait_until(lambda: not any(map(is_alive, tree)), "every sandbox has ended")
    api = server.start().again(api)
    box = api.attach(box.id)

    after = box.info()
    assert after["status"] == "stopped"
    for key in "limits", "created_at", "expires_at":
        assert after[key] == before[key]
    assert api.get(f"/v1/runs/{result['id']}").ok() == result
    source = "import os; open('kept', 'a').write('more'); print('lost' in globals(), os.listdir('/tmp'))"
    result = box.python(source)
    assert (printed(result), result["state_lost"]) == ("False []", True)
    assert notes(result)
    assert box.get("kept").content == b"kept\nmore"
    assert api.sandbox(snapshot=snapshot["id"]).get("kept").content == b"kept\n"
    assert server.command("audit", "verify").status == 0
    wait_until(lambda: not cgroups_of(pid), "the old server's cgroups have gone")


@one_user
def test_a_crash_ends_runs_as_lost_and_leaves_no_half_upload(own_server, sleeper):
    server = own_server.start()
    api = server.client()
    box = api.sandbox()
    box.put("file", b"old").ok()
    with api.begin("PUT", f"{box.route}/files?path=file", 2 << 20, bytes(1 << 20)):
        run = box.start(str(sleeper))
        sleeper.wait_for(1)
        server.restart(number=signal.SIGKILL)
    api = server.again(api)
    api.get(f"/v1/runs/{run}").refusal("sandbox_lost")
    assert [entry["run"] for entry in server.details("run_failed")] == [run]
    assert api.attach(box.id).names() == ["file"]
    assert api.attach(box.id).get("file").content == b"old"


@one_user
def test_a_ttl_runs_on_across_a_restart(own_server):
    api, name = own_server.start().client(), unique()
    api.sandbox(ttl="1h").put(name, b"").ok()
    own_server.stop()
    own_server.sql("UPDATE sandboxes SET created = created - 3599000, expires = expires - 3599000")
    own_server.start()
    wait_until(lambda: not own_server.holds(name), "the workspace has gone")
    assert own_server.again(api).sandbox_ids() == []


@one_user
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_stop_lets_runs_finish_and_takes_no_more(own_server, scratch, sleeper, number):
    folder = scratch.folder("shared")
    config = f'filesystem = {{ write = ["{folder}"] }}\nserver = {{ shutdown_grace = "60s" }}'
    server = own_server.start(config)
    api = server.client()
    box = api.sandbox()
    background = box.start(str(sleeper))
    script = f"touch {folder}/began; until [ -e {folder}/go ]; do sleep 0.02; done; echo finished"
    late = b'{"command": ["touch", "%b/late"]}' % bytes(folder)
    with box.send(command=["sh", "-c", script]) as first, api.begin("POST", "/v1/runs", len(late)) as second:
        wait_until((folder / "began").exists, "the run has begun")
        sleeper.wait_for(1)
        server.process.send_signal(number)
        sleeper.wait_for(0)
        second.sendall(late)
        Reply.read(second).refusal("shutting_down")
        scratch.file("shared/go")
        assert printed(Reply.read(first).ok()) == "finished"
    assert server.process.wait(30) == 0
    assert not (folder / "late").exists()
    assert server.start().again(api).wait(background)["outcome"] == "cancelled"


@one_user
def test_a_stop_is_gentle_from_the_moment_that_the_server_listens(own_server):
    for _ in range(5):
        with own_server.shutfast.spawn(*own_server.words()) as process:
            read_until(process.stderr, b"listening")
            process.terminate()
            assert finish(process).status == 0


def test_a_stop_cancels_what_outlasts_the_grace(own_server, sleeper):
    server = own_server.start('server = { shutdown_grace = "300ms" }')
    api = server.client()
    with api.fresh.send(command=sleeper.argv) as caller, api.connect():
        sleeper.wait_for(1)
        assert server.stop() == 0
        assert Reply.read(caller).ok()["outcome"] == "cancelled"
    assert sleeper.pids() == []
    assert cgroups_of(server.process.pid) == []
    assert [entry["event"] for entry in server.audit()[-2:]] == ["run_finished", "server_stopped"]
