"""Stand-ins for hosts that deny namespaces or delegate a cgroup. Each is for `Shutfast.under`, and changes
only that process and what it starts."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from support.syscalls import NAMESPACES, PR_SET_DUMPABLE, Call, answering

_libc = ctypes.CDLL(None, use_errno=True)
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x4000, 0x4_0000


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter_user_namespace(roots_map: str = "0 0 4294967295") -> None:
    """An ordinary user keeps its own id. Root gets a range, which only a process outside can arrange."""
    uid, gid, process = os.geteuid(), os.getegid(), Path(f"/proc/{os.getpid()}")
    _check(_libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))
    entered, tell = os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.close(tell)
            if os.read(entered, 1):
                if uid != 0:
                    (process / "setgroups").write_text("deny")
                for name, own in ("uid_map", uid), ("gid_map", gid):
                    (process / name).write_text(roots_map if uid == 0 else f"{own} {own} 1")
        finally:
            os._exit(0)
    _check(_libc.unshare(NAMESPACES["user"]))
    os.write(tell, b"x")
    os.waitpid(helper, 0)


def limited(most: int = 0) -> None:
    """Only so many more user namespaces may be made; by default none, as under `bwrap --disable-userns`."""
    enter_user_namespace()
    # The setting belongs to the namespace that was just entered.
    Path("/proc/sys/user/max_user_namespaces").write_text(str(most))


def rootless_container(first_id: int) -> Callable[[], None]:
    """For root: becomes the root of 65,536 ids that start at another user's."""

    def enter() -> None:
        enter_user_namespace(f"0 {first_id} 65536")
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)

    return enter


def covering(path: str, source: str | Path) -> Callable[[], None]:
    """Shows `source` at `path`, in a mount namespace of its own."""

    def cover() -> None:
        if os.geteuid() != 0:
            enter_user_namespace()
        _check(_libc.unshare(NAMESPACES["mount"]))
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None))
        _check(_libc.mount(os.fsencode(source), os.fsencode(path), None, ctypes.c_ulong(_BIND), None))

    return cover


def remounting_proc(flags: int) -> Callable[[], None]:
    """For root: changes the flags of /proc, in a mount namespace of its own."""

    def remount() -> None:
        _check(_libc.unshare(NAMESPACES["mount"]))
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None))
        _check(_libc.mount(None, b"/proc", None, ctypes.c_ulong(_REMOUNT | _BIND | flags), None))

    return remount


def enter_empty_network() -> None:
    """For root: moves this thread to a network namespace with only a loopback."""
    set_flags, up = 0x8914, 1
    _check(_libc.unshare(NAMESPACES["net"]))
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sh22x", b"lo", up))


def offline() -> None:
    """A host with no route out, for any user."""
    if os.geteuid() != 0:
        enter_user_namespace()
    enter_empty_network()


def delegated() -> None:
    """Alone in a new cgroup v2 of its user's, beneath the one that scripts/vm.d/suite prepared."""
    own = Path(os.environ["SHUTFAST_TEST_CGROUP"], f"run-{os.getpid()}")
    own.mkdir()
    (own / "cgroup.procs").write_text("0")


_ANY_NAMESPACE = sum(NAMESPACES.values())
# What Docker's default seccomp profile does to the calls that matter here.
FILTERED = {
    Call("clone", any_bit=_ANY_NAMESPACE): errno.EPERM,
    Call("clone3"): errno.ENOSYS,
    **{Call(name): errno.EPERM for name in ["unshare", "setns", "mount", "open_tree", "pidfd_getfd"]},
}
NO_LANDLOCK = {Call(f"landlock_{name}"): errno.EOPNOTSUPP for name in ["create_ruleset", "add_rule"]}

HOSTS: dict[str, Callable[[], None] | None] = {
    "plain": None,
    "filtered": answering(FILTERED),
    "limited": limited,
    "offline": offline,
    "masked": covering("/proc/uptime", "/dev/null"),
    "delegated": delegated,
}


def chosen(default: str) -> list[str]:
    """The hosts that SHUTFAST_TEST_HOSTS names, parted by commas."""
    return os.environ.get("SHUTFAST_TEST_HOSTS", default).split(",")


def is_filtered() -> bool:
    """The suite itself runs under a seccomp filter, as in a container."""
    return "\nSeccomp:\t2" in Path("/proc/self/status").read_text()
