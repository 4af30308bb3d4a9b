"""Folders as tar archives."""

import io
import os
import tarfile

import pytest

from support.command import printed
from support.files import fingerprint
from support.server import one_user


def member(name, content=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, io.BytesIO(content)


def archive(*members, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for info, content in members:
            tar.addfile(info, content)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", ["", "gz"], ids=["plain", "gzip"])
def test_an_archive_is_unpacked_into_a_folder(box, compression):
    long_name = "long-" * 40
    packed = archive(
        member("bin/tool", b"#!/bin/sh\necho ran", mode=0o755),
        member(long_name, b"long"),
        member("link", type=tarfile.SYMTYPE, linkname="bin/tool"),
        member("empty", type=tarfile.DIRTYPE, mode=0o755),
        compression=compression,
    )
    box.call("PUT", "/archive", packed, path="new/tree").ok(204)
    assert box.names(path="new/tree") == ["bin", "empty", "link", long_name]
    assert printed(box.run(command=["new/tree/link"])) == "ran"


def test_a_folder_makes_a_round_trip(api, box):
    make = r"mkdir -p a/empty; echo x > a/file; chmod 750 a/file; ln -s a/file link; touch $(printf '\377')"
    printed(box.sh(make))
    packed = box.call("GET", "/archive").content
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        names = {os.path.normpath(name) for name in tar.getnames()}
    assert names - {"."} == {"a", "a/empty", "a/file", "link", "\udcff"}
    copy = api.sandbox()
    copy.call("PUT", "/archive", packed, path=".").ok(204)
    look = "find . -mindepth 1 -printf '%p %y %m %l\n' | sort; cat link"
    assert printed(copy.sh(look)) == printed(box.sh(look))


@one_user
def test_a_fifo_does_not_hold_up_an_archive(box):
    printed(box.sh("mkfifo pipe; echo x > z"))
    with tarfile.open(fileobj=io.BytesIO(box.call("GET", "/archive").content)) as tar:
        assert "z" in map(os.path.normpath, tar.getnames())


@pytest.mark.parametrize("way", ["dots", "absolute", "symlink", "hard-link"])
def test_an_archive_writes_nothing_outside_its_folder(box, scratch, way):
    canary = scratch.canary()
    before = fingerprint(canary.path.parent)
    box.put("beside", b"old").ok()
    for target in "/workspace/beside", str(canary.path):
        folder, name = os.path.split(target)
        members = {
            "dots": [member(f"../../../..{target}", b"new")],
            "absolute": [member(target, b"new")],
            "symlink": [member("out", type=tarfile.SYMTYPE, linkname=folder), member(f"out/{name}", b"new")],
            "hard-link": [member("same", type=tarfile.LNKTYPE, linkname=target), member("same", b"new")],
        }[way]
        assert box.call("PUT", "/archive", archive(*members), path="tree").status < 500
    assert box.get("beside").content == b"old"
    assert fingerprint(canary.path.parent) == before
    box.call("PUT", "/archive", archive(member("beside", b"new")), path=".").ok(204)
    assert box.get("beside").content == b"new"


@one_user
@pytest.mark.parametrize("kind", ["text", "cut", "cut-gzip"])
def test_a_damaged_archive_is_refused(box, kind):
    whole = archive(member("file", os.urandom(100_000)), compression="gz" if "gzip" in kind else "")
    damaged = b"not an archive\n" * 100 if kind == "text" else whole[:50_000]
    box.call("PUT", "/archive", damaged, path="tree").refusal("invalid_request")
    box.call("PUT", "/archive", whole, path="tree").ok(204)


def test_a_small_archive_cannot_unpack_past_the_disk_limit(api, box):
    packed = archive(*(member(str(number), bytes(1 << 20)) for number in range(40)), compression="gz")
    small = api.sandbox(limits={"disk": "4M"})
    small.call("PUT", "/archive", packed, path=".").refusal("too_large")
    assert len(small.names()) < 40
    box.call("PUT", "/archive", packed, path=".").ok(204)
