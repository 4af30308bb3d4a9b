"""The disk limit counts what a run adds to granted folders. No workload here writes more than 600M."""

import ctypes
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pytest

from support.command import ending, finish, notes, printed
from support.host import read_until
from support.needs import alone_if_in, need
from support.syscalls import NAMESPACES
from support.users import CURRENT

MEGABYTE = 1 << 20
PRELUDE = "import ctypes, mmap, os, time\nblock = b'x' * (1 << 20)\n"

# Each adds 40M, or files that count as that much. The workspace starts with the files `old` and `large`.
WRITERS = {
    "one-file": "open('new', 'wb').write(block * 40)",
    "small-files": "for n in range(640): open(f'{n}', 'wb').write(block[: 64 << 10])",
    "empty-files": "for n in range(10240): open(f'{n}', 'wb').close()",
    "reserved": "os.posix_fallocate(os.open('new', os.O_RDWR | os.O_CREAT), 0, 40 << 20)",
    "appended": "open('large', 'ab').write(block * 40)",
    "overwritten-and-backdated": "open('old', 'wb').write(block * 40); os.utime('old', (0, 0))",
    "mapped": """
file = open('new', 'w+b')
file.truncate(40 << 20)
mmap.mmap(file.fileno(), 0).write(block * 40)
""",
    "locked-folder": "os.mkdir('d'); open('d/new', 'wb').write(block * 40); os.chmod('d', 0)",
    "deleted": """
file = open('new', 'wb', 0)
os.unlink('new')
file.write(block * 40)
time.sleep(HOLD)
""",
    "deleted-and-undumpable": """
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
file = open('new', 'wb', 0)
os.unlink('new')
file.write(block * 40)
time.sleep(HOLD)
""",
}
# These are estimated from the whole file system, which other programs use too.
ESTIMATED = {"locked-folder", "deleted-and-undumpable"}
# Space that another program frees at the same moment hides these, as docs/limits.md says.
MASKABLE = ESTIMATED | {"appended", "overwritten-and-backdated"}
GVISOR_HIDES_PROCESSES = "the host cannot see its processes"


@pytest.fixture
def project(scratch, workspace: Path) -> Iterator[Path]:
    """A workspace that already holds more than the limit of these tests."""
    for name, size in ("old", 1), ("large", 24 * MEGABYTE):
        (workspace / name).write_bytes(b"x" * size)
        scratch.own(workspace / name)
    yield workspace
    if (workspace / "d").exists():
        (workspace / "d").chmod(0o700)


@pytest.mark.parametrize("kind", alone_if_in(MASKABLE, WRITERS))
def test_adding_more_than_the_disk_limit_to_a_workspace_ends_the_run(box, place, project, kind):
    if place[0] == "gvisor" and "deleted" in kind:
        pytest.skip(GVISOR_HIDES_PROCESSES)
    result = box.python(f"{PRELUDE}HOLD = 20\n{WRITERS[kind]}", "--disk", "8M", "--workspace", project)
    assert ending(result) == ("out_of_disk", 137)
    assert "8M" in notes(result)
    assert "--disk" in notes(result)
    assert result["enforcement"]["guarantees"]["disk"]["strength"] == "supervised"


@pytest.mark.parametrize("kind", WRITERS)
def test_adding_less_than_the_disk_limit_to_a_workspace_is_allowed(box, project, kind):
    limit = "4G" if kind in ESTIMATED else "64M"
    result = box.python(f"{PRELUDE}HOLD = 0.2\n{WRITERS[kind]}", "--disk", limit, "--workspace", project)
    assert ending(result) == ("exited", 0)


def test_several_grants_share_one_disk_limit(box, scratch, workspace):
    folder = scratch.folder("out")
    grants = ["--workspace", workspace, "--write", folder]
    script = f"for path in . {folder}; do head -c 5M /dev/zero > $path/$0; done"
    assert box.result("--disk", "8M", *grants, "--", "sh", "-c", script, "one")["outcome"] == "out_of_disk"
    assert ending(box.result("--disk", "12M", *grants, "--", "sh", "-c", script, "two")) == ("exited", 0)


@pytest.mark.alone
def test_a_granted_file_counts_toward_the_disk_limit(box, scratch):
    file = scratch.file("log")
    script = f"head -c 40M /dev/zero >> {file}"
    assert box.sh(script, "--disk", "8M", "--write", file)["outcome"] == "out_of_disk"
    assert ending(box.sh(script, "--disk", "64M", "--write", file)) == ("exited", 0)


def test_a_disk_limit_from_a_config_covers_the_workspace(box, scratch, workspace):
    config = scratch.file("config.toml", 'limits.disk = "8M"')
    script = "head -c 20M /dev/zero > $$-$(date +%N)"
    assert box.sh(script, "--config", config, "--workspace", workspace)["outcome"] == "out_of_disk"
    assert ending(box.sh(script, "--config", config, "--waive", "disk", "--workspace", workspace))[1] == 0


