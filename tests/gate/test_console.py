"""The console's guards, as plain HTTP."""

import re
from urllib.parse import urlencode

import pytest

from gate.desk import Desk
from server.test_memory_budget import SMALL, fill, queued
from support.host import wait_until
from support.server import one_user

pytestmark = one_user
PAGES = {
    "overview": "run",
    "approvals": "approve",
    "runs": "run",
    "sandboxes": "run",
    "audit": "audit",
    "confinement": None,
}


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


@pytest.mark.parametrize("role", ["run", "approve", "audit", "admin"])
def test_each_page_needs_a_session_with_its_role(server, role):
    client = server.client(None, "--role", role)
    session = Session(client)
    for page, needed in PAGES.items():
        assert client.get(f"/console/{page}").status == 401
        assert session.get(page).status == (
            200 if role in ("admin", "audit") or needed in (role, None) else 403
        )


def test_a_paused_sandbox_is_shown_as_paused(server, api, box):
    session = Session(api)
    assert b"paused" not in session.get("sandboxes").content
    box.call("POST", "/pause").ok()
    assert b">paused<" in session.get("sandboxes").content
    box.call("POST", "/pause", {"keep_processes": False}).ok()
    assert b"paused, files only" in session.get(f"sandboxes/{box.id}").content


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


def test_only_its_tenant_or_an_admin_ends_a_run_or_a_sandbox(desk):
    _, approval = desk.ask()
    box = desk.api.sandbox()
    run = box.start("sleep 300")
    stranger, auditor = (Session(desk.server.client(None, "--role", role)) for role in ("run", "audit"))
    owner, approver = Session(desk.api), Session(desk.approver)
    actions = f"runs/{run}/cancel", f"sandboxes/{box.id}/stop", f"sandboxes/{box.id}/delete"
    for page in actions:
        assert owner.get(page).status == 200
        assert owner.post(page, csrf=stranger.csrf).status == 403
        for session, status in (stranger, 404), (auditor, 403), (approver, 403):
            assert session.get(page).status == session.post(page, csrf=session.csrf).status == status
    assert auditor.post(f"approvals/{approval}", decision="deny", csrf=auditor.csrf).status == 403
    for page in "approvals", "sandboxes", f"runs/{run}":
        assert not re.search(rb"Deny|Cancel|Delete", auditor.get(page).content)
    assert stranger.get(f"sandboxes/{box.id}").status == 404
    for page, thing in ("runs", run), ("sandboxes", box.id):
        assert thing.encode() not in stranger.get(f"{page}?tenant={desk.api.tenant}").content
    assert (desk.pending(), len(box.in_progress())) == ([approval], 1)
    assert [owner.post(page, csrf=owner.csrf).status for page in actions] == [303] * 3
    assert desk.api.sandbox_ids() == []


def test_without_scripts_a_second_click_meets_no_other_card(desk):
    (_, approval), (_, other) = desk.ask(), desk.ask()
    session, page = Session(desk.approver), f"approvals/{approval}"
    for _ in range(2):
        assert (
            session.post(page, decision="deny", csrf=session.csrf).headers["Location"] == f"/console/{page}"
        )
    assert b'name="decision"' not in session.get(page).content
    assert session.post(page, decision="approve", csrf=session.csrf).status == 409
    assert (desk.pending(), len(desk.server.details("approval_denied"))) == ([other], 1)


def test_allowed_hosts_and_waived_limits_are_shown_as_they_hold(own_server):
    config = 'gate.ask = ["tee"]\nwaive = ["memory"]\nnetwork.allow = ["data.invalid"]'
    desk = Desk(own_server, config)
    box = desk.api.sandbox()
    _, approval = desk.ask()
    session = Session(own_server.admin)
    pages = "confinement", "approvals", f"approvals/{approval}", f"sandboxes/{box.id}"
    shown = [session.get(page).content.decode() for page in pages]
    for text in *shown, own_server.command("approvals", "list").output:
        assert "data.invalid" in text
        assert "no memory limit, 512M of disk" in text
        assert "1G" not in text
    assert b"data.invalid" in session.get(f"runs/{box.sh('true')['id']}").content


def test_the_audit_page_searches_by_event_id_and_time(server, api):
    run, other = api.fresh.sh("true")["id"], api.fresh.sh("true")["id"]
    session = Session(server.client(None, "--role", "audit"))

    def events(**query):
        page = session.get(f"audit?{urlencode(query)}").content.decode()
        return re.findall(r'<td class="event">(.*?)</td>', page)

    assert events(text=run, since="1h") == ["Run finished", "Run started"]
    assert events(text=other, event="Run Started") == ["Run started"]
    assert events(tenant=api.tenant, event="token_created") == ["Token created"]
    assert events(tenant=api.tenant, until="1h") == events(since="2999-01-01") == []


def test_the_audit_page_finds_what_lies_far_apart_in_a_long_log(own_server):
    own_server.client()
    own_server.sql("""
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 45000)
        INSERT INTO audit (time, event, details, hash)
        SELECT 0, 'network_allowed', json_object('host', iif(i % 300, 'often', 'seldom'), 'port', i), ''
        FROM n
    """)
    session = Session(own_server.start("").admin)
    first = session.get("audit?text=seldom").content.decode()
    second = session.get(
        f"audit?text=seldom&before={re.search('before=([0-9]+)', first)[1]}"
    ).content.decode()
    assert [int(port) for port in re.findall(r"seldom:(\d+)", first + second)] == list(range(45000, 0, -300))
    assert "Older" not in second


def test_an_auditor_reads_the_code_of_an_approval_but_not_its_data(desk):
    data = {"env": {"KEY": "secret-1"}, "stdin": "secret-2", "files": [{"path": "a", "content": "secret-3"}]}
    _, approval = desk.ask(**data)
    auditor, approver = Session(desk.server.client(None, "--role", "audit")), Session(desk.approver)

    def secrets(session, page):
        text = session.get(page).content.decode()
        assert desk.script in text
        return len(re.findall(r"secret-\d", text))

    for page in "approvals", f"approvals/{approval}":
        assert (secrets(auditor, page), secrets(approver, page)) == (0, 3)
    desk.decide(approval, "deny").ok()
    assert secrets(auditor, f"approvals/{approval}") == 0


def test_a_queued_run_is_shown_as_queued(own_server, scratch):
    server = own_server.start(SMALL)
    api, session = server.client(), Session(server.admin)
    holder = fill(server, api)
    waiting = api.fresh.start("true")
    wait_until(lambda: queued(api), "it is in the queue")

    def badges(page):
        return re.findall(r">(queued|running)</span>", session.get(page).content.decode())

    assert badges("runs") == ["queued", "running"]
    assert (badges(f"runs/{waiting}"), badges(f"runs/{holder}")) == (["queued"], ["running"])
    flags = "--url", server.url, "--token-file", scratch.file("token", server.admin.token)
    table = server.shutfast.call("runs", "list", *flags).output
    assert re.findall("queued|running", table) == ["queued", "running"]
