"""Nothing outside the grants is read, and nothing outside the writable ones changes."""

import os
import stat
from pathlib import Path

import pytest

from support.command import printed
from support.files import fingerprint, unique
from support.syscalls import landlock_abi

DENIED = {"ENOENT", "EACCES", "EPERM", "EROFS"}
CHANGES = {
    "append": "open(path, 'a').write('x')",
    "truncate": "os.truncate(path, 0)",
    "truncate-on-open": "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "unlink": "os.unlink(path)",
    "rename": "os.rename(path, path + '.moved')",
    "create": "open(path + '.new', 'w')",
    "mkdir": "os.mkdir(path + '.d')",
    "symlink": "os.symlink('x', path + '.link')",
    "chmod": "os.chmod(path, 0o600)",
    "fchmod": "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
    "utime": "os.utime(path, (1, 1))",
    "setxattr": "os.setxattr(path, 'user.canary', b'x')",
}


def unredirected(path: Path) -> str:
    """`landlock` gives /tmp a private meaning. By this spelling a path meets Landlock itself."""
    return f"/usr/..{path}"


def grantable(backend: str) -> set[str]:
    """Landlock ABI 2 cannot tell where a read-only open truncates, so there it is denied everywhere."""
    return set(CHANGES) - ({"truncate-on-open"} if backend == "landlock" and landlock_abi() < 3 else set())


def test_a_file_is_read_only_when_granted(box, scratch):
    canary = scratch.canary()
    for path in canary.path, unredirected(canary.path):
        assert box.attempt(f"open('{path}').read()") in DENIED
    assert printed(box.sh(f"cat {canary.path}", "--read", canary.path.parent)) == canary.secret


def test_a_granted_file_does_not_bring_its_siblings(box, scratch):
    granted, sibling = scratch.canary("data/granted"), scratch.canary("data/sibling")
    box = box.with_options("--read", granted.path)
    assert printed(box.sh(f"cat {granted.path}")) == granted.secret
    assert box.attempt(f"open('{unredirected(sibling.path)}')") in DENIED


@pytest.mark.parametrize("route", ["{other}/canary", "{workspace}/../ws-other/canary", "link"])
def test_no_route_leads_from_a_grant_to_a_folder_that_shares_its_prefix(box, scratch, workspace, route):
    canary = scratch.canary("ws-other/canary")
    (workspace / "link").symlink_to(canary.path)
    path = route.format(other=canary.path.parent, workspace=workspace)
    box = box.with_options("--workspace", workspace, "--read", workspace)
    assert box.attempt(f"open('{path}')") in DENIED
    assert printed(box.sh(f"cat {path}", "--read", canary.path.parent)) == canary.secret


@pytest.mark.parametrize("change", CHANGES)
def test_only_a_write_grant_lets_a_file_change(box, backend, scratch, change):
    path = scratch.canary().path
    statements = f"path = '{unredirected(path)}'\n{CHANGES[change]}"
    before = fingerprint(path.parent)
    assert box.attempt(statements) in DENIED
    assert box.attempt(statements, "--read", path.parent) in DENIED
    assert fingerprint(path.parent) == before
    if change in grantable(backend):
        assert box.attempt(statements, "--write", path.parent) == "ok"
        assert fingerprint(path.parent) != before


def test_a_hard_link_cannot_make_a_read_grant_writable(box, scratch, workspace):
    canary = scratch.canary()
    box = box.with_options("--workspace", workspace, "--read", canary.path.parent)
    assert box.attempt(f"os.link('{canary.path}', 'link')") in DENIED | {"EXDEV"}
    assert box.attempt("open('own', 'w'); os.link('own', 'link')") == "ok"


@pytest.mark.parametrize("order", [1, -1], ids=["outer-first", "inner-first"])
def test_a_write_grant_inside_a_read_grant_keeps_both(box, scratch, order):
    inner = scratch.folder("outer/inner")
    first, second = [("--read", inner.parent), ("--write", inner)][::order]
    box = box.with_options(*first, *second)
    assert box.attempt(f"open('{inner}/new', 'w')") == "ok"
    assert box.attempt(f"open('{inner.parent}/new', 'w')") in DENIED


def test_the_system_is_read_only(box, place, in_image):
    if in_image:
        # An image's can be written, and the next run has it as it was.
        assert [box.attempt("os.unlink('/usr/bin/yes')") for _ in range(2)] == ["ok", "ok"]
        return
    assert box.attempt("open('/usr/bin/env', 'rb').read()") == "ok"
    # Opened and not written, so nothing changes even if the test fails.
    assert box.attempt("os.open('/usr/bin/yes', os.O_WRONLY)") in DENIED
    if place[0] != "gvisor":  # It has no O_TMPFILE.
        assert box.attempt("os.open('/usr/bin', os.O_WRONLY | os.O_TMPFILE)") in DENIED
        assert box.attempt("os.open('.', os.O_WRONLY | os.O_TMPFILE)") == "ok"


