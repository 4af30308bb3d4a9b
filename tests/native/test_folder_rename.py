"""Renaming a folder of a lower layer, which overlayfs itself refuses."""

import ctypes
import json
import os
import textwrap

import pytest

from support.command import printed
from support.hosts import covering

HELPERS = """
import ctypes, errno, json, os, signal, stat, subprocess, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
NOREPLACE, EXCHANGE = 1, 2

def rename(old, new, flags=0, old_folder=-100, new_folder=-100):
    failed = libc.renameat2(old_folder, old.encode(), new_folder, new.encode(), flags)
    return errno.errorcode[ctypes.get_errno()] if failed else "ok"

def describe(top):
    found, first_names = {}, {}
    for folder, folders, files in os.walk(top):
        folders.sort()
        for path in sorted(os.path.join(folder, name) for name in folders + files):
            status, name = os.lstat(path), os.path.relpath(path, top)
            found[name] = [stat.filemode(status.st_mode)]
            if stat.S_ISREG(status.st_mode):
                attributes = {key: os.getxattr(path, key).hex() for key in os.listxattr(path)}
                first = first_names.setdefault(status.st_ino, name)
                start = open(path, "rb").read(99).hex()
                found[name] += [start, status.st_size, status.st_mtime_ns, attributes, first]
    return found
"""
RENAMES = """
os.chdir("/workspace")
parent = os.open("other", os.O_PATH)
print(json.dumps([
    rename("tree", "full"), rename("tree", "file"), rename("tree", "empty", NOREPLACE),
    rename("tree", "tree/deep/in"), rename("tree", "absent/in"), rename("tree", "/tmp/tree"),
    rename("tree/.", "dot"), rename("link/", "slash"), rename("absent", "b"), rename("tree", "tree"),
    rename("tree/", "empty/"), rename("empty/deep", "moved", 0, -100, parent),
    rename("full", "other", EXCHANGE), rename("file", "last", EXCHANGE),
    rename(f"/proc/self/fd/{os.open('.', os.O_PATH)}/by-proc", "/workspace/proc", NOREPLACE),
    describe("."),
]))
"""


@pytest.fixture
def native(shutfast):
    return shutfast.with_options("--backend", "native")


def python(shutfast, source, *options):
    return printed(shutfast.python(HELPERS + textwrap.dedent(source), *options))


def make_project(scratch, name):
    for path in (
        "tree/deep/a",
        "tree/read-only/b",
        "tree/closed/c",
        "full/d",
        "other/e",
        "last/f",
        "by-proc/g",
    ):
        scratch.file(f"{name}/{path}", path)
    scratch.file(f"{name}/file", "file")
    top = scratch.folder(f"{name}/empty").parent
    (top / "link").symlink_to("tree")
    (top / "tree/dangling").symlink_to("absent")
    os.mkfifo(top / "tree/fifo")
    os.link(top / "tree/deep/a", top / "tree/deep/same")
    os.setxattr(top / "tree/deep/a", "user.note", b"kept")
    for path in top.rglob("*"):
        os.chown(path, scratch.owner.uid, scratch.owner.gid, follow_symlinks=False)
        os.utime(path, (1, 2), follow_symlinks=False)
    for path, mode in ("read-only", 0o555), ("closed", 0o100), ("deep", 0o2775):
        (top / "tree" / path).chmod(mode)
    return top


@pytest.fixture
def reviewed(native, scratch):
    return native.with_options("--review", "--workspace", make_project(scratch, "lower"))


@pytest.fixture
def many_files(scratch):
    for number in range(300):
        scratch.file(f"many/tree/{number % 10}/{number}", "x" * 40_000)
    return scratch.path / "many"


def test_every_rename_ends_as_it_does_with_no_overlay(native, reviewed, scratch):
    plain = json.loads(python(native, RENAMES, "--workspace", make_project(scratch, "plain")))
    assert plain[:-1].count("ok") == 6
    assert plain[5] == "EXDEV"
    assert json.loads(python(reviewed, RENAMES)) == plain


def test_open_files_go_with_the_folder_and_so_does_what_cannot_be_listed(reviewed):
    source = """
        writer, reader = open("tree/read-only/b", "a"), open("tree/closed/c")
        os.rename("tree", "new")
        writer.write(" and more")
        writer.close()
        written = open("new/read-only/b").read()
        print(written, reader.read(), open("new/closed/c").read(), os.path.exists("tree"))
    """
    assert python(reviewed, source) == "tree/read-only/b and more tree/closed/c tree/closed/c False"


def test_a_program_that_has_confined_itself_is_not_helped(reviewed):
    source = """
        MAKE_DIR = 1 << 7
        print(rename("last", "first"))
        rules = libc.syscall(444, ctypes.byref(ctypes.c_uint64(MAKE_DIR)), 8, 0)
        assert libc.syscall(446, rules, 0) == 0
        print(rename("tree", "new"))
    """
    assert python(reviewed, source).split() == ["ok", "EACCES"]


@pytest.mark.parametrize("victim", ["caller", "mover"])
def test_a_kill_at_any_moment_leaves_the_whole_folder_under_one_name(native, many_files, victim):
    source = f"""
        before = describe("tree")
        caller = subprocess.Popen([sys.executable, "-c", "import os; os.rename('tree', 'new')"])
        while caller.poll() is None and os.listdir() == ["tree"]:
            pass
        if {victim == "caller"}:
            caller.kill()
        else:
            subprocess.run(["kill", "-KILL", str(caller.pid + 1)])
        caller.wait()
        # This waits for its turn, and so for the first move to end.
        os.mkdir("a"), os.rename("a", "b"), os.rmdir("b")
        print(before in (describe("tree"), describe("new")), {victim == "mover"} or len(os.listdir()) == 1)
    """
    assert python(native, source, "--review", "--workspace", many_files) == "True True"


def test_a_full_disk_leaves_the_folder_as_it_was(native, scratch, many_files):
    state = scratch.folder("state")

    def mount_a_small_disk():
        covering(str(state), state)()
        assert ctypes.CDLL(None).mount(b"small", bytes(state), b"tmpfs", 0, b"size=4m,mode=700") == 0

    source = """
        before = describe("tree")
        print(rename("tree", "new"), describe("tree") == before, os.listdir())
    """
    cramped = native.with_env(XDG_STATE_HOME=state).under(mount_a_small_disk).with_options("--waive", "disk")
    assert python(cramped, source, "--review", "--workspace", many_files) == "ENOSPC True ['tree']"


def test_several_programs_rename_at_once(native, many_files):
    source = """
        before = describe("tree")
        for old, new in ("tree/{}", "tree/x{}"), ("tree/x{}", "tree/{}"):
            pairs = [(old.format(n), new.format(n)) for n in range(10)]
            threads = [threading.Thread(target=os.rename, args=pair) for pair in pairs]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            assert sorted(os.listdir("tree")) == [os.path.basename(new.format(n)) for n in range(10)]
        print(describe("tree") == before)
    """
    assert python(native, source, "--review", "--workspace", many_files) == "True"


def test_a_folder_of_an_image_can_be_renamed(debian):
    source = """
        before = describe("/usr/lib/apt")
        os.rename("/usr/lib/apt", "/opt/apt")
        print(len(before) > 5, describe("/opt/apt") == before, os.path.exists("/usr/lib/apt"))
    """
    assert python(debian, source) == "True True False"
