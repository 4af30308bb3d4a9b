"""Every route that /openapi.json lists, with no token, a wrong role and another tenant's token."""

import io
import re
import tarfile

import pytest

from support import REPOSITORY
from support.command import printed
from support.server import one_user

pytestmark = one_user

PUBLIC = {"GET /healthz", "GET /readyz", "GET /openapi.json"}
ANY_ROLE = {"GET /v1/runtime"}
ADMIN = {"GET /v1/audit", "POST /v1/config/reload", "GET /metrics"}
ADMIN |= {"GET /v1/admin/runs", "GET /v1/admin/sandboxes", "GET /v1/admin/statistics"}
# In test_admin.py.
ADMIN_BY_ID = {
    "GET /v1/admin/runs/{}",
    "POST /v1/admin/runs/{}/cancel",
    "GET /v1/admin/sandboxes/{}",
    "POST /v1/admin/sandboxes/{}/stop",
    "DELETE /v1/admin/sandboxes/{}",
}
# In test_approvals.py.
APPROVER = {
    "GET /v1/approvals",
    "GET /v1/approvals/{}",
    "POST /v1/approvals/{}/approve",
    "POST /v1/approvals/{}/deny",
}
# In test_watches.py.
WATCH = {"GET /v1/sandboxes/{}/files/watch"}
# In tests/review/test_server.py.
REVIEW = {
    "GET /v1/changes/{}",
    "GET /v1/changes/{}/diff",
    "POST /v1/changes/{}/apply",
    "DELETE /v1/changes/{}",
}


def empty_archive() -> bytes:
    buffer = io.BytesIO()
    tarfile.open(fileobj=buffer, mode="w").close()
    return buffer.getvalue()


# A well-formed body and query for each route, so that only the token can be at fault.
TENANT = {
    "POST /v1/runs": {"body": {"command": ["true"]}},
    "POST /v1/batches": {"body": {"runs": [{"command": ["true"]}]}},
    "GET /v1/runs": {},
    "GET /v1/runs/{}": {},
    "POST /v1/runs/{}/cancel": {},
    "POST /v1/runs/{}/stdin": {"body": b"x"},
    "POST /v1/runs/{}/signal": {"body": {"signal": "KILL"}},
    "POST /v1/runs/{}/resize": {"body": {"rows": 9, "columns": 9}},
    "GET /v1/runs/{}/events": {},
    "POST /v1/sandboxes": {"body": {}},
    "GET /v1/sandboxes": {},
    "GET /v1/sandboxes/{}": {},
    "DELETE /v1/sandboxes/{}": {},
    "POST /v1/sandboxes/{}/runs": {"body": {"command": ["rm", "file"]}},
    "GET /v1/sandboxes/{}/runs": {},
    "POST /v1/sandboxes/{}/packages": {"body": {"packages": ["absent"]}},
    "POST /v1/sandboxes/{}/extend": {},
    "POST /v1/sandboxes/{}/pause": {},
    "POST /v1/sandboxes/{}/resume": {},
    "GET /v1/sandboxes/{}/usage": {},
    "PUT /v1/sandboxes/{}/network": {"body": {"allow": []}},
    "POST /v1/sandboxes/{}/ports": {"body": {"port": 8000}},
    "GET /v1/sandboxes/{}/interpreters": {},
    "DELETE /v1/sandboxes/{}/interpreters/{}": {},
    "GET /v1/sandboxes/{}/processes": {},
    "DELETE /v1/sandboxes/{}/processes/{}": {},
    "POST /v1/sandboxes/{}/snapshots": {},
    "POST /v1/sandboxes/{}/rollback": {},
    "POST /v1/sandboxes/{}/fork": {"body": {}},
    "GET /v1/snapshots": {},
    "DELETE /v1/snapshots/{}": {},
    "GET /v1/sandboxes/{}/files": {"path": "file"},
    "PUT /v1/sandboxes/{}/files": {"path": "file", "body": b"new"},
    "DELETE /v1/sandboxes/{}/files": {"path": "file"},
    "GET /v1/sandboxes/{}/files/stat": {"path": "file"},
    "GET /v1/sandboxes/{}/files/list": {},
    "POST /v1/sandboxes/{}/files/move": {"path": "file", "to": "moved"},
    "PUT /v1/sandboxes/{}/folders": {"path": "folder"},
    "GET /v1/sandboxes/{}/archive": {},
    "PUT /v1/sandboxes/{}/archive": {"path": "folder", "body": empty_archive()},
}