def fill_slowly(folder: Path) -> None:
    """Adds 200M to `folder` over about a second."""
    with (folder / "filler").open("wb", 0) as file:
        for _ in range(100):
            file.write(bytes(2 * MEGABYTE))
            time.sleep(0.01)


def test_what_was_there_and_what_others_write_does_not_count(box, place, scratch, project):
    if place[0] == "gvisor":
        pytest.skip(GVISOR_HIDES_PROCESSES)
    script = "echo >> large; mv large moved; touch moved; ln moved linked; echo ready; read go; echo >> moved"
    with box.start("--disk", "8M", "--workspace", project, "--", "sh", "-c", script) as run:
        assert read_until(run.stdout, b"\n") == b"ready\n"
        fill_slowly(scratch.folder("elsewhere"))
        assert finish(run, "go\n").status == 0
    assert (project / "moved").stat().st_size == 24 * MEGABYTE + 2


def test_with_no_disk_limit_a_workspace_takes_more_than_the_default(box, workspace):
    assert ending(box.sh("head -c 600M /dev/zero > big", "--workspace", workspace)) == ("exited", 0)
    assert (workspace / "big").stat().st_size == 600 * MEGABYTE


def watching_for_listings(folder: Path) -> BinaryIO:
    in_access = 1
    libc = ctypes.CDLL(None)
    events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    assert libc.inotify_add_watch(events, bytes(folder), in_access) >= 0
    return open(events, "rb", buffering=0)


def test_a_run_that_writes_little_does_not_walk_its_workspace(box, scratch, workspace):
    def is_listed_by(script: str, *options: str) -> bool:
        # The launch has listed it once, in the search for secrets.
        words = ["--workspace", workspace, *options, "--", "sh", "-c", f"echo ready; read go; {script}"]
        with box.start(*words) as process:
            assert process.stdout.readline() == b"ready\n"
            with watching_for_listings(inner) as events:
                finish(process, "go\n")
                return bool(events.read(4096))

    inner = scratch.file("ws/inner/file").parent
    # A folder that has only just changed is listed again, since its time may not show a second change.
    time.sleep(0.1)
    assert not is_listed_by("echo little > file")
    assert is_listed_by("head -c 20M /dev/zero > file", "--disk", "8M")


@pytest.fixture
def small_disk(workspace: Path, backend: str) -> Iterator[Path]:
    """The workspace, as a file system of 400M that only this thread and what it starts can see."""
    need(CURRENT.is_root, "root, to mount a small disk")
    if backend not in ("native", "landlock"):
        pytest.skip("an engine does not see this test's mounts")
    owner = workspace.stat()
    with private_mounts():
        options = f"size=400M,nr_inodes=4000,uid={owner.st_uid},gid={owner.st_gid},mode=755"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", workspace], check=True)
        yield workspace


@contextmanager
def private_mounts() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    folder = Path.cwd()
    with Path("/proc/thread-self/ns/mnt").open() as original:
        assert libc.unshare(NAMESPACES["mount"]) == 0
        try:
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), NAMESPACES["mount"]) == 0
            os.chdir(folder)


# They pause, so that the result does not depend on how soon a busy host lets shutfast look.
FILLERS = {
    "bytes": "file = open('new', 'wb', 0)\nfor n in range(500): file.write(block); time.sleep(0.003)",
    "files": "for n in range(5000): open(f'{n}', 'wb').close(); time.sleep(0.0005)",
}


@pytest.mark.parametrize("kind", FILLERS)
def test_a_run_cannot_fill_the_hosts_disk(box, small_disk, kind):
    assert ending(box.sh("head -c 100M /dev/zero > fits", "--workspace", small_disk)) == ("exited", 0)
    result = box.python(PRELUDE + FILLERS[kind], "--workspace", small_disk)
    assert result["outcome"] == "out_of_disk"
    assert "nearly full" in notes(result)
    left = os.statvfs(small_disk)
    assert left.f_bavail > 0
    assert left.f_favail > 0
    assert printed(box.sh("rm ./*; echo cleared", "--workspace", small_disk)) == "cleared"


def test_a_run_is_not_stopped_when_another_program_fills_the_disk(box, small_disk):
    (small_disk / "large").write_bytes(bytes(190 * MEGABYTE))
    work = small_disk / "work"
    work.mkdir()
    os.chown(work, small_disk.stat().st_uid, small_disk.stat().st_gid)
    script = "head -c 4M /dev/zero > early; sleep 0.2; echo ready; read go; echo late > late"
    with box.start("--workspace", work, "--", "sh", "-c", script) as run:
        assert read_until(run.stdout, b"\n") == b"ready\n"
        fill_slowly(small_disk)
        assert finish(run, "go\n").status == 0
