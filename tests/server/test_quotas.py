"""A quota stops its own tenant, and only until there is room."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support.command import printed
from support.host import wait_until
from support.server import one_user

pytestmark = one_user


def check_over_quota(reply):
    reply.refusal("quota_exceeded")
    assert int(reply.headers["Retry-After"]) > 0


def test_sandboxes_are_counted_even_when_asked_for_at_once(own_server):
    server = own_server.start("tenants.acme = { sandboxes = 2 }")
    api = server.client("acme")
    assert api.get("/v1/runtime").ok()["quotas"]["sandboxes"] == 2
    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(pool.map(lambda _: api.post("/v1/sandboxes", {}).status, range(8)))
    assert statuses == [201] * 2 + [429] * 6
    server.client("other").sandbox()
    server.restart()
    api = server.again(api)
    check_over_quota(api.post("/v1/sandboxes", {}))
    api.attach(api.sandbox_ids()[0]).call("DELETE").ok(204)
    api.sandbox()


def test_snapshots_are_counted(own_server):
    api = own_server.start("tenants.acme = { snapshots = 1 }").client("acme")
    box = api.sandbox()
    first = box.snapshot()
    check_over_quota(box.call("POST", "/snapshots"))
    api.delete(f"/v1/snapshots/{first['id']}").ok(204)
    box.snapshot()


def test_runs_and_file_calls_each_have_a_count(own_server, sleeper):
    server = own_server.start("tenants.acme = { concurrent_runs = 2 }")
    api = server.client("acme")
    box = api.sandbox()
    runs = [box.start(str(sleeper)), api.fresh.start(str(sleeper))]
    for reply in box.submit(command=["touch", "ran"]), api.fresh.submit(code="1"):
        check_over_quota(reply)
    assert printed(server.client("other").fresh.sh("echo served")) == "served"
    box.put("file", b"").ok()
    api.cancel(runs[0])
    assert box.names() == ["file"]

    def begin_upload():
        return stack.enter_context(api.begin("PUT", f"{box.route}/files?path=slow", 10, b"x"))

    with ExitStack() as stack:
        wait_until(lambda: begin_upload() and box.get("file").status == 429, "uploads fill the count")
        assert printed(box.sh("echo ran")) == "ran"


def test_a_place_is_free_by_the_time_its_answer_arrives(own_server):
    api = own_server.start("tenants.acme = { concurrent_runs = 1 }").client("acme")
    box = api.sandbox()
    for _ in range(15):
        assert printed(api.fresh.sh("echo ran")) == printed(box.sh("echo ran"))
        box.put("file", b"x").ok()
        assert box.get("file").content == b"x"
        box.get("absent").refusal("not_found")


def test_the_request_rate_is_held(own_server):
    server = own_server.start("tenants.acme = { requests_per_second = 2 }")
    api, other = server.client("acme"), server.client("other")
    replies = [api.get("/v1/sandboxes") for _ in range(30)]
    assert [reply.status for reply in replies[:2]] == [200, 200]
    check_over_quota(max(replies, key=lambda reply: reply.status))
    assert {other.get("/v1/sandboxes").status for _ in range(30)} == {200}
    wait_until(lambda: api.get("/v1/sandboxes").status == 200, "the tenant is served again")


def test_open_requests_are_counted(own_server):
    server = own_server.start("tenants.acme = { concurrent_runs = 1 }")
    api = server.client("acme")
    route = f"/v1/runs/{api.fresh.start('sleep 30')}?wait=30s"
    with ExitStack() as stack:

        def is_full_with_one_more():
            stack.enter_context(api.begin("GET", route, 0))
            return api.get("/v1/sandboxes").status == 429

        assert not any(is_full_with_one_more() for _ in range(60))
        assert any(is_full_with_one_more() for _ in range(20))
        server.client("other").get("/v1/sandboxes").ok()
    wait_until(lambda: api.get("/v1/sandboxes").status == 200, "the tenant is served again")
