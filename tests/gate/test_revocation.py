"""A request that is still open when its token is revoked or expires gets nothing more."""

import http.client
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from compat.protocols import every_protocol
from gate.test_console import Session
from support.client import Reply
from support.server import one_user

pytestmark = one_user


def revoke(server, client):
    assert server.command("token", "revoke", client.token).status == 0


def test_a_revoked_approver_who_is_waiting_is_shown_no_code(desk):
    other = desk.server.client(desk.api.tenant, "--role", "approve")
    with desk.approver.begin("GET", "/v1/approvals?wait=1m", 0) as revoked:
        with other.begin("GET", "/v1/approvals?wait=1m", 0) as valid:
            revoke(desk.server, desk.approver)
            desk.ask()
            assert Reply.read(valid).ok()["approvals"][0]["request"]["code"] == desk.script
        Reply.read(revoked).refusal("unauthorized")


def test_a_wait_ends_when_its_token_expires(server, api):
    run = api.fresh.start("sleep 300")
    brief = server.client(api.tenant, "--expires", "2s")
    brief.get(f"/v1/runs/{run}", wait="5m").refusal("unauthorized")
    assert api.get(f"/v1/runs/{run}").ok()["outcome"] == "pending"


def test_a_decision_that_is_finished_after_revocation_is_not_made(desk):
    _, approval = desk.ask()
    with desk.approver.begin("POST", f"/v1/approvals/{approval}/approve", 2, b"{") as connection:
        revoke(desk.server, desk.approver)
        connection.sendall(b"}")
        Reply.read(connection).refusal("unauthorized")
    assert desk.server.admin.get(f"/v1/approvals/{approval}").ok()["status"] == "pending"


def test_an_upload_that_is_finished_after_revocation_changes_nothing(server, api, box):
    box.put("file", b"old").ok()
    writer = server.client(api.tenant)
    with writer.begin("PUT", f"{box.route}/files?path=file", 3, b"ne") as connection:
        revoke(server, writer)
        connection.sendall(b"w")
        Reply.read(connection).refusal("unauthorized")
    assert box.get("file").content == b"old"


def test_an_event_stream_ends_with_its_token(server, api, box, sleeper):
    reader = server.client(api.tenant)
    script = f"echo before; {sleeper} & until [ -e go ]; do sleep 0.01; done; echo after; wait"
    with reader.attach(box.id).stream(command=["sh", "-c", script]) as events:
        assert [next(events)[0], next(events)] == ["started", ("stdout", {"text": "before\n"})]
        sleeper.wait_for(1)
        revoke(server, reader)
        box.put("go", b"").ok()
        [(name, data)] = events
    assert (name, data["error"]["code"]) == ("error", "unauthorized")
    sleeper.wait_for(0)


@pytest.mark.parametrize("route", ["/files?path=big", "/archive"])
def test_a_download_is_cut_when_its_token_is_revoked(server, api, box, route):
    box.sh("truncate -s 100M big")
    reader = server.client(api.tenant)
    with reader.open("GET", box.route + route) as response:
        assert len(response.read(1000)) == 1000
        revoke(server, reader)
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()
    assert len(api.get(box.route + route).content) >= 100 << 20


@every_protocol
def test_a_borrowed_call_ends_with_its_token(server, api, sleeper, protocol):
    session = protocol(server.client(api.tenant))
    with session.send(str(sleeper)) as connection:
        sleeper.wait_for(1)
        revoke(server, session.client)
        reply = Reply.read(connection)
    assert (reply.status, protocol.refusal(reply)[0]) == (401, "unauthorized")
    sleeper.wait_for(0)


@pytest.mark.parametrize("how", ["revoked", "signed out"])
def test_the_consoles_live_updates_end_with_its_session(desk, how):
    ended = Session(desk.approver)
    valid = Session(desk.server.client(desk.api.tenant, "--role", "approve"))
    seen = re.search(r'data-seen="(\w+)"', ended.get("approvals").content.decode())[1]
    with ThreadPoolExecutor() as pool:
        updates = [pool.submit(session.get, f"approvals?seen={seen}") for session in (ended, valid)]
        valid.get("approvals")
        if how == "revoked":
            revoke(desk.server, desk.approver)
        else:
            assert ended.post("sign-out", csrf=ended.csrf).status == 303
        desk.ask()
        replies = [update.result() for update in updates]
    assert [(reply.status, b"echo ran" in reply.body) for reply in replies] == [(401, False), (200, True)]