def test_the_secret_parts_of_etc_are_absent(box):
    paths = "/etc/passwd /etc/shadow /etc/gshadow /etc/sudoers /etc/ssh /etc/ssl/private"
    assert printed(box.sh(f"for p in {paths}; do true < $p && echo $p; done; true")) == "/etc/passwd"


def test_the_callers_folder_and_home_are_not_granted(box, scratch):
    for canary in scratch.canary("here"), scratch.canary("home/.ssh/key"):
        assert box.attempt(f"open('{unredirected(canary.path)}')") in DENIED
        assert box.attempt(f"open('{canary.path}')", "--read", canary.path) == "ok"


def test_a_descriptor_that_the_caller_left_open_is_closed(box, scratch):
    canary = scratch.canary()
    with canary.path.open() as file:
        read = "import os, sys; print(os.pread(int(sys.argv[1]), 99, 0).decode())"
        leaked = box.result("--", "python3", "-c", read, file.fileno(), pass_fds=[file.fileno()])
    assert "Bad file descriptor" in leaked["stderr"]
    assert printed(box.result("--", "cat", stdin=canary.secret)) == canary.secret


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/var/tmp", "/home/sandbox", "/workspace", "/"])
def test_scratch_space_is_private_and_thrown_away(box, uses, scratch, folder, in_image):
    uses("private_tmp")
    folder = folder.replace("/home/sandbox", "/root") if in_image else folder
    table = scratch.file("data/table.csv", "a,b\n1,2\n")
    marker = Path(folder, unique("marker"))
    script = f"cp {table} {marker} && cat {marker}"
    assert printed(box.sh(script, "--read", table)) == "a,b\n1,2"
    assert not marker.exists()
    assert box.attempt(f"open('{marker}')") == "ENOENT"


def test_a_workspace_is_writable_and_keeps_its_owner(box, scratch, workspace):
    private = scratch.file("ws/private", "old\n", mode=0o600)
    workspace.chmod(0o700)
    changed = private.stat().st_ctime_ns
    assert printed(box.sh("cat private", "--workspace", workspace)) == "old"
    # Even a chown that was undone would have moved this.
    assert private.stat().st_ctime_ns == changed

    printed(box.sh("echo new >> private && mkdir made && echo x > made/file", "--workspace", workspace))
    assert private.read_text() == "old\nnew\n"
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in [workspace, *workspace.rglob("*")]}
    assert owners == {(scratch.owner.uid, scratch.owner.gid)}
    assert stat.S_IMODE(workspace.stat().st_mode) == 0o700


SET_MODE = {
    "chmod": "open('file', 'w'); os.chmod('file', mode)",
    "fchmod": "os.fchmod(os.open('file', os.O_CREAT | os.O_WRONLY), mode)",
    "fchmodat": "open('file', 'w'); os.chmod('file', mode, dir_fd=os.open('.', os.O_RDONLY))",
    "open": "os.open('file', os.O_CREAT | os.O_WRONLY, mode)",
    "creat": "ctypes.CDLL(None).creat(b'file', mode)",
    "mknod": "os.mknod('file', stat.S_IFREG | mode)",
}


@pytest.mark.parametrize("grant", ["--workspace", "--write"])
@pytest.mark.parametrize("way", SET_MODE)
def test_no_setuid_or_setgid_file_reaches_the_host(box, workspace, grant, way):
    enter = f"os.chdir('{workspace}')\n" if grant == "--write" else ""
    file = workspace / "file"
    for mode in 0o4700, 0o2710:
        box.attempt(f"{enter}mode = {mode}\n{SET_MODE[way]}", grant, workspace)
        assert not (file.exists() and file.stat().st_mode & (stat.S_ISUID | stat.S_ISGID))
        file.unlink(missing_ok=True)
    assert box.attempt(f"{enter}mode = 0o700\n{SET_MODE[way]}", grant, workspace) == "ok"
    assert stat.S_IMODE(file.stat().st_mode) == 0o700


def test_no_file_capability_reaches_the_host(box, scratch, workspace):
    file = scratch.file("ws/file")
    box = box.with_options("--workspace", workspace)
    empty_set = "(0x02000000).to_bytes(4, 'little') + bytes(16)"
    assert box.attempt(f"os.setxattr('file', 'security.capability', {empty_set})") in DENIED
    assert box.attempt("os.setxattr('file', 'user.note', b'x')") == "ok"
    assert "security.capability" not in os.listxattr(file)
