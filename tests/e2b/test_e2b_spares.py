"""Sandboxes that are built ahead of their creation."""

import time

from support import web
from support.e2b import E2bApi
from support.host import wait_until
from support.server import one_user

INTERPRETER = {"templateID": "code-interpreter-v1"}


def workspaces(server):
    return {path.name for path in (server.state / "workspaces").glob("sbx_*")}


def create_from_a_spare(server, api, **fields):
    """A spare's folder appears a little before it is ready, so this may take a few sandboxes."""
    made = []

    def took_one():
        if made:
            made.pop().control("DELETE").ok(204)
            time.sleep(0.2)
        waiting = workspaces(server)
        made.append(api.create(**fields))
        return made[0].native.id in waiting

    wait_until(took_one, "a sandbox comes from the pool")
    return made[0]


def test_a_spare_is_used_once_and_only_by_its_own_tenant(own_server):
    server = own_server.start("")
    api = E2bApi(server.client())
    box = create_from_a_spare(server, api, **INTERPRETER)
    assert len(box.native.processes()) == 1
    result = box.native.python("open('file', 'w'); kept = 1; 1 / 0")
    assert "<cell 1>" in result["stderr"]
    assert (result["enforcement"]["isolation"], result["state_lost"]) == ("full", False)

    other = create_from_a_spare(server, api, **INTERPRETER)
    assert other.native.python("import os; print(os.listdir(), 'kept' in dir())")["stdout"] == "[] False\n"
    in_use = {box.native.id, other.native.id}
    wait_until(lambda: workspaces(server) - in_use, "another is waiting")
    waiting = workspaces(server)
    strangers = E2bApi(server.client()).create(**INTERPRETER)
    assert strangers.native.id not in waiting
    server.stop()
    assert workspaces(server) == in_use | {strangers.native.id}


@one_user
def test_a_spare_gets_its_sandboxs_network_rules_and_does_not_outlive_a_reload(own_server):
    with web.site() as site:
        server = own_server.start(f'network.allow = ["{site.host}"]')
        api = E2bApi(server.client())

        def reaches(box):
            return box.native.python(web.fetching(site.url))["stdout"] == "hello\n"

        assert not reaches(create_from_a_spare(server, api, allow_internet_access=False))
        assert reaches(create_from_a_spare(server, api))
        server.reload("").ok(204)
        assert not reaches(api.create())


@one_user
def test_spares_give_way_to_the_tenants_quota(own_server):
    server = own_server.start("tenants.ann.sandboxes = 2")
    api = E2bApi(server.client("ann"))
    ids = {create_from_a_spare(server, api).native.id, api.client.sandbox().id}
    wait_until(lambda: workspaces(server) == ids, "no spare is left")
    assert api.submit().status == 429