class Belongings:
    """One of everything that a route can name."""

    def __init__(self, api, sleeper):
        self.api = api
        self.box = api.sandbox()
        self.box.put("file", b"old").ok()
        snapshot = self.box.snapshot()["id"]
        run = self.box.start(f"exec {sleeper}", open_stdin=True, terminal={})
        sleeper.wait_for(1)
        (self.pid,) = [entry["pid"] for entry in self.box.processes() if "sleep" in str(entry["command"])]
        self.ids = {"runs": run, "sandboxes": self.box.id, "snapshots": snapshot}

    def call(self, client, route, **query):
        method, path = route.split()
        if "{}" in path:
            path = path.format(self.ids[path.split("/")[2]], self.pid)
        own = {"body": {"snapshot": self.ids["snapshots"]}} if route.endswith("/rollback") else {}
        return client.call(method, path, **TENANT[route] | own, **query)

    def check_untouched(self):
        assert self.api.sandbox_ids() == [self.box.id]
        assert self.box.names() == ["file"]
        assert self.box.get("file").content == b"old"
        assert [run["id"] for run in self.api.fresh.in_progress()] == [self.ids["runs"]]
        assert len(self.api.get("/v1/snapshots").ok()["snapshots"]) == 1


def test_these_tests_cover_every_route(server):
    paths = server.anonymous.get("/openapi.json").ok()["paths"]
    listed = {f"{method.upper()} {re.sub('{.*?}', '{}', path)}" for path in paths for method in paths[path]}
    tested = PUBLIC | ANY_ROLE | ADMIN | ADMIN_BY_ID | APPROVER | WATCH | REVIEW | set(TENANT)
    assert listed | {"GET /openapi.json"} == tested


def test_every_route_is_in_the_docs(server):
    docs = (REPOSITORY / "docs/api.md").read_text()
    paths = server.anonymous.get("/openapi.json").ok()["paths"]
    assert [path for path in paths if path.removeprefix("/v1/sandboxes/{id}") not in docs] == []


def test_every_shape_that_openapi_names_is_defined(server):
    reply = server.anonymous.get("/openapi.json")
    named = set(re.findall(r'"#/components/schemas/([^"]+)"', reply.body.decode()))
    assert named
    assert named <= set(reply.ok()["components"]["schemas"])


@pytest.mark.parametrize("route", sorted(PUBLIC))
def test_a_public_route_needs_no_token(server, route):
    assert server.anonymous.call(*route.split()).status == 200


@pytest.mark.parametrize("route", TENANT)
def test_a_tenants_route_answers_only_its_own_run_token(server, api, stranger, sleeper, route):
    things = Belongings(api, sleeper)
    things.call(server.anonymous, route).refusal("unauthorized")
    things.call(api.with_token(api.token[:-4] + "zzzz"), route).refusal("unauthorized")
    things.call(server.client(api.tenant, "--role", "approve"), route).refusal("denied")
    things.call(api, route, unheard_of=1).refusal("invalid_request")
    for outsider in stranger, server.admin:
        if "{}" in route:
            things.call(outsider, route).refusal("not_found")
        elif route.startswith("GET"):
            assert list(things.call(outsider, route).ok().values()) == [[]]
    things.check_untouched()
    if route.endswith("/events"):
        api.cancel(things.ids["runs"])
    reply = things.call(api, route)
    if route.endswith("/packages"):
        assert "network.allow" in reply.refusal("denied")
    else:
        assert 200 <= reply.status < 300, reply


@pytest.mark.parametrize("route", sorted(ADMIN))
def test_an_operators_route_answers_only_an_admin(server, api, route):
    server.anonymous.call(*route.split()).refusal("unauthorized")
    api.call(*route.split()).refusal("denied")
    server.client(None, "--role", "approve").call(*route.split()).refusal("denied")
    server.admin.call(*route.split(), unheard_of=1).refusal("invalid_request")
    assert server.admin.call(*route.split()).status in (200, 204)


@pytest.mark.parametrize("role", ["run", "approve", "admin"])
def test_any_role_reads_the_runtime(server, role):
    server.anonymous.get("/v1/runtime").refusal("unauthorized")
    client = server.client(None, "--role", role)
    runtime = client.get("/v1/runtime").ok()
    assert (runtime["tenant"], runtime["role"]) == (client.tenant, role)


def test_an_admin_can_run_code(server):
    assert printed(server.admin.fresh.sh("echo ran")) == "ran"


def test_another_tenants_sandbox_looks_like_one_that_never_was(stranger, box):
    never = box.id[:-6] + "000000"
    theirs = stranger.attach(box.id).call("GET").refusal("not_found")
    assert theirs.replace(box.id, never) == stranger.attach(never).call("GET").refusal("not_found")


def test_a_result_and_a_snapshot_are_for_their_tenant_alone(server, api, stranger, box):
    route = f"/v1/runs/{box.sh('echo private')['id']}"
    snapshot = box.snapshot()["id"]
    stranger.get(route).refusal("not_found")
    stranger.post("/v1/sandboxes", {"snapshot": snapshot}).refusal("not_found")
    colleague = server.client(api.tenant)
    assert printed(colleague.get(route).ok()) == "private"
    colleague.post("/v1/sandboxes", {"snapshot": snapshot}).ok(201)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer ", "Basic {}", "{}", "Bearer {}x", "Bearer \xff"])
def test_a_token_counts_only_as_a_bearer(server, api, header):
    def runtime(value):
        return server.anonymous.get("/v1/runtime", headers={"Authorization": value.format(api.token)})

    runtime(header).refusal("unauthorized")
    runtime("Bearer {}").ok()
