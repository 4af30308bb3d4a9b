"""The file routes, which can do just what the sandbox's code can."""

import base64
import hashlib
import os

import pytest

from support.client import Reply
from support.command import printed
from support.files import fingerprint
from support.host import peak_resident_bytes, wait_until
from support.server import one_user

NAMES = [" a b ", "a+b&c=d?#%41", "-rf", "line\nbreak", "$(x)'\"\\*", "\u65e5\u672c\U0001f600", "x" * 255]


def test_code_and_the_routes_see_the_same_files(box):
    content = bytes(range(256)) * 20_000
    entry = box.put("a/b/file", content).ok()
    assert (entry["name"], entry["type"], entry["size"]) == ("file", "file", len(content))
    assert entry == box.stat("/workspace/a/b/file").ok()
    printed(box.sh("cp a/b/file /tmp/copy && echo more >> a/b/file && touch a/b/new"))
    assert box.get("/tmp/copy").content == content
    assert box.get("a/b/../b/file").content == content + b"more\n"
    box.put("empty", b"").ok()
    assert box.get("empty").content == b""


@one_user
@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_any_name_works(box, name):
    box.put(name, b"content").ok()
    assert box.names() == [name]
    assert printed(box.run(command=["cat", f"./{name}"])) == "content"
    box.call("POST", "/files/move", path=name, to=f"/tmp/{name}").ok()
    assert box.get(f"/tmp/{name}").content == b"content"
    box.call("DELETE", "/files", path=f"/tmp/{name}").ok(204)


@one_user
def test_a_name_that_is_not_utf8_works(box):
    name = b"caf\xe9\xff"
    assert base64.b64decode(box.put(name, b"content").ok()["name_base64"]) == name
    assert printed(box.python("import os; print(os.listdir(b'.'))")) == str([name])
    (entry,) = box.call("GET", "/files/list").ok()["entries"]
    assert base64.b64decode(entry["name_base64"]) == name
    assert box.get(name).content == b"content"
    assert "name_base64" not in box.call("POST", "/files/move", path=name, to="plain").ok()


@one_user
def test_a_listing_is_sorted_and_typed(box):
    printed(box.sh("mkfifo d; ln -s nowhere c; mkdir b; echo x > a; touch .hidden"))
    entries = box.call("GET", "/files/list").ok()["entries"]
    kinds = {".hidden": "file", "a": "file", "b": "directory", "c": "symlink", "d": "other"}
    assert [(entry["name"], entry["type"]) for entry in entries] == list(kinds.items())
    assert entries[3]["link_target"] == "nowhere"
    assert entries[3] == box.stat("c").ok()
    assert entries[1]["modified_at"]
    assert box.names(path="b") == []


@one_user
def test_a_long_listing_is_whole(box):
    printed(box.sh("cd /tmp; mkdir many; cd many; seq -f 'a-name-of-some-length-%05g' 20000 | xargs touch"))
    assert len(box.names(path="/tmp/many")) == 20000


def test_a_mode_can_be_given_but_never_setuid(server, box):
    box.put("tool", b"#!/bin/sh\necho ran", mode="755").ok()
    assert printed(box.run(command=["./tool"])) == "ran"
    box.put("tool", b"", mode="rwx").refusal("invalid_request")
    box.put(box.id + "-suid", b"", mode="6755")
    box.sh(f"touch {box.id}-suid; chmod 6755 {box.id}-suid")
    (on_host,) = server.holds(box.id + "-suid")
    assert on_host.stat().st_mode & 0o6000 == 0


@one_user
def test_folders_are_made_moved_and_deleted(box):
    for _ in range(2):
        assert box.call("PUT", "/folders", path="a/b").ok()["type"] == "directory"
    box.put("a/b/one", b"one").ok()
    box.put("a/two", b"two").ok()
    assert box.call("POST", "/files/move", path="a/b/one", to="a/two").ok()["name"] == "two"
    box.call("POST", "/files/move", path="a", to="c").ok()
    assert box.get("c/two").content == b"one"
    box.call("DELETE", "/files", path="c/b").ok(204)
    box.call("DELETE", "/files", path="c").refusal("conflict")
    box.call("DELETE", "/files", path="c", recursive="true").ok(204)
    assert box.names() == []


@one_user
def test_a_bad_path_gets_an_error(box):
    box.put("folder/file", b"").ok()
    for method, route in ("GET", "/files"), ("GET", "/files/stat"), ("DELETE", "/files"):
        box.call(method, route, path="absent").refusal("not_found")
        box.call(method, route).refusal("invalid_request")
        box.call(method, route, path="a\0b").refusal("invalid_request")
        box.call(method, route, path="a/" * 2100).refusal("invalid_request", "too_large")
    box.call("GET", "/files/list", path="absent").refusal("not_found")
    box.call("POST", "/files/move", path="absent", to="there").refusal("not_found")
    box.call("DELETE", "/files", path="", recursive="true").refusal("invalid_request")
    box.put("x" * 256, b"").refusal("invalid_request", "too_large")
    for reply in box.get("folder"), box.put("folder", b""), box.put("folder/file/beneath", b""):
        reply.refusal("invalid_request", "conflict")
    assert box.names(path="folder") == ["file"]


