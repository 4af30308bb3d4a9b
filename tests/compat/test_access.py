"""Every compatibility route with no token, a wrong role and another tenant's token."""

import re

import pytest

from compat.protocols import FORM, DbGpt, Mcp, Neo, Ship, every_protocol, form
from support import REPOSITORY
from support.server import one_user

pytestmark = one_user

NAME = "the-same-name"
TASK = {"user_id": "user", "task_id": NAME}
WITHIN = {"session_id": f"user_{NAME}"}
OPEN = ["/shipyard/health", "/shipyard-neo/health"]
NEO = "/shipyard-neo/v1"

# A well-formed request for each route, and the status that its owner gets. Those that remove come last.
OWN = {
    DbGpt: [
        ("POST /dbgpt/api/configure", {"body": TASK | {"config_info": {}}}, 200),
        ("POST /dbgpt/api/get_file", {"body": WITHIN | {"file_name": "file"}}, 200),
        ("POST /dbgpt/api/execute", {"body": WITHIN | {"code_type": "", "code_content": "rm file"}}, 200),
        ("POST /dbgpt/api/status", {"body": WITHIN}, 200),
        ("POST /dbgpt/api/manual", {"body": WITHIN | {"action": "open"}}, 200),
        ("POST /dbgpt/api/disconnect", {"body": TASK}, 200),
    ],
    Neo: [
        ("GET {}", {}, 200),
        ("POST {}/keepalive", {}, 200),
        ("POST {}/extend_ttl", {"body": {"extend_by": 1}}, 200),
        ("GET {}/history", {}, 200),
        ("GET {}/history/last", {}, 200),
        ("GET {}/history/{entry}", {}, 200),
        ("PATCH {}/history/{entry}", {"body": {"notes": "new"}}, 200),
        ("GET {}/filesystem/files", {"path": "file"}, 200),
        ("GET {}/filesystem/directories", {}, 200),
        ("GET {}/filesystem/download", {"path": "file"}, 200),
        ("PUT {}/filesystem/files", {"body": {"path": "file", "content": "new"}}, 200),
        ("POST {}/filesystem/upload", {"body": form(path=b"file", file=b"new"), "headers": FORM}, 200),
        ("DELETE {}/filesystem/files", {"path": "file"}, 200),
        ("POST {}/python/exec", {"body": {"code": "open('file', 'w')"}}, 200),
        ("POST {}/shell/exec", {"body": {"command": "rm file"}}, 200),
        ("POST {}/stop", {}, 200),
        ("DELETE {}", {}, 204),
    ],
    Ship: [
        ("GET {}", {}, 200),
        ("GET /shipyard/ship/logs/{id}", {}, 200),
        ("POST {}/extend-ttl", {"body": {"ttl": 600}}, 200),
        ("GET {}/download", {"file_path": "file"}, 200),
        ("POST {}/upload", {"body": form(file=b"new", file_path=b"file"), "headers": FORM}, 200),
        ("POST {}/exec", {"body": {"type": "fs/delete_file", "payload": {"path": "file"}}}, 200),
        ("DELETE {}", {}, 204),
    ],
    Mcp: [],
}
# Those that name nothing of a tenant's.
GENERAL = {
    DbGpt: [
        ("GET /dbgpt", {}, 200),
        ("GET /dbgpt/", {}, 200),
        ("GET /dbgpt/api/health", {}, 200),
        ("GET /dbgpt/api/methods", {}, 200),
        ("GET /dbgpt/api/sessions", {}, 200),
        ("POST /dbgpt/api/connect", {"body": TASK | {"image_type": "bash"}}, 200),
    ],
    Neo: [
        (f"GET {NEO}/profiles", {}, 200),
        (f"GET {NEO}/sandboxes", {}, 200),
        (f"POST {NEO}/sandboxes", {}, 201),
        (f"GET {NEO}/cargos", {}, 400),
        (f"DELETE {NEO}/cargos/any", {}, 400),
        (f"POST {NEO}/skills/payloads", {}, 400),
        ("POST {}/browser/exec", {}, 400),
    ],
    Ship: [("GET /shipyard/ships", {}, 200), ("POST /shipyard/ship", {"body": {"ttl": 60}}, 201)],
    Mcp: [("POST /mcp", {"body": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}}, 200)],
}


