"""A sandbox's files."""

import os
import tracemalloc
from pathlib import Path

import pytest

from shutfast import DeniedError, NotFoundError, Sandbox, TooLargeError


@pytest.mark.parametrize(
    "name", ["plain", "a b+c&d=%20#?é\n", os.fsdecode(b"\xff"), "/tmp/new/x", Path("p/q")]
)
def test_a_file_comes_back_as_it_went(box, name):
    box.write_file(name, b"\x00\xff\r\n")
    assert box.read_file(name) == b"\x00\xff\r\n"


def test_files_and_code_share_one_view(either):
    with Sandbox() as box:
        box.write_file("bin/tool", "#!/bin/sh\necho é > /tmp/out", mode=0o755)
        assert box.run(command=["bin/tool"]).ok
        assert box.read_file("/tmp/out").decode() == "é\n"
        assert [(each.name, each.type) for each in box.list_files()] == [("bin", "directory")]
        assert [(each.name, each.mode[-3:]) for each in box.list_files("bin")] == [("tool", "755")]


def test_deleting_a_full_folder_must_be_asked_for(box):
    box.write_file("folder/file", "")
    with pytest.raises(Exception, match="recursive") as caught:
        box.delete_file("folder")
    assert caught.value.code == "conflict"
    box.delete_file("folder", recursive=True)
    assert box.list_files() == []


def test_a_large_file_is_streamed_both_ways(either, scratch):
    source, copy = scratch.file("large", os.urandom(1 << 20) * 40), scratch.path / "copy"
    with Sandbox() as box:
        tracemalloc.start()
        box.upload(source, "large")
        box.download("large", copy)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert copy.read_bytes() == source.read_bytes()
    assert peak < 8 << 20


def test_a_failed_download_leaves_the_local_file(box, scratch):
    local = scratch.file("kept", "old")
    with pytest.raises(NotFoundError, match="absent"):
        box.download("absent", local)
    assert local.read_text() == "old"


def test_a_sparse_file_cannot_fill_the_caller(box, scratch):
    local = scratch.file("kept", "old")
    assert box.run(command=["truncate", "-s", "257M", "sparse"]).ok
    with pytest.raises(TooLargeError, match="download_limit"):
        box.download("sparse", local)
    assert local.read_text() == "old"
    with Sandbox(download_limit="1K") as small:
        assert small.run("truncate -s 1024 fits; truncate -s 1025 over; ln -s over link", language="sh").ok
        assert small.read_file("fits") == bytes(1024)
        for fetch in small.read_file, lambda path: small.download(path, local):
            with pytest.raises(TooLargeError, match="1024 bytes"):
                fetch("link")


def test_a_file_that_does_not_fit_is_refused_with_the_reason(either):
    with Sandbox(disk="4M") as box:
        box.write_file("small", bytes(1 << 20))
        with pytest.raises(TooLargeError, match="disk limit"):
            box.write_file("large", bytes(50 << 20))


@pytest.mark.parametrize("local", ["file", "folder/canary", "pipe"])
def test_a_copy_follows_no_link_that_code_left_on_the_host(scratch, workspace, local):
    canary = scratch.canary()
    with Sandbox(workspace=workspace) as box:
        line = f"ln -s {canary.path} file; ln -s {canary.path.parent} folder; mkfifo pipe; echo made > made"
        assert box.run(line, language="sh").ok
        with pytest.raises(DeniedError):
            box.upload(workspace / local, "/tmp/in")
        with pytest.raises(DeniedError):
            box.download("made", workspace / local)
        assert canary.path.read_text() == canary.secret
        box.download("made", workspace / "copy")
        box.upload(workspace / "copy", "/tmp/in")
        (scratch.path / "own-link").symlink_to(canary.path)
        box.download("/tmp/in", scratch.path / "own-link")
    assert canary.path.read_text() == "made\n"


def test_file_calls_meet_the_same_boundary_as_code(scratch):
    canary = scratch.canary()
    for read in [], [canary.path]:
        with Sandbox(read=read) as box:
            assert box.run(command=["ln", "-s", canary.path, "link"]).ok
            if read:
                assert box.read_file("link").decode() == canary.secret
            else:
                with pytest.raises(NotFoundError):
                    box.read_file("link")
            with pytest.raises(DeniedError):
                box.write_file("/usr/planted", "")
