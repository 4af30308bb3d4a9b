"""Boxes that are built ahead of the request."""

import os
import signal
from contextlib import suppress

from support.command import printed
from support.host import is_alive, wait_until
from support.server import one_user


def await_pool(server, count=1):
    """Returns the first process of each waiting box."""
    wait_until(lambda: len(server.first_processes()) == count, f"there are {count} boxes")
    return server.first_processes()


def pooled(api, script="true", **fields):
    """The result of the first run to find a box ready."""
    results = []
    wait_until(
        lambda: results.append(api.fresh.sh(script, **fields)) or results[-1]["pooled"], "a box is ready"
    )
    return results[-1]


def test_a_pooled_box_is_proved_as_a_cold_one_and_used_once(own_server):
    api, script = own_server.start("").client(), "ls -A /tmp .; touch /tmp/left left"
    cold = api.fresh.sh(script, limits={"timeout": "5s"})
    assert not cold["pooled"]
    for _ in range(3):
        ready = pooled(api, script, limits={"timeout": "5s"})
        assert (ready["stdout"], ready["enforcement"]) == (cold["stdout"], cold["enforcement"])
    left = own_server.first_processes()
    own_server.stop()
    assert not any(map(is_alive, left))


@one_user
def test_a_box_serves_only_its_own_tenant_and_limits(own_server):
    api = own_server.start("").client()
    pooled(api)
    assert not own_server.client().fresh.sh("true")["pooled"]
    smaller = api.fresh.sh("df -k --output=size / | tail -n 1", limits={"disk": "2M"})
    assert (smaller["pooled"], printed(smaller)) == (False, "2048")


@one_user
def test_a_changed_policy_or_folder_drops_the_pool(own_server, scratch):
    canary = scratch.canary("data/file")
    api = own_server.start(f'filesystem.read = ["{canary.path.parent}"]').client()
    script = f"cat {canary.path}"
    assert printed(pooled(api, script)) == canary.secret
    canary.path.parent.rename(scratch.path / "withdrawn")
    scratch.file("data/file", "new")
    assert printed(api.fresh.sh(script)) == printed(pooled(api, script)) == "new"
    own_server.reload("").ok(204)
    await_pool(own_server, 0)
    assert api.fresh.sh(script)["stdout"] == ""


@one_user
def test_a_dead_box_means_a_cold_start(own_server):
    api = own_server.start("server.pool = 1").client()
    first = api.fresh.sh("readlink /proc/self/ns/pid")

    def kill_boxes():
        boxes = own_server.first_processes()
        for pid in boxes:
            # The first run's own box may be ending.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return boxes

    wait_until(kill_boxes, "it is killed")
    assert api.fresh.sh("true")["enforcement"] == first["enforcement"]


@one_user
def test_pooled_boxes_count_against_the_quota_and_give_way(own_server):
    api = own_server.start("tenants.acme.sandboxes = 1").client("acme")
    pooled(api)
    await_pool(own_server, 1)
    api.sandbox()
    assert not any(api.fresh.sh("sleep 0.05")["pooled"] for _ in range(3))
    await_pool(own_server, 1)


@one_user
def test_a_pool_of_none_keeps_no_box(own_server):
    api = own_server.start("server.pool = 0").client()
    assert not any(api.fresh.sh("sleep 0.05")["pooled"] for _ in range(3))
    await_pool(own_server, 0)
