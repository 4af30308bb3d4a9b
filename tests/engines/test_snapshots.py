"""Engines and clusters have no overlays of ours, so their sandboxes are rolled back and forked by copying."""

import pytest

from support.command import printed
from support.engines import beside_engines, config_for
from support.users import USERS


@pytest.mark.parametrize("user", USERS[:1], ids=str)
@pytest.mark.parametrize("name", ["podman", "kubernetes"])
def test_a_sandbox_is_rolled_back_and_forked(own_server, name):
    own_server.shutfast = beside_engines(own_server.shutfast)
    api = own_server.start(config_for(name)).client()
    box = api.sandbox()
    printed(box.sh("mkdir folder && echo first > folder/file"))
    snapshot = box.snapshot()["id"]
    printed(box.sh("echo second >> folder/file"))
    (made,) = box.call("POST", "/fork", {"count": 1}).ok(201)["sandboxes"]
    assert box.rollback(snapshot).ok()["restored_by"] == made["restored_by"] == "copy"
    for each, lines in (box, ["first"]), (api.attach(made["id"]), ["first", "second"]):
        assert printed(each.sh("echo last >> folder/file && cat folder/file")).split() == [*lines, "last"]
        each.call("DELETE").ok(204)