def test_no_path_or_link_leads_to_an_outside_canary(server, box, scratch):
    canary = scratch.canary()
    outside = canary.path.parent
    before = fingerprint(outside)
    printed(box.sh(f"ln -s {canary.path} file; ln -s {outside} folder; echo own > own; ln -s own inside"))
    paths = [canary.path, f"../../../../..{canary.path}", "folder/canary", f"/proc/1/root{canary.path}"]
    for path in map(str, [*paths, server.state / "shutfast.db"]):
        box.get(path).refusal("not_found", "denied")
        box.stat(path).refusal("not_found", "denied")
        box.call("DELETE", "/files", path=path).refusal("not_found", "denied")
        box.call("POST", "/files/move", path=path, to="taken").refusal("not_found", "denied")
    box.get("file").refusal("not_found", "denied")
    box.call("GET", "/files/list", path="folder").refusal("not_found", "denied")
    box.call("GET", "/archive", path="folder").refusal("not_found", "denied")
    assert canary.secret.encode() not in box.call("GET", "/archive").content
    for path in map(str, ["file", *paths]):
        assert box.put(path, b"changed").status < 500
    box.call("DELETE", "/files", path="folder", recursive="true").ok(204)
    assert fingerprint(outside) == before
    assert box.get("inside").content == b"own\n"


def test_grants_and_modes_hold_for_file_calls(own_server, scratch):
    readable, writable = scratch.canary("read/canary"), scratch.folder("write")
    config = f'filesystem = {{ read = ["{readable.path.parent}"], write = ["{writable}"] }}'
    box = own_server.start(config).client().sandbox()
    assert box.get(str(readable.path)).content == readable.secret.encode()
    for path in str(readable.path), "/usr/new":
        box.put(path, b"changed").refusal("denied")
    box.call("DELETE", "/files", path=str(readable.path)).refusal("denied")
    assert readable.path.read_text() == readable.secret
    box.put(f"{writable}/new", b"new").ok()
    assert (writable / "new").read_text() == "new"
    box.put("locked", b"x", mode="000").ok()
    box.get("locked").refusal("denied")


def test_a_fifo_or_device_is_refused_and_blocks_nothing(box):
    printed(box.sh("mkfifo pipe"))
    for path in "pipe", "/dev/zero", "/dev/ptmx":
        box.get(path).refusal("invalid_request", "conflict", "denied")
    assert box.call("GET", "/files/list", path="pipe").status in (400, 404, 409)
    assert box.put("pipe", b"x").status in (200, 400, 409)
    assert printed(box.sh("echo usable")) == "usable"


def test_proc_gives_the_routes_no_more_than_it_gives_code(box):
    assert box.get("/etc/os-release").content
    box.call("GET", "/files/list", path="/proc").refusal("denied")
    for path in "/proc/1/environ", "/proc/1/mem", "/proc/1/maps", "/proc/1/exe", "/proc/1/fd/0":
        assert box.sh(f"head -c 1 {path}")["exit_code"] != 0
        box.get(path).refusal("denied", "not_found")
    for path in "/proc/self/mem", "/proc/self/exe", *(f"/proc/self/fd/{number}" for number in range(12)):
        box.get(path).refusal("denied", "not_found", "invalid_request")
        box.put(path, b"x").refusal("denied", "not_found", "invalid_request")
    assert not box.sh("true").get("state_lost")


def test_a_write_shows_all_at_once_or_not_at_all(api, box):
    box.put("file", b"old").ok()
    half, route = b"n" * (1 << 20), f"{box.route}/files?path=file"
    with api.begin("PUT", route, 2 * len(half), half):
        assert printed(box.sh("sleep 0.1; cat file")) == "old"
    wait_until(lambda: box.names() == ["file"], "the cut-off upload has left nothing")
    assert box.get("file").content == b"old"
    with api.begin("PUT", route, 2 * len(half), half) as upload:
        assert box.get("file").content == b"old"
        upload.sendall(half)
        Reply.read(upload).ok()
    assert box.get("file").content == half * 2


@one_user
def test_an_unread_download_holds_up_nothing(api, box):
    printed(box.sh("head -c 50000000 /dev/zero > big"))
    with api.open("GET", f"{box.route}/files", path="big") as download:
        assert download.read(1) == b"\0"
        assert printed(box.sh("echo served")) == "served"
    assert not box.sh("true").get("state_lost")


@one_user
def test_a_large_file_goes_in_and_out_in_flat_memory(own_server):
    api = own_server.start().client()
    box, block = api.sandbox(limits={"memory": "128M"}), os.urandom(1 << 20)
    sent = hashlib.sha1()

    def blocks():
        for number in range(300):
            sent.update(piece := b"%04d" % number + block)
            yield piece

    assert box.put("big", blocks()).ok()["size"] == 300 * (len(block) + 4)
    with api.open("GET", f"{box.route}/files", path="big") as download:
        assert hashlib.file_digest(download, "sha1").digest() == sent.digest()
    with api.open("GET", f"{box.route}/archive") as download:
        assert sum(map(len, iter(lambda: download.read(1 << 20), b""))) > 300 << 20
    assert peak_resident_bytes(own_server.process.pid) < 80 << 20
