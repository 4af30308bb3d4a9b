"""The console's guards, as plain HTTP."""

import re
from urllib.parse import urlencode

import pytest

from support.server import one_user

pytestmark = one_user
PAGES = {"approvals": "approve", "runs": "run", "sandboxes": "run", "audit": "admin", "confinement": None}


class Session:
    def __init__(self, client):
        self.anonymous, self.cookie = client.with_token(None), ""
        signed_in = self.post("sign-in", token=client.token)
        assert signed_in.status == 303
        self.set_cookie = signed_in.headers["Set-Cookie"]
        self.cookie = self.set_cookie.split(";")[0]
        self.csrf = re.search(r'name="csrf" value="(\w+)"', self.get("confinement").content.decode())[1]

    def get(self, page):
        return self.anonymous.get(f"/console/{page}", headers={"Cookie": f"other=1; {self.cookie}"})

    def post(self, page, headers=None, **fields):
        headers = {"Cookie": self.cookie} | (headers or {})
        return self.anonymous.post(f"/console/{page}", urlencode(fields).encode(), headers=headers)


@pytest.mark.parametrize("role", ["run", "approve", "admin"])
def test_each_page_needs_a_session_with_its_role(server, role):
    client = server.client(None, "--role", role)
    session = Session(client)
    for page, needed in PAGES.items():
        assert client.get(f"/console/{page}").status == 401
        assert session.get(page).status == (200 if role == "admin" or needed in (role, None) else 403)


def test_a_session_is_not_a_token_and_ends_with_its_token(server):
    client = server.client()
    session, other = Session(client), Session(client)
    assert client.token not in session.set_cookie
    assert {"HttpOnly", "SameSite=Strict", "Path=/console"} <= set(session.set_cookie.split("; "))
    server.anonymous.get("/v1/runtime", headers={"Cookie": session.cookie}).refusal("unauthorized")
    assert session.post("sign-in", token="sf_wrong").status == 401
    assert session.post("sign-out", csrf=session.csrf).status == 303
    assert (session.get("runs").status, other.get("runs").status) == (401, 200)
    server.command("token", "revoke", client.token)
    assert other.get("runs").status == 401


def test_another_site_cannot_decide_or_sign_in(desk):
    _, approval = desk.ask()
    session, page = Session(desk.approver), f"approvals/{approval}"
    for csrf in "", Session(desk.approver).csrf:
        assert session.post(page, decision="approve", csrf=csrf).status == 403
    for headers in {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}:
        assert session.post(page, headers, decision="approve", csrf=session.csrf).status == 403
        assert session.post("sign-in", headers, token=desk.approver.token).status == 403
    assert session.get(f"{page}?decision=approve&csrf={session.csrf}").status == 200
    assert desk.pending() == [approval]
    assert (
        session.post(page, {"Origin": desk.server.url}, decision="approve", csrf=session.csrf).status == 303
    )
    assert desk.pending() == []


def test_the_console_shows_a_tenant_only_its_own(desk):
    _, approval = desk.ask()
    box = desk.api.sandbox()
    run = box.sh("true")["id"]
    approver, runner = (Session(desk.server.client(None, "--role", role)) for role in ("approve", "run"))
    assert approver.get(f"approvals/{approval}").status == runner.get(f"runs/{run}").status == 404
    assert approver.post(f"approvals/{approval}", decision="approve", csrf=approver.csrf).status == 404
    admin = Session(desk.server.admin)
    for session, page, thing in (
        (approver, "approvals", approval),
        (runner, "runs", run),
        (runner, "sandboxes", box.id),
    ):
        assert thing.encode() not in session.get(page).content
        assert thing.encode() in admin.get(page).content


def test_every_answer_has_a_strict_policy_and_names_no_other_host(server):
    session = Session(server.admin)
    for reply in (
        server.anonymous.get("/console"),
        *map(session.get, [*PAGES, "live.js", "style.css", "nothing"]),
    ):
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert not re.search(rb"""(src=|href=|url\()["']?(https?:)?//""", reply.body)


def test_the_warning_is_only_for_isolation_that_is_not_full(server, own_server):
    assert b"Isolation is not full" not in Session(server.admin).get("runs").content
    own_server.start('backend = "host"', "--unsafe-host")
    assert b"code runs on the host" in Session(own_server.client()).get("runs").content


def test_one_tenant_cannot_crowd_another_off_the_page(desk):
    for _ in range(21):
        desk.ask(code="tee" + "\n" * 5000)
    _, others = desk.ask(desk.server.client().fresh)
    page = Session(desk.server.admin).get("approvals").content
    assert others.encode() in page
    assert b"1 more will appear" in page
    assert len(page) < 100_000
