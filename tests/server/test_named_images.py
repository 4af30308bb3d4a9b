"""A request's `image`, and the profile's `images` that allow it. No image's registry is off loopback."""

import threading
from contextlib import ExitStack

import pytest

from support.client import Reply
from support.command import PATIENCE, printed
from support.host import wait_until
from support.oci import listed, store_of
from support.server import one_user
from support.small_image import SHOW_MARK, open_registry, store_marked

A, B, OTHER = "localhost/acme/a:1", "localhost/acme/b:1", "localhost/acme-other/a:1"
NATIVE = 'backend = "native"\npull = false\n'
ALLOWING = NATIVE + 'images = ["localhost/acme/*"]\n'


@pytest.fixture
def server(own_server):
    for name, mark in (A, "a"), (B, "b"), (OTHER, "other"):
        store_marked(own_server.shutfast, name, mark)
    return own_server


def test_each_run_gets_the_image_that_it_names_and_the_log_says_which(server):
    api = server.start(ALLOWING).client()
    runs = [{"command": ["sh", "-c", SHOW_MARK], "image": image} for image in (A, B, None) * 3]
    for results in api.batch_answers(runs), [api.fresh.run(**run) for run in runs]:
        assert [result["stdout"].strip() for result in results] == ["a", "b", ""] * 3
    assert [entry["image"] for entry in server.details("run_started")[-3:]] == [A, B, None]
    assert api.get("/v1/runtime").ok()["profiles"]["default"]["images"] == ["localhost/acme/*:*"]


@one_user
def test_an_image_that_no_pattern_allows_is_refused(server):
    api = server.start(ALLOWING).client()
    stored_id = listed(server.shutfast)[OTHER]["id"]
    refused = {
        "denied": [OTHER, "localhost:1/acme/a:1", "127.0.0.1/localhost/acme/a:1", stored_id],
        "invalid_request": ["localhost/acme/../acme-other/a:1", "localhost/ACME/a:1", "--privileged", ""],
    }
    for code, names in refused.items():
        for name in names:
            api.fresh.submit(command=["sh"], image=name).refusal(code)
            api.post("/v1/sandboxes", {"image": name}).refusal(code)
    assert printed(api.fresh.sh(SHOW_MARK, image="LOCALHOST/acme/a:1")) == "a"
    server.reload(NATIVE + f'image = "{B}"').ok(204)
    api.fresh.submit(command=["sh"], image=A).refusal("denied")
    assert printed(api.fresh.sh(SHOW_MARK, image=B)) == "b"


@one_user
def test_neither_a_template_nor_an_outdated_pool_serves_an_image(server):
    api = server.start(ALLOWING + 'python.preload = ["json"]').client()
    assert api.fresh.python("print(1)")["enforcement"]["warm"]
    assert api.fresh.python("print(1)", image=A)["exit_code"] == 127
    assert api.sandbox(image=A).python("print(1)")["exit_code"] == 127
    wait_until(lambda: api.fresh.sh(SHOW_MARK, image=A)["pooled"], "a run comes from the pool")
    store_marked(server.shutfast, A, "new")
    assert printed(api.fresh.sh(SHOW_MARK, image=A)) == "new"


def test_a_sandbox_keeps_its_image_and_back_end(server):
    api = server.start(f'pull = false\nimage = "{A}"\nimages = ["{B}"]').client()
    own, named = api.sandbox(), api.sandbox(image=B)
    assert [each["image"] for each in server.details("sandbox_created")] == [A, B]
    assert "cannot change" in own.submit(command=["sh"], image=B).refusal("invalid_request")
    server.restart(f'pull = false\nimage = "{B}"\nimages = ["{A}"]')
    api = server.again(api)
    own, named = api.attach(own.id), api.attach(named.id)
    assert [printed(box.sh(SHOW_MARK)) for box in (own, named)] == ["a", "b"]
    assert (own.info()["image"], own.info()["enforcement"]["backend"]) == (A, "native")


