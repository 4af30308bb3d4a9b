"""The gate judges runs in every compatibility protocol, and a client waits while a person decides."""

from functools import cache

import pytest

from compat.protocols import Neo, every_protocol
from support.client import Reply
from support.host import wait_until
from support.server import one_user

CONFIG = 'gate = { deny = ["rm -r"], ask = ["touch"] }'
SPELLINGS = ["rm -r -f x", "/bin/rm -fR x", "true;rm -rf x", "sh -c 'rm -rf x'"]
FINDER = "if command -v python3 >/dev/null; then PYBIN=python3; fi; $PYBIN - <<'PY'\nprint('synced')\nPY\n"


@pytest.fixture(scope="module")
def server_of(serving):
    return cache(lambda user: serving(user, CONFIG))


@pytest.fixture
def person(server, api):
    return server.client(api.tenant, "--role", "approve")


def statuses(person):
    return [approval["status"] for approval in person.get("/v1/approvals", status="all").ok()["approvals"]]


def decide(person, verdict, **fields):
    def pending():
        return person.get("/v1/approvals", status="pending").ok()["approvals"]

    wait_until(pending, "a person is asked")
    person.post(f"/v1/approvals/{pending()[0]['id']}/{verdict}", fields).ok()


@every_protocol
def test_a_borrowed_run_meets_the_gate(server, api, protocol):
    session = protocol(api)
    session.sh("mkdir x")
    for script in SPELLINGS:
        code, text = protocol.refusal(session.submit(script))
        assert code == "denied"
        assert "rm -r" in text
    assert session.sh('echo "rm -rf x"; ls') == "rm -rf x\nx"
    events = [entry["event"] for entry in server.audit("--tenant", api.tenant)]
    assert [events.count(event) for event in ("run_denied", "refused", "run_finished")] == [4, 4, 2]


@every_protocol
def test_a_borrowed_run_waits_for_the_person(api, person, protocol):
    session = protocol(api)
    with session.send("touch denied") as connection:
        decide(person, "deny", note="not today")
        code, text = protocol.refusal(Reply.read(connection))
    assert code == "denied"
    assert "not today" in text
    with session.send("touch approved; ls") as connection:
        decide(person, "approve")
        assert protocol.printed(Reply.read(connection).ok()).strip() == "approved"


@one_user
def test_a_large_approved_result_arrives_whole(api, person):
    with Neo(api).send("touch a; yes | head -c 300000") as connection:
        decide(person, "approve")
        assert Neo.printed(Reply.read(connection).ok()) == "y\n" * 150_000


@one_user
@every_protocol
def test_hanging_up_withdraws_the_approval(api, person, protocol):
    session = protocol(api)
    with session.send("touch never"):
        wait_until(lambda: statuses(person) == ["pending"], "a person is asked")
    wait_until(lambda: statuses(person) == ["withdrawn"], "the approval is withdrawn")
    assert session.sh("ls") == ""


@one_user
def test_giving_up_withdraws_the_approval(api, person):
    session = Neo(api)
    reply = session.call("POST", f"{session.route}/shell/exec", {"command": "touch never", "timeout": 0.3})
    assert "none came in 300ms" in Neo.refusal(reply)[1]
    assert statuses(person) == ["withdrawn"]
    assert session.sh("ls") == ""


@one_user
def test_a_server_that_stops_withdraws_the_approval(own_server):
    api = own_server.start(CONFIG).client()
    with Neo(api).send("touch never"):
        wait_until(lambda: own_server.details("approval_requested"), "a person is asked")
        assert own_server.stop() == 0
    assert len(own_server.details("approval_withdrawn")) == 1


@one_user
def test_astrbots_skill_sync_is_read_by_the_gate_as_it_runs(api):
    session = Neo(api)
    assert session.sh(FINDER + "mkdir x") == "synced"
    assert Neo.refusal(session.submit(FINDER + "rm -r x"))[0] == "denied"
    assert session.sh("ls") == "x"
