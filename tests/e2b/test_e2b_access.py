"""Who may call E2B's routes: API keys, a sandbox's own tokens, and the hosts that stand for them."""

import base64
import hashlib
import re
import time

from support import REPOSITORY
from support.e2b import E2bApi, E2bBox, e2b_error
from support.host import wait_until
from support.server import one_user

pytestmark = one_user

# A well-formed request for each route of one sandbox, and the status that its owner gets.
OWN = [
    ("GET", "", None, 200),
    ("GET", "/metrics", None, 200),
    ("PUT", "/network", {}, 204),
    ("POST", "/timeout", {"timeout": 600}, 204),
    ("POST", "/fork", {}, 201),
    ("POST", "/snapshots", {}, 201),
    ("POST", "/connect", {}, 200),
    ("POST", "/pause", {}, 204),
    ("POST", "/resume", {}, 201),
    ("DELETE", "", None, 204),
]


def control_source():
    return (REPOSITORY / "crates/server/src/compat/e2b/control/mod.rs").read_text()


def health(box, **headers):
    sent = {name.replace("_", "-"): value for name, value in headers.items()}
    return box.api.client.with_token(None).get("/e2b/health", headers=sent)


def test_a_sandboxs_routes_answer_only_its_own_tenants_run_token(server, stranger, e2b_box):
    assert {f"/{name}" for name in re.findall(r'beneath\("(\w+)"\)', control_source())} <= {
        it[1] for it in OWN
    }
    client = e2b_box.api.client
    turned_away = [
        (client.with_token(client.token[:-4] + "zzzz"), 401),
        (client.with_token(e2b_box.created["envdAccessToken"]), 401),
        (server.client(client.tenant, "--role", "approve"), 403),
        (stranger, 404),
        (server.admin, 404),
    ]
    for method, suffix, body, _ in OWN:
        for outsider, status in turned_away:
            e2b_error(E2bBox(E2bApi(outsider), e2b_box.created).control(method, suffix, body), status)
    for method, suffix, body, status in OWN:
        assert e2b_box.control(method, suffix, body).status == status, (method, suffix)
    events = {entry["event"] for entry in server.audit("--tenant", client.tenant)}
    assert {f"sandbox_{what}" for what in ["created", "extended", "paused", "resumed", "removed"]} <= events
    assert {"sandbox_network_changed", "snapshot_created"} <= events


def test_no_route_is_open_and_no_route_of_the_api_takes_a_sandboxs_token(server, e2b_box):
    source = "".join(path.read_text() for path in REPOSITORY.glob("crates/server/src/compat/e2b/**/*.rs"))
    routes = {re.sub(r"\{.*?}", e2b_box.id, path) for path in re.findall(r'"(/e2b/[^"]+)"', source)}
    assert {"/e2b/health", "/e2b/v2/sandboxes"} <= routes
    for route in routes:
        assert server.anonymous.post(route, headers={"E2b-Sandbox-Id": e2b_box.id}).status == 401, route
    for route in ["/v2/sandboxes", f"/sandboxes/{e2b_box.id}", "/snapshots"]:
        e2b_error(e2b_box.call("GET", route), 401)
    for name in ["envdAccessToken", "trafficAccessToken"]:
        server.anonymous.with_token(e2b_box.created[name]).get("/v1/sandboxes").refusal("unauthorized")


def test_a_list_has_only_its_own_tenants_sandboxes_of_this_protocol(api, stranger, e2b_box):
    api.sandbox()
    snapshot = e2b_box.control("POST", "/snapshots", {"name": "ours"}).ok(201)["snapshotID"]
    assert [it["sandboxID"] for it in e2b_box.api.call("GET", "/v2/sandboxes").ok()] == [e2b_box.id]
    for route in ["/sandboxes", "/v2/sandboxes", "/snapshots"]:
        assert E2bApi(stranger).call("GET", route).ok() == []
    for name in [snapshot, "ours"]:
        e2b_error(E2bApi(stranger).submit(templateID=name), 404)
        assert E2bApi(stranger).call("DELETE", f"/templates/{name}").status == 404
        e2b_box.api.create(templateID=name)


def test_a_sandboxs_token_reaches_only_that_sandbox(e2b_api, e2b_box):
    other, token = e2b_api.create(), e2b_box.created["envdAccessToken"]
    assert health(e2b_box, X_Access_Token=token).status == 204
    e2b_error(health(other, X_Access_Token=token, E2b_Sandbox_Id=other.id), 401)
    for forged in [
        token.replace(e2b_box.native.id, other.native.id),
        token[:-1] + ("0" if token[-1] != "0" else "1"),
        token[:-2],
        e2b_box.created["trafficAccessToken"],
        e2b_box.created["trafficAccessToken"].replace("traffic", "access"),
    ]:
        e2b_error(health(e2b_box, X_Access_Token=forged), 401)
    e2b_error(health(e2b_box, E2b_Traffic_Access_Token=e2b_box.created["trafficAccessToken"]), 401)


