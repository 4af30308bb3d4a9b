"""An image's root lasts with a persistent sandbox, and is in its snapshots."""

import signal

from support.command import printed
from support.host import wait_until
from support.oci import listed
from support.small_image import SHOW_MARK, store_marked

IMAGE, OTHER = "localhost/acme/a:1", "localhost/acme/b:1"
CONFIG = 'backend = "native"\npull = false\nimages = ["localhost/acme/*"]\n'
SHOW_ALL = f"{SHOW_MARK}; read a < /installed; read b < work; echo $a $b"


def is_pinned(server):
    return any(image["pinned_by"] for image in listed(server.shutfast).values())


def test_install_once_and_start_many(own_server):
    store_marked(own_server.shutfast, IMAGE, "first")
    store_marked(own_server.shutfast, OTHER, "other")
    api = own_server.start(CONFIG).client()
    box = api.sandbox(image=IMAGE)
    printed(box.sh("echo once > /installed; echo work > work"))
    snapshot = box.snapshot()["id"]
    printed(box.sh("echo twice > /installed"))

    own_server.stop(signal.SIGKILL)
    store_marked(own_server.shutfast, IMAGE, "second")
    api = own_server.start().again(api)
    box = api.attach(box.id)
    assert printed(api.sandbox(image=IMAGE).sh(SHOW_MARK)) == "second"
    for each in box, *box.fork(1):
        assert printed(each.sh(SHOW_ALL)).split() == ["first", "twice", "work"]
    box.rollback(snapshot).ok()
    for each in box, api.sandbox(snapshot=snapshot):
        assert printed(each.sh(SHOW_ALL)).split() == ["first", "once", "work"]

    api.post("/v1/sandboxes", {"snapshot": snapshot, "image": OTHER}).refusal("invalid_request")
    for each in api.sandbox(), api.sandbox(image=OTHER):
        each.rollback(snapshot).refusal("invalid_request")
    own_server.reload('backend = "native"').ok(204)
    api.post("/v1/sandboxes", {"snapshot": snapshot}).refusal("denied")

    for sandbox in api.sandbox_ids():
        api.attach(sandbox).call("DELETE").ok(204)
    assert is_pinned(own_server)
    api.delete(f"/v1/snapshots/{snapshot}").ok(204)
    wait_until(lambda: not is_pinned(own_server), "the images are let go")
