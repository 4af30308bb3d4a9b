"""On a shared server, a tenant sees its own changes, and only the operator applies them."""

from review.reviewing import Reviewer, paths
from support.server import Server


def serve(server: Server, review: Reviewer) -> None:
    server.start(f'filesystem = {{ workspace = "{review.project.path}", review = true }}')


def test_only_the_operator_applies_a_tenants_changes(own_server: Server, overlay: Reviewer):
    serve(own_server, overlay)
    tenant, stranger = own_server.client(), own_server.client()
    changes = tenant.fresh.sh("echo new > b.txt")["changes"]
    route = f"/v1/changes/{changes['id']}"
    assert "+new" in tenant.get(f"{route}/diff").ok()["patch"]
    assert "operator" in tenant.post(f"{route}/apply").refusal("denied")
    for reply in stranger.get(route), stranger.get(f"{route}/diff"), stranger.delete(route):
        reply.refusal("not_found")
    stranger.post(f"{route}/apply").refusal("not_found")
    own_server.anonymous.get(route).refusal("unauthorized")
    own_server.client(tenant.tenant, "--role", "audit").delete(route).refusal("denied")
    assert stranger.fresh.sh("ls")["stdout"] == "a.txt\n"
    assert own_server.details("changes_refused") == [{"changes": changes["id"]}]

    assert [each["tenant"] for each in overlay.listed()] == [tenant.tenant]
    overlay.apply(changes["id"])
    assert own_server.details("changes_applied") == [{"changes": changes["id"], "digest": changes["digest"]}]
    assert stranger.fresh.sh("cat b.txt")["stdout"] == "new\n"
    assert overlay.stored() == []


def test_a_sandboxs_changes_outlast_a_restart_and_its_removal(own_server: Server, overlay: Reviewer):
    serve(own_server, overlay)
    tenant = own_server.client()
    box = tenant.sandbox()
    route = f"/v1/changes/{box.info()['changes_id']}"
    box.sh("mkdir applied; echo 1 > applied/file")
    overlay.apply(box.info()["changes_id"])
    box.sh("rm -r applied a.txt; echo new > b.txt")
    own_server.restart()
    tenant = own_server.again(tenant)
    box = tenant.attach(box.id)
    assert box.sh("ls")["stdout"] == "b.txt\n"
    box.call("DELETE").ok(204)
    assert paths(tenant.get(route).ok()) == (["b.txt"], [], ["a.txt", "applied/file"])
    tenant.delete(route).ok(204)
    assert len(own_server.details("changes_discarded")) == 1
    assert overlay.project.host("ls").split() == ["a.txt", "applied"]