def test_a_sandboxs_tokens_outlive_a_restart_and_end_with_their_api_key(own_server):
    server = own_server.start("")
    first = server.client()
    box = E2bApi(first).create()
    second = server.client(first.tenant)
    shared = E2bBox(E2bApi(second), box.created).control("POST", "/connect").ok()
    server.stop()
    stored = b"".join(path.read_bytes() for path in [*server.state.glob("*.db*"), server.log_file])
    for secret in [box.created["envdAccessToken"], box.created["trafficAccessToken"], box.id]:
        assert secret[-24:].encode() not in stored
    assert (server.state / "signing.key").stat().st_mode & 0o777 == 0o600

    server.start()
    box, shared = (
        E2bBox(E2bApi(server.again(first)), box.created),
        E2bBox(E2bApi(server.again(second)), shared),
    )
    assert box.call("GET", "/health").status == 204
    assert server.command("token", "revoke", first.token.replace("sf_", "e2b_")).status == 0
    e2b_error(box.call("GET", "/health"), 401)
    assert shared.call("GET", "/health").status == 204
    refusal = {"route": "GET /e2b/health", "code": "unauthorized", "skipped": 0}
    wait_until(lambda: refusal in server.details("refused"), "the refusal is recorded")


def test_a_new_signing_key_ends_the_tokens_and_loses_no_sandbox(own_server):
    server = own_server.start("")
    client = server.client()
    box = E2bApi(client).create()
    box.native.put("file", b"kept").ok()
    box.control("POST", "/pause").ok(204)
    server.stop()
    key = server.state / "signing.key"
    key.write_bytes(b"")
    server.start()
    api = E2bApi(server.again(client))
    assert "signing.key is damaged" in e2b_error(api.submit(), 500)
    box = E2bBox(api, box.created)
    assert api.client.sandbox_ids() == [box.native.id]

    key.unlink()
    connected = box.control("POST", "/connect").ok(201)
    e2b_error(box.call("GET", "/health"), 401)
    under_old_id = E2bBox(api, connected | {"sandboxID": box.id})
    assert under_old_id.call("GET", "/files", path="file").content == b"kept"


def test_a_sandboxs_token_counts_toward_its_tenants_rate(own_server):
    server = own_server.start("tenants.slow.requests_per_second = 1")
    box = E2bApi(server.client("slow")).create()
    wait_until(lambda: box.call("GET", "/health").status == 429, "a request is over the rate")


def test_hosts_stand_for_the_api_and_for_a_sandbox(own_server):
    server = own_server.start('server.sandbox_domain = "boxes.test"')
    api = E2bApi(server.client())
    headers = {"Host": "API.boxes.test", "X-API-Key": api.client.token}
    created = server.anonymous.post("/sandboxes", {"templateID": "base"}, headers=headers).ok(201)
    assert created["domain"] == "boxes.test"
    assert re.fullmatch(r"[0-9a-z]{1,57}", created["sandboxID"])
    assert api.client.get("/v1/sandboxes", headers={"Host": "api.boxes.test"}).status == 200

    def ask(sandbox_id, path):
        headers = {"Host": f"49983-{sandbox_id}.boxes.test", "X-Access-Token": created["envdAccessToken"]}
        return server.anonymous.get(path, headers=headers | {"X-API-Key": api.client.token}).status

    assert ask(created["sandboxID"], "/health") == 204
    assert ask(api.create().id, "/health") == 401
    for path in ["/sandboxes", "/e2b/sandboxes", "/console", "/healthz"]:
        assert ask(created["sandboxID"], path) >= 400, path


def test_with_no_domain_in_the_config_clients_are_told_localhost(server, e2b_box):
    assert e2b_box.created["domain"] == f"localhost:{server.anonymous.address[1]}"


def test_a_signed_url_is_good_only_for_what_was_signed(server, e2b_box):
    for name in ["signed", "other"]:
        e2b_box.native.put(name, name.encode())

    def signed(expiry):
        text = f"signed:read::{e2b_box.created['envdAccessToken']}:{expiry}"
        signature = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        return {"path": "signed", "signature": f"v1_{signature}", "signature_expiration": expiry}

    query = signed(int(time.time()) + 600)
    assert server.anonymous.get("/files", **query).content == b"signed"
    for change in [{"path": "other"}, {"username": "root"}, {"signature_expiration": 2**40}]:
        e2b_error(server.anonymous.get("/files", **query | change), 401)
    e2b_error(server.anonymous.post("/files", b"new", **query), 401)
    e2b_error(server.anonymous.get("/files", **signed(int(time.time()) - 5)), 401)
