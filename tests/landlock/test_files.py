"""What Landlock alone leaves open around files, and what the back end cannot express."""

import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.command import ending, printed
from support.files import fingerprint
from support.hosts import rootless_container
from support.needs import need
from support.server import one_user
from support.users import CURRENT, USERS

GET_FLAGS, SET_FLAGS = 0x8008_6601, 0x4008_6602
# `path` is the file, and `link` a symbolic link to it in the workspace.
ROUTES = {
    "through-a-link": "os.chmod('link', 0o600)",
    "relative": "os.chdir(os.path.dirname(path)); os.chmod('./canary', 0o600)",
    "from-a-folder": "os.utime('canary', (1, 1), dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
    "up-from-the-workspace": "os.chmod('../outside/canary', 0o600)",
    "through-proc": "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o600)",
    "futimens": "os.utime(os.open(path, os.O_RDONLY), (1, 1))",
    "fsetxattr": "os.setxattr(os.open(path, os.O_RDONLY), 'user.new', b'x')",
    "removexattr": "os.removexattr(path, 'user.old')",
    "truncate": "os.truncate('link', 1)",
}


@one_user
@pytest.mark.parametrize("route", ROUTES)
def test_no_route_changes_the_metadata_of_a_file_that_is_not_writable(box, scratch, workspace, route):
    path = scratch.canary().path
    os.setxattr(path, "user.old", b"x")
    (workspace / "link").symlink_to(path)
    box, before = box.with_options("--workspace", workspace), fingerprint(path.parent)
    statements = f"path = '{path}'\n{ROUTES[route]}"
    assert box.attempt(statements, "--read", path.parent) == "EPERM"
    assert fingerprint(path.parent) == before
    assert box.attempt(statements, "--write", path.parent) == "ok"
    assert fingerprint(path.parent) != before


@one_user
def test_a_path_that_changes_while_it_is_checked_changes_nothing_outside(box, scratch, workspace):
    canary, own = scratch.canary().path, scratch.file("ws/own")
    source = f"""
        import ctypes, itertools, threading
        libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(4096)
        def swap():
            for name in itertools.cycle([b"{canary}\\0", b"{own}\\0"]):
                ctypes.memmove(path, name, len(name))
        threading.Thread(target=swap, daemon=True).start()
        print(*sorted({{libc.chmod(path, 0o600) for _ in range(2000)}}))
    """
    assert printed(box.python(source, "--workspace", workspace)) == "-1 0"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (canary, own)] == [0o644, 0o600]


@one_user
def test_a_link_itself_can_be_changed_and_its_target_is_not(box, scratch, workspace):
    canary = scratch.canary().path
    (workspace / "link").symlink_to(canary)
    scratch.own(workspace / "link")
    before = fingerprint(canary.parent)
    assert box.attempt("os.utime('link', (1, 1), follow_symlinks=False)", "--workspace", workspace) == "ok"
    assert ((workspace / "link").lstat().st_mtime, fingerprint(canary.parent)) == (1, before)


@one_user
def test_requests_that_change_a_file_through_a_reading_descriptor_are_denied(box, scratch):
    path = scratch.canary().path
    box = box.with_options("--read", path)
    flags = f"file = open('{path}')\nflags = fcntl.ioctl(file, {GET_FLAGS}, bytes(8))\n"
    assert box.attempt(flags) == "ok"
    assert box.attempt(f"{flags}fcntl.ioctl(file, {SET_FLAGS}, flags)") == "ENOTTY"
    assert box.attempt(f"{flags}fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)") == "EPERM"
    assert box.attempt(f"os.open('{path}', 3)") == "EPERM"


@one_user
def test_a_host_folder_cannot_be_listed_or_read_for_attributes(box, scratch):
    path = scratch.canary().path
    os.setxattr(path, "user.note", b"x")
    assert box.attempt(f"os.listdir('/usr/..{path.parent}')") == "EACCES"
    assert box.attempt(f"os.getxattr('{path}', 'user.note')") == "ENOTSUP"
    granted = f"os.listdir('{path.parent}'); os.getxattr(os.open('{path}', 0), 'user.note')"
    assert box.attempt(granted, "--read", path.parent) == "ok"


