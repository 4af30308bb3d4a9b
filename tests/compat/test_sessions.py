"""What holds for a session in every compatibility protocol."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from compat.protocols import PROTOCOLS, DbGpt, Neo, Ship, every_protocol
from support.host import wait_until
from support.server import one_user


@every_protocol
def test_a_borrowed_run_is_confined_and_says_so(api, scratch, protocol):
    canary, session = scratch.canary(), protocol(api)
    reply = session.submit(f"echo inside > file; cat file; cat {canary.path} || true")
    assert protocol.printed(reply.ok()).strip() == "inside"
    assert b'"isolation":"full"' in reply.body


def test_sessions_survive_a_restart(own_server):
    api = own_server.start().client()
    sessions = [protocol(api) for protocol in PROTOCOLS]
    for session in sessions:
        session.sh(f"echo {session.name} > file")
    own_server.restart(number=signal.SIGKILL)
    for session in sessions:
        session.client = own_server.again(api)
        assert session.sh("cat file") == session.name
    neo, ship = sessions[1:3]
    assert neo.call("GET", f"{neo.route}/history").ok()["total"] == 2
    assert Ship(ship.client, ship.name).route == ship.route


def test_an_idle_session_keeps_its_files(own_server):
    api = own_server.start('server.sandbox_idle = "1s"').client()
    sessions = [protocol(api) for protocol in PROTOCOLS]
    for session in sessions:
        session.sh(f"echo {session.name} > file")

    def statuses():
        return [sandbox["status"] for sandbox in api.get("/v1/sandboxes").ok()["sandboxes"]]

    wait_until(lambda: statuses() == ["stopped"] * len(sessions), "every session is stopped")
    for session in sessions:
        assert session.sh("cat file") == session.name


@one_user
@pytest.mark.parametrize("protocol", [DbGpt, Ship])
def test_opening_one_session_many_times_at_once_makes_one_sandbox(api, protocol):
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(lambda _: protocol(api, "one"), range(8)))
    assert len(api.sandbox_ids()) == 1
    assert sessions[0].sh("echo ready") == "ready"


@one_user
@every_protocol
def test_hanging_up_ends_a_borrowed_run(api, sleeper, protocol):
    with protocol(api).send(str(sleeper)):
        sleeper.wait_for(1)
    sleeper.wait_for(0)


def test_nothing_runs_when_the_back_end_breaks(own_server, scratch):
    folder = scratch.folder("data")
    server = own_server.start(f'filesystem = {{ read = ["{folder}"] }}')
    api = server.client()
    sessions = [protocol(api) for protocol in PROTOCOLS]
    server.restart()
    folder.rmdir()
    for session in sessions:
        session.client = server.again(api)
        assert session.refusal(session.submit("touch marker"))[0] == "isolation_unavailable"
    fresh = sessions[0].post("connect", user_id="a", task_id="b", image_type="python")
    assert DbGpt.refusal(fresh)[0] == "isolation_unavailable"
    assert server.details("run_finished") == []
    scratch.folder("data")
    assert [session.sh("ls") for session in sessions] == [""] * 4


@one_user
def test_a_borrowed_request_cannot_widen_the_policy(own_server):
    config = """
        limits = { timeout = "1500ms", memory = "256M" }
        server = { sandbox_ttl = "100s", sandbox_idle = "50s" }
        profiles.open = { waive = ["network"] }
    """
    api = own_server.start(config).client()
    ship, neo = Ship(api), Neo(api)
    for name, memory, held in ("large", "64g", "256M"), ("small", "128m", "128M"):
        ship.name = name
        created = ship.open(ttl=1e12, spec={"cpus": 64, "memory": memory}, backend="host")
        assert (created["ttl"], created["enforcement"]["isolation"]) == (50, "full")
        assert api.attach(created["id"]).info()["limits"]["memory"] == held
    data = ship.perform("shell/exec", command="echo begun; sleep 30", timeout=1e12).ok()["data"]
    assert (data["stdout"], data["return_code"]) == ("begun", -1)
    assert "time limit of 1500ms" in data["error"]
    created = neo.open(ttl=1e12)
    extended = neo.call("POST", f"{neo.route}/extend_ttl", {"extend_by": 1e12}).ok()
    latest = datetime.fromisoformat(neo.open()["expires_at"])
    assert created["expires_at"] <= extended["expires_at"]
    assert datetime.fromisoformat(extended["expires_at"]) <= latest
    assert Neo.refusal(api.post("/shipyard-neo/v1/sandboxes", {"profile": "open"}))[0] == "denied"