class Belongings:
    def __init__(self, protocol, api):
        self.session = protocol(api, NAME)
        self.entry = self.session.submit("printf old > file").ok().get("execution_id")
        self.base = getattr(self.session, "route", "")

    def call(self, client, route, options):
        method, path = route.split()
        path = path.format(self.base, id=self.base.rpartition("/")[2], entry=self.entry)
        headers = self.session.headers | options.get("headers", {})
        return client.call(method, path, **options | {"headers": headers})


def test_these_tests_cover_every_borrowed_route(user):
    files = REPOSITORY.glob("crates/server/src/compat/**/*.rs")
    # E2B's routes are in tests/e2b.
    source = "".join(path.read_text() for path in files if "compat/e2b/" not in str(path))
    served = re.findall(r'\.route\(\s*(?:&format!\()?"([^"]+)"', source)
    served = {
        re.sub(r"\{SANDBOX}|/shipyard/ship/\{id}", "{}", path.replace("{{entry}}", "{entry}"))
        for path in served
    }
    tested = {route.split()[1] for table in (OWN, GENERAL) for rows in table.values() for route, _, _ in rows}
    # That one stands for all that is answered with "not supported".
    # SandboxFusion's routes are in test_sandbox_fusion.py.
    tested |= {"/sandbox-fusion/run_code", "/sandbox-fusion/{token}/run_code"}
    assert served - tested == {*OPEN, NEO + "/{path}"}


@pytest.mark.parametrize("route", OPEN)
def test_a_health_check_needs_no_token_and_tells_nothing(server, route):
    assert server.anonymous.get(route).ok() == {"status": "ok"}


@every_protocol
def test_a_borrowed_route_answers_only_its_own_run_token(server, api, stranger, protocol):
    things, approver = Belongings(protocol, api), server.client(api.tenant, "--role", "approve")
    turned_away = [
        (server.anonymous, 401, "unauthorized"),
        (api.with_token(api.token[:-4] + "zzzz"), 401, "unauthorized"),
        (approver, 403, "denied"),
    ]
    for route, options, _ in GENERAL[protocol] + OWN[protocol]:
        for client, status, code in turned_away:
            reply = things.call(client, route, options)
            assert (reply.status, protocol.refusal(reply)[0]) == (status, code), route
    for route, options, _ in OWN[protocol]:
        for outsider in stranger, server.admin:
            assert protocol.refusal(things.call(outsider, route, options))[0] == "not_found", route
    assert things.session.sh("cat file") == "old"
    for route, options, status in GENERAL[protocol] + OWN[protocol]:
        reply = things.call(api, route, options)
        assert reply.status == status, route
        assert b"not_found" not in reply.body, route


@every_protocol
def test_two_tenants_with_one_session_name_share_nothing(api, stranger, protocol):
    ours, theirs = protocol(api, NAME), protocol(stranger, NAME)
    ours.sh("touch private")
    assert (ours.sh("ls"), theirs.sh("ls")) == ("private", "")


def test_a_listing_has_only_its_own_tenants_and_protocols_sessions(api, stranger):
    def counts(client):
        listings = [
            client.get("/dbgpt/api/sessions").ok()["sessions"],
            client.get(f"{NEO}/sandboxes").ok()["items"],
            client.get("/shipyard/ships").ok(),
        ]
        return [len(listing) for listing in listings]

    for protocol in DbGpt, Neo, Ship, Mcp:
        protocol(api, NAME)
    plain = api.sandbox()
    assert (counts(api), counts(stranger)) == ([1, 1, 1], [0, 0, 0])
    assert Ship.refusal(api.get(f"/shipyard/ship/{plain.id}"))[0] == "not_found"


@pytest.mark.parametrize(
    ("protocol", "route"),
    [(DbGpt, "/dbgpt/api/health"), (Neo, f"{NEO}/profiles"), (Ship, "/shipyard/ships"), (Mcp, "/mcp")],
)
def test_an_unknown_route_or_method_is_refused_in_the_protocols_shape(server, api, protocol, route):
    assert protocol.refusal(server.anonymous.get(f"{route}/more"))[0] == "unauthorized"
    assert protocol.refusal(api.call("PUT", route))[0] == "method_not_allowed"
    code, text = protocol.refusal(api.get(f"{route}/more"))
    assert code == "not_found"
    assert (REPOSITORY / text.split()[-1]).is_file()
