"""Folders as tar archives."""

import gzip
import io
import os
import tarfile

import pytest

from support.command import printed
from support.files import fingerprint
from support.host import wait_until
from support.server import one_user


def member(name, content=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, io.BytesIO(content)


def archive(*members, compression="", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}", **options) as tar:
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


NEW = bytes(range(256)) * 400
WHOLE = archive(member("file", NEW), member("other", b"x"))
FIRST_ENTRY_ENDS = 512 + len(NEW)
# Not compressed, so that a changed byte is found by the checksum alone.
STORED = gzip.compress(WHOLE, compresslevel=0)


def flipped(data, place):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


DAMAGED = {
    "text": b"not an archive\n" * 100,
    "cut in a file": WHOLE[:50_000],
    "cut between entries": WHOLE[:FIRST_ENTRY_ENDS],
    "cut in a header": WHOLE[: FIRST_ENTRY_ENDS + 100],
    "cut and then gzipped": gzip.compress(WHOLE[:FIRST_ENTRY_ENDS]),
    "zeroed header": WHOLE[:FIRST_ENTRY_ENDS] + bytes(512) + WHOLE[FIRST_ENTRY_ENDS + 512 :],
    "two archives": WHOLE + WHOLE,
    "cut gzip": STORED[:50_000],
    "no gzip trailer": STORED[:-8],
    "bad gzip checksum": flipped(STORED, -8),
    "bad gzip length": flipped(STORED, -1),
    "changed gzip content": flipped(STORED, 2000),
    "bad second gzip member": gzip.compress(WHOLE[:1000]) + flipped(gzip.compress(WHOLE[1000:]), -8),
    "text after gzip": STORED + b"more",
    "continued from another volume": archive(member("file", NEW), member("rest", b"x", type=b"M")),
    "long pax name with a line break": archive(member("file", NEW), member("n" * 120 + "\nb")),
    "file over a folder": archive(member("file", NEW), member("folder")),
}


@one_user
@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_archive_is_refused_and_changes_nothing(box, kind):
    printed(box.sh("printf old > file; mkdir folder"))
    box.call("PUT", "/archive", DAMAGED[kind]).refusal("invalid_request")
    assert (box.names(), box.get("file").content) == (["file", "folder"], b"old")
    box.call("PUT", "/archive", WHOLE).ok(204)
    assert (box.names(), box.get("file").content) == (["file", "folder", "other"], NEW)


@one_user
@pytest.mark.parametrize(
    "packed",
    [gzip.compress(WHOLE[:1000]) + gzip.compress(b"") + gzip.compress(WHOLE[1000:]), STORED + bytes(9000)],
    ids=["several members", "padded"],
)
def test_every_valid_form_of_gzip_is_unpacked(box, packed):
    box.call("PUT", "/archive", packed).ok(204)
    assert (box.names(), box.get("file").content) == (["file", "other"], NEW)


def test_an_upload_that_is_abandoned_leaves_nothing(api, box):
    with api.begin("PUT", f"{box.route}/archive", len(WHOLE), WHOLE[:FIRST_ENTRY_ENDS]):
        wait_until(box.names, "it is being unpacked")
    wait_until(lambda: not box.names(), "what was unpacked has gone")


@one_user
@pytest.mark.parametrize("version", ["gnu", "0.0", "0.1", "1.0"])
def test_a_sparse_file_has_the_right_bytes_or_is_refused(box, version):
    options = "--format=gnu" if version == "gnu" else f"--format=pax --sparse-version={version}"
    make = "printf a > holes; truncate -s 1M holes; printf b >> holes; truncate -s 2M holes"
    printed(box.sh(f"{make}; tar --sparse {options} -cf packed holes"))
    packed = box.get("packed").content
    assert len(packed) < 1 << 20
    reply = box.call("PUT", "/archive", packed, path="tree")
    if version == "gnu":
        reply.ok(204)
        assert box.get("tree/holes").content == box.get("holes").content
    else:
        assert "--format=gnu" in reply.refusal("invalid_request")
        assert box.names(path="tree") == []


def test_links_and_read_only_folders_can_be_put_twice(box):
    for content in b"first", b"second":
        packed = archive(
            member("locked", type=tarfile.DIRTYPE, mode=0o555),
            member("locked/file", content),
            member("locked/file", type=tarfile.LNKTYPE, linkname="locked/file"),
            member("hard", type=tarfile.LNKTYPE, linkname="locked/file"),
            member("hard", type=tarfile.LNKTYPE, linkname="locked/file"),
            member("soft", type=tarfile.SYMTYPE, linkname="hard"),
        )
        box.call("PUT", "/archive", packed).ok(204)
        seen = printed(box.sh("stat -c %a locked; stat -c %h hard; cat soft"))
        assert seen.split() == ["555", "2", content.decode()]


@one_user
def test_an_archive_can_span_the_sandboxs_mounts(box):
    link = member("tmp/new/link", type=tarfile.SYMTYPE, linkname="a")
    box.call(
        "PUT", "/archive", archive(member("tmp/new/a", b"1"), link, member("workspace/b", b"2")), path="/"
    ).ok(204)
    assert printed(box.sh("cat /tmp/new/link b; ls -A")) == "12b"


def test_a_small_archive_cannot_unpack_past_the_disk_limit(api, box):
    packed = archive(*(member(str(number), bytes(1 << 20)) for number in range(40)), compression="gz")
    small = api.sandbox(limits={"disk": "4M"})
    small.call("PUT", "/archive", packed, path=".").refusal("too_large")
    assert small.names() == []
    box.call("PUT", "/archive", packed, path=".").ok(204)
