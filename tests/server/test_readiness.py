"""What the server says, and whom it still serves, when it runs short of something."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.command import printed
from support.host import wait_until
from support.server import one_user


def start_with_open_files(server, limit, config=""):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    server.shutfast = server.shutfast.under(lower_limit)
    return server.start(config)


def open_files(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def fill_share(api):
    """Creates sandboxes until one is refused, and returns the refusal."""
    for _ in range(200):
        if (reply := api.post("/v1/sandboxes", {})).status != 201:
            return reply
    raise AssertionError("no sandbox was refused")


def wait_until_ready(server):
    wait_until(lambda: server.anonymous.get("/readyz").status == 200, "it is ready again")


@pytest.mark.parametrize("has_grants", [False, True], ids=["plain", "grants"])
def test_one_tenant_cannot_take_every_descriptor(own_server, scratch, has_grants):
    grants = f'filesystem.write = ["{scratch.folder("data")}"]\nnetwork.allow = ["localhost:1"]'
    server = start_with_open_files(own_server, 1024, grants if has_grants else "")
    hog, other = server.client(), server.client()
    route = f"/v1/runs/{hog.fresh.start('sleep 60')}?wait=30s"
    with ThreadPoolExecutor(16) as threads:
        refusals = [reply.refusal("quota_exceeded") for reply in threads.map(fill_share, [hog] * 16)]
    assert all("limit of 1024 open files" in refusal for refusal in refusals)
    assert len(hog.sandbox_ids()) >= 20
    assert open_files(server) < 640
    with ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(hog.begin("GET", route, 0))
        assert printed(other.sandbox().sh("echo served")) == printed(other.fresh.sh("echo served"))
        server.anonymous.get("/readyz").ok()


@one_user
def test_it_is_not_ready_while_tenants_together_hold_every_descriptor(own_server):
    server = start_with_open_files(own_server, 256)
    tenants = []
    while server.anonymous.get("/readyz").status == 200:
        assert len(tenants) < 10
        tenants.append(server.client())
        fill_share(tenants[-1])
    assert len(tenants) > 1
    latecomer = server.client()
    for reply in server.anonymous.get("/readyz"), latecomer.fresh.submit(command=["true"]):
        assert "limit of 256 open files" in reply.refusal("isolation_unavailable")
    for sandbox in tenants[0].sandbox_ids():
        tenants[0].attach(sandbox).call("DELETE").ok(204)
    wait_until_ready(server)
    assert printed(latecomer.fresh.sh("echo served")) == "served"


@one_user
def test_it_is_not_ready_while_no_sandbox_can_start(own_server, scratch):
    folder = scratch.folder("data")
    api = own_server.start(f'filesystem.read = ["{folder}"]').client()
    folder.rmdir()
    api.fresh.submit(command=["true"]).refusal("isolation_unavailable")
    said = own_server.anonymous.get("/readyz").refusal("isolation_unavailable")
    assert "can be started" in said
    assert str(folder) not in said
    scratch.folder("data")
    wait_until_ready(own_server)


@one_user
def test_one_broken_profile_leaves_it_ready(own_server, scratch):
    folder = scratch.folder("data")
    config = f'profiles.data.filesystem.read = ["{folder}"]\ntenants.acme.profiles = ["data"]'
    api = own_server.start(config).client("acme")
    folder.rmdir()
    api.fresh.submit(command=["true"]).refusal("isolation_unavailable")
    own_server.anonymous.get("/readyz").ok()


@one_user
def test_it_is_not_ready_while_no_workspace_can_be_made(own_server):
    workspaces = own_server.start().state / "workspaces"
    moved = workspaces.rename(own_server.state / "moved")
    assert "workspace" in own_server.anonymous.get("/readyz").refusal("isolation_unavailable")
    moved.rename(workspaces)
    own_server.anonymous.get("/readyz").ok()


@one_user
def test_it_is_not_ready_while_it_drains(own_server):
    box = own_server.start().client().sandbox()
    with box.send(command=["sleep", "30"]):
        wait_until(box.in_progress, "a run holds the server up")
        own_server.process.terminate()
        wait_until(lambda: own_server.anonymous.get("/readyz").status == 503, "it drains")
        own_server.anonymous.get("/readyz").refusal("shutting_down")