@one_user
def test_a_sandbox_on_the_hosts_root_is_not_moved_into_an_image(server):
    box = server.start(NATIVE).client().sandbox()
    server.reload(NATIVE + f'image = "{A}"').ok(204)
    assert "create a new sandbox" in box.submit(command=["sh"]).refusal("conflict")


@one_user
def test_a_reload_ends_only_what_uses_an_image_that_it_withdraws(server):
    api = server.start(ALLOWING).client()
    boxes = {image: api.sandbox(image=image) for image in (A, B)}
    runs = {image: api.fresh.start("echo ready; read line", image=image, open_stdin=True) for image in (A, B)}
    for run in runs.values():
        wait_until(lambda run=run: api.get(f"/v1/runs/{run}").ok()["stdout"], "the run has begun")
    printed(boxes[A].sh("echo kept > /workspace/file"))
    server.reload(NATIVE + f'images = ["{B}"]').ok(204)
    assert api.wait(runs[A])["outcome"] == "cancelled"
    assert api.get(f"/v1/runs/{runs[B]}").ok()["outcome"] == "pending"
    assert [boxes[image].info()["status"] for image in (A, B)] == ["stopped", "running"]
    boxes[A].submit(command=["sh"]).refusal("denied")
    server.reload(ALLOWING).ok(204)
    assert boxes[A].get("/workspace/file").content == b"kept\n"
    api.cancel(runs[B])


@one_user
def test_an_approver_is_shown_the_image(server):
    api = server.start(ALLOWING + 'gate.default = "ask"').client()
    api.fresh.submit(command=["sh"], image=A).ok(202)
    api.sandbox(image=B).submit(command=["sh"]).ok(202)
    assert {each["image"] for each in server.admin.get("/v1/approvals").ok()["approvals"]} == {A, B}


def test_a_pull_is_its_tenants_own_and_delays_no_other(own_server):
    asked, released = threading.Event(), threading.Event()
    with (
        open_registry("pulled", lambda: (asked.set(), released.wait(PATIENCE))) as registry,
        ExitStack() as sent,
    ):
        image = f"{registry.host}/team/tool:1"
        own_server.start(f'backend = "native"\nimages = ["{registry.host}/team/*"]')
        puller, other = own_server.client(), own_server.client()
        try:
            # More than there are CPUs, each of which a paced run would hold.
            run = {"command": ["sh", "-c", SHOW_MARK], "image": image, "paced": True}
            pulls = [sent.enter_context(puller.fresh.send(**run)) for _ in range(4)]
            wait_until(lambda: len(puller.fresh.in_progress()) == 4, "every run has been accepted")
            assert asked.wait(PATIENCE)
            assert printed(other.fresh.sh("echo ran", paced=True)) == "ran"
            assert printed(other.sandbox().sh("echo ran")) == "ran"
            assert len(puller.fresh.in_progress()) == 4
        finally:
            released.set()
        assert [printed(Reply.read(each).ok()) for each in pulls] == ["pulled"] * 4
        assert listed(own_server.shutfast) == {}
        registry.seen.clear()
        assert printed(other.sandbox(image=image).sh(SHOW_MARK)) == "pulled"
        assert registry.seen


@one_user
def test_a_pattern_that_names_no_registry_opens_no_private_address(own_server):
    with open_registry("pulled") as registry:
        api = own_server.start('backend = "native"\nimages = ["*"]').client()
        assert "public" in api.fresh.submit(command=["sh"], image=f"{registry.host}/a").refusal("denied")
        assert registry.seen == []


@one_user
def test_a_config_that_could_be_misread_or_grants_the_store_is_refused(own_server):
    own_server.configure('images = ["*.example.com/a"]')
    assert "a registry cannot have a wildcard" in own_server.refusal()
    own_server.configure(ALLOWING + f'filesystem.read = ["{own_server.shutfast.env["HOME"]}"]')
    assert not store_of(own_server.shutfast).exists()
    assert "the image store" in own_server.refusal()
