"""What E2B's API does, where that is not just what its clients expect."""

from datetime import datetime, timedelta

import pytest

from support import web
from support.e2b import E2bApi, E2bBox, e2b_error
from support.host import wait_until
from support.server import one_user

pytestmark = one_user


def life(described):
    return datetime.fromisoformat(described["endAt"]) - datetime.fromisoformat(described["startedAt"])


def state(box):
    return box.control("GET").ok()["state"]


def test_what_is_above_the_operators_limits_is_lowered_and_the_reply_says_so(e2b_api):
    box = e2b_api.create(timeout=2**63, memoryMB=1 << 20, cpuCount=1000, network={"allowPublicTraffic": True})
    assert (life(box.created), box.created["memoryMB"]) == (timedelta(days=1), 1024)
    assert box.created["network"]["allowPublicTraffic"] is False
    for word in ["timeout", "memory", "CPUs", "no host", "traffic token"]:
        assert word in " ".join(box.created["notes"])
    assert "sandbox_ttl" in box.control("POST", "/timeout", {"timeout": 10**9}).headers["Shutfast-Note"]
    modest = e2b_api.create(memoryMB=256, allow_internet_access=False).created
    assert (life(modest), modest["memoryMB"], modest["notes"]) == (timedelta(minutes=5), 256, [])
    assert modest["shutfast"]["enforcement"]["isolation"] == "full"


def test_what_shutfast_cannot_do_is_refused_by_name(e2b_api, e2b_box):
    refusals = [
        ("MCP", e2b_api.submit(mcp={})),
        ("volumes", e2b_api.submit(volumeMounts=[{"name": "a", "path": "/a"}])),
        ("identity", e2b_api.submit(iam={"tokens": {"a": {}}})),
        ("paused", e2b_api.submit(pausedRetentionSeconds=3600)),
        ("rules", e2b_api.submit(network={"rules": {"a.test": []}})),
        ("egressProxy", e2b_box.control("PUT", "/network", {"egressProxy": {"address": "a.test:1"}})),
        ("httpsPorts", e2b_api.submit(network={"httpsPorts": [8443]})),
        ("volumes", e2b_api.call("POST", "/volumes", {"name": "a"})),
        ("secrets", e2b_api.call("GET", "/secrets/a")),
        ("memory", e2b_box.control("POST", "/snapshots", {"memory": True})),
        ("memory", e2b_box.control("POST", "/connect", {"memoryMB": 512})),
    ]
    for word, reply in refusals:
        assert word in e2b_error(reply, 400)
    assert e2b_api.client.sandbox_ids() == [e2b_box.native.id]
    e2b_api.create(volumeMounts=[], iam={}, mcp=None, network={"rules": {}}, secure=False)


def test_bad_input_names_its_cause(e2b_api):
    assert "`timeout`" in e2b_error(e2b_api.submit(timeout=-1), 400)
    assert "denyOut" in e2b_error(e2b_api.submit(network={"denyOut": ["10.0.0.0/99"]}), 400)
    assert "256K" in e2b_error(e2b_api.submit(metadata={"a": "x" * 300_000}), 413)
    assert "no template" in e2b_error(e2b_api.submit(templateID="absent"), 404)
    assert "state" in e2b_error(e2b_api.call("GET", "/v2/sandboxes", state="asleep"), 400)
    for sandbox_id in ["short", "%C3%A9" * 30, "0" * 48]:
        e2b_error(e2b_api.call("GET", f"/sandboxes/{sandbox_id}"), 404)


def test_a_request_that_is_sent_again_with_its_key_makes_one_sandbox(e2b_api):
    def create(key):
        reply = e2b_api.call("POST", "/v2/sandboxes", {"templateID": "base"}, {"Idempotency-Key": key})
        return reply.ok(201)["sandboxID"]

    assert create("one") == create("one") != create("two")
    assert len(e2b_api.client.sandbox_ids()) == 2