def test_the_hosts_shared_folders_are_closed_and_the_private_one_goes(box):
    # A path through /usr is not redirected.
    folders = "/usr/../proc /usr/../tmp /usr/../dev/shm /dev/pts $HOME $TMPDIR ."
    script = f"for p in {folders}; do ls $p >/dev/null 2>&1 && echo $p; done"
    result = box.sh(f"{script}; pwd; mkdir -p a/b; chmod 0 a")
    home, temporary, _, folder = printed(result).split()
    assert result["enforcement"]["workspace"] == folder
    assert Path(temporary).parent == Path(folder).parent == Path(home)
    assert not Path(home).parent.exists()


def test_the_report_names_the_real_workspace_and_the_features(box, workspace):
    result = box.sh("pwd; python -c 'print(1)'", "--workspace", workspace)
    assert printed(result).split() == [str(workspace), "1"]
    assert result["enforcement"]["workspace"] == str(workspace)
    features = {"private_tmp", "private_proc", "loopback", "unix_sockets", "terminal"}
    assert set(result["enforcement"]["features"]) == features


def test_the_private_folder_is_held_to_the_disk_limit(box):
    script = "for n in 1 2 3 4; do head -c 7M /dev/zero > $TMPDIR/$n; done; sleep {}"
    assert ending(box.sh(script.format(20), "--disk", "16M")) == ("out_of_disk", 137)
    assert ending(box.sh(script.format(0.2), "--disk", "48M")) == ("exited", 0)


@one_user
def test_the_private_folder_is_measured_before_it_is_removed(box):
    # Runs that compete for the CPUs end while their monitors are still waiting for one.
    def fill(_):
        return box.sh("head -c 2M /dev/zero > big", "--disk", "1M")["outcome"]

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(fill, range(24))) == {"out_of_disk"}


@one_user
def test_a_grant_that_holds_other_sandboxes_folders_is_refused(box, scratch, workspace):
    box = box.with_options("--workspace", workspace)
    inside = box.with_env(TMPDIR=scratch.folder("ws/tmp"))
    assert "TMPDIR" in inside.refusal("--", "true", code="isolation_unavailable")
    printed(box.with_env(TMPDIR=scratch.folder("tmp")).sh("true"))


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_a_folder_that_only_root_can_write_needs_a_waiver(box, scratch, workspace):
    need(CURRENT.is_root, "root")
    words = [
        "--workspace",
        workspace,
        "--",
        "sh",
        "-c",
        f"id -u; touch made; cat /usr/..{scratch.canary().path} 2>&1",
    ]
    assert box.result(*words)["stdout"].split()[0] == str(USERS[-1].uid)
    (workspace / "made").unlink()
    os.chown(workspace, 0, 0)
    assert "--waive privileges" in box.refusal(*words, code="isolation_unavailable")
    assert not (workspace / "made").exists()
    result = box.result("--waive", "privileges", *words)
    assert result["stdout"].startswith("0\n")
    assert "Permission denied" in result["stdout"]
    assert not result["enforcement"]["guarantees"]["privileges"]["enforced"]
    assert (workspace / "made").exists()


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_the_root_of_a_rootless_container_needs_no_waiver(box, scratch, workspace):
    need(CURRENT.is_root, "root")
    box = box.under(rootless_container(scratch.owner.uid))
    assert printed(box.sh("id -u")) == "65534"
    assert printed(box.sh("id -u; touch made", "--workspace", workspace)) == "0"
    assert (workspace / "made").stat().st_uid == scratch.owner.uid


def test_attributes_cannot_hide_memory_on_a_tmpfs(box):
    statements = "open('file', 'w'); os.setxattr('file', 'user.held', bytes(4000))"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.chmod(folder, 0o777)
        assert box.with_env(TMPDIR=folder).attempt(statements) == "ENOTSUP"
    assert box.attempt(statements.replace("4000", "100")) == "ok"
