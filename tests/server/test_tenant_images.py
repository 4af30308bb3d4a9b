"""What keeps one tenant's images and logins from another. Every registry is on loopback."""

import pytest

from support.command import printed
from support.host import wait_until
from support.oci import Layout, listed, store_of
from support.registry import BASIC, Answer, answering, logins_for
from support.server import one_user
from support.small_image import SHOW_MARK, marked_layer, open_registry, store_marked

NAME = "localhost/acme/a:1"


@pytest.fixture
def private():
    """A registry that gives its one image only for a login."""
    layout = Layout()
    manifest = layout.image(marked_layer("private"))

    def answer(request):
        if request.headers["Authorization"] != BASIC:
            return Answer(401, {"WWW-Authenticate": 'Basic realm="tests"'})
        wanted = manifest["digest"] if "/manifests/" in request.path else request.path.rpartition("/")[2]
        return Answer(200, body=layout.blobs.get(wanted, b"{}"))

    with answering(answer) as site:
        yield site


def test_a_private_image_is_its_tenants_alone_even_beside_an_engine(own_server, scratch, private):
    docker = scratch.file("engines/docker", '#!/bin/sh\necho "$@" >> "$0.calls"\n', mode=0o755)
    own_server.shutfast = own_server.shutfast.with_env(PATH=f"{docker.parent}:/usr/bin:/bin")
    scratch.file("home/.docker/config.json", logins_for(private.host))
    logins = scratch.file("etc/acme.json", logins_for(private.host))
    own_server.start(f'images = ["{private.host}/*"]\ntenants.acme.registries.logins = "{logins}"')
    acme, other = own_server.client("acme"), own_server.client("other")
    image = f"{private.host}/tool:1"
    wait_until(lambda: acme.fresh.sh(SHOW_MARK, image=image)["pooled"], "a run comes from the pool")
    assert printed(acme.sandbox(image=image).sh(SHOW_MARK)) == "private"

    stored = listed(own_server.shutfast, "--tenant", "acme")[image]
    private.seen.clear()
    for name in image, f"{private.host}/tool@{stored['digest']}", stored["id"], stored["id"][7:19]:
        other.fresh.submit(command=["sh"], image=name).refusal("denied")
        other.post("/v1/sandboxes", {"image": name}).refusal("denied")
    assert {request.headers["Authorization"] for request in private.seen} == {None}
    assert not docker.with_suffix(".calls").exists()


@one_user
def test_no_profile_may_grant_a_tenants_logins_or_the_stores_place(own_server, scratch):
    logins, plain = scratch.folder("logins") / "acme.json", scratch.folder("plain")
    tenant = f'\ntenants.acme.registries.logins = "{logins}"'
    own_server.configure(f'filesystem.read = ["{logins.parent}"]' + tenant)
    assert "not a file" in own_server.refusal()
    scratch.file("logins/acme.json", "{}")
    assert "holds a secret" in own_server.refusal()

    real, link = scratch.folder("data"), scratch.path / "link"
    link.symlink_to(real)
    own_server.shutfast = own_server.shutfast.with_env(XDG_DATA_HOME=link)
    own_server.configure(f'images = ["{NAME}"]\nfilesystem.read = ["{real}"]')
    assert "the image store" in own_server.refusal()
    own_server.start(f'images = ["{NAME}"]\nfilesystem.read = ["{plain}"]' + tenant)


@one_user
def test_a_removed_image_is_pulled_again_and_a_dead_registry_is_not_the_servers_fault(own_server):
    shutfast = own_server.shutfast
    with open_registry("pulled") as registry:
        image = f"{registry.host}/tool:1"
        api = own_server.start(f'images = ["{registry.host}/*"]').client()
        wait_until(lambda: api.fresh.sh(SHOW_MARK, image=image)["pooled"], "a run comes from the pool")
        for _ in range(3):
            assert shutfast.call("image", "remove", image, "--tenant", api.tenant).output
            assert printed(api.fresh.sh(SHOW_MARK, image=image)) == "pulled"
        as_the_server = "--tenant", "acme", "--config", own_server.config
        assert shutfast.call("image", "pull", image, *as_the_server).output
    with answering(lambda _: Answer(418)) as broken:
        own_server.reload(f'images = ["{broken.host}/*"]').ok(204)
        reply = api.fresh.submit(command=["sh"], image=f"{broken.host}/tool:1")
        assert "could not be pulled" in reply.refusal("isolation_unavailable")


def test_a_stopped_sandbox_keeps_its_image_until_it_is_deleted(own_server):
    shutfast = own_server.shutfast
    store_marked(shutfast, NAME, "old")
    api = own_server.start(f'pull = false\nimages = ["{NAME}"]').client()
    box = api.sandbox(image=NAME)
    printed(box.sh("echo kept > /kept"))
    own_server.stop()
    store_marked(shutfast, NAME, "new")
    assert shutfast.call("image", "remove", NAME).output
    assert listed(shutfast)[None]["pinned_by"]

    box = own_server.start().again(api).attach(box.id)
    assert printed(box.sh(f"{SHOW_MARK}; read kept < /kept; echo $kept")) == "old\nkept"
    box.call("DELETE", "").ok(204)
    wait_until(
        lambda: shutfast.call("image", "collect").output and not list(store_of(shutfast).glob("layers/*")),
        "the image is collected",
    )


@one_user
def test_a_profile_can_name_its_image_by_an_id(own_server):
    store_marked(own_server.shutfast, NAME, "a")
    stored_id = listed(own_server.shutfast)[NAME]["id"]
    api = own_server.start(f'pull = false\nimage = "{stored_id}"').client()
    assert [printed(place.sh(SHOW_MARK)) for place in (api.fresh, api.sandbox())] == ["a", "a"]