def test_a_page_keeps_its_place_when_its_last_sandbox_is_killed(e2b_api):
    boxes = {box.id: box for box in [e2b_api.create() for _ in range(3)]}
    ids = [it["sandboxID"] for it in e2b_api.call("GET", "/v2/sandboxes").ok()]
    first = e2b_api.call("GET", "/v2/sandboxes", limit=2)
    boxes[ids[1]].control("DELETE").ok(204)
    rest = e2b_api.call("GET", "/v2/sandboxes", limit=2, nextToken=first.headers["X-Next-Token"])
    assert [it["sandboxID"] for it in first.ok() + rest.ok()] == ids
    assert "X-Next-Token" not in rest.headers
    assert "envdAccessToken" not in rest.ok()[0]


def test_a_timeout_kills_or_pauses_and_use_resumes_only_if_asked(e2b_api):
    killed, paused = e2b_api.create(), e2b_api.create(autoPause=True, autoPauseMemory=False)
    waking = e2b_api.create(autoPause=True, autoResume={"enabled": True})
    for box in killed, paused, waking:
        box.native.python("kept = 1")
        box.control("POST", "/timeout", {"timeout": 0}).ok(204)
    wait_until(lambda: state(paused) == state(waking) == "paused", "both are paused")
    for box in killed, paused:
        assert "was not found" in e2b_error(box.call("GET", "/health"), 502)
    assert waking.call("GET", "/health").status == 204
    assert (state(waking), waking.native.python("print(kept)")["stdout"]) == ("running", "1\n")
    assert paused.control("GET").ok()["pauseMode"] == "filesystem"
    assert "no earlier processes" in paused.control("POST", "/connect").ok(201)["notes"][0]
    assert paused.native.python("kept")["exit_code"] == 1


def test_connecting_without_memory_ends_a_paused_sandboxs_processes_only(e2b_box):
    e2b_box.native.python("kept = 1")
    e2b_box.control("POST", "/connect", {"memory": False}).ok(200)
    assert e2b_box.native.python("kept")["exit_code"] == 0
    e2b_box.control("POST", "/pause").ok(204)
    e2b_error(e2b_box.control("POST", "/pause"), 409)
    e2b_box.control("POST", "/connect", {"memory": False}).ok(201)
    assert e2b_box.native.python("kept")["exit_code"] == 1


def test_a_fork_and_a_snapshot_keep_the_profile_and_say_that_they_copy_only_files(own_server):
    config = 'profiles.small.limits.memory = "200M"\ntenants.ann.profiles = ["default", "small"]'
    api = E2bApi(own_server.start(config).client("ann"))
    box = api.create(templateID="small", metadata={"job": "one"}, allow_internet_access=False)
    box.native.put("file", b"kept")
    [forked] = box.control("POST", "/fork", {"timeout": 60}).ok(201)
    snapshot = box.control("POST", "/snapshots").ok(201)
    assert "only files" in forked["notes"][0]
    assert "only files" in snapshot["notes"][0]
    fork = E2bBox(api, forked["sandbox"])
    assert (fork.created["metadata"], fork.created["network"]["denyOut"]) == ({"job": "one"}, ["0.0.0.0/0"])
    assert life(fork.created) < timedelta(minutes=4)
    for copy in fork, api.create(templateID=snapshot["snapshotID"]):
        assert (copy.created["memoryMB"], copy.native.get("file").content) == (200, b"kept")
        assert copy.call("GET", "/health").status == 204


@pytest.fixture
def sites():
    with web.site() as listed, web.site() as also_listed, web.site() as unlisted:
        yield listed, also_listed, unlisted


def test_an_open_network_is_the_profiles_allow_list_and_can_only_be_narrowed(own_server, sites):
    listed, also_listed, unlisted = sites
    server = own_server.start(f'network.allow = ["{listed.host}", "{also_listed.host}"]')
    api = E2bApi(server.client())

    def reached(box):
        printed = box.native.python(web.fetching(*(site.url for site in sites)))["stdout"]
        return [line == "hello" for line in printed.splitlines()]

    box = api.create(allow_internet_access=True, network={"allowOut": ["0.0.0.0/0"]})
    assert reached(box) == [True, True, False]
    narrowed = {"denyOut": ["0.0.0.0/0"], "allowOut": [listed.host, unlisted.host]}
    box.control("PUT", "/network", narrowed).ok(204)
    assert reached(box) == [True, False, False]
    box.control("PUT", "/network", {}).ok(204)
    assert reached(box) == [True, True, False]
    assert reached(api.create(allow_internet_access=False)) == [False, False, False]
    assert unlisted.seen == []
