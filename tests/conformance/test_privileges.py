"""No capabilities, no way to gain any, and never the host's root."""

import pytest

from support import host
from support.command import printed


def test_seen_from_the_host_the_workload_has_no_privilege(box, backend, user, sleeper, in_image):
    with box.start("--", *sleeper.argv):
        [pid] = sleeper.wait_for(1)
        status = host.status(pid)
    for ids in "Uid", "Gid", "Groups":
        assert "0" not in status[ids].split(), ids
    # Without a user namespace only root can empty the bounding set. Under no_new_privs it grants nothing.
    bounding = ["CapBnd"] if user.is_root or backend != "landlock" else []
    for capabilities in "CapInh", "CapPrm", "CapEff", "CapAmb", *bounding:
        # An image's user namespace keeps CAP_DAC_OVERRIDE.
        kept = 2 if in_image and capabilities not in ("CapInh", "CapAmb") else 0
        assert int(status[capabilities], 16) == kept, capabilities
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


@pytest.mark.parametrize(
    ("call", "control"),
    [
        ("os.setuid(0)", "os.setuid(os.getuid())"),
        ("os.setgid(0)", "os.setgid(os.getgid())"),
        ("os.setgroups([0])", "os.getgroups()"),
        ("os.chown('file', 0, 0)", "os.chown('file', os.getuid(), os.getgid())"),
        ("os.mknod('null', stat.S_IFCHR | 0o600, os.makedev(1, 3))", "os.mkfifo('fifo')"),
    ],
    ids=["setuid", "setgid", "setgroups", "chown", "mknod"],
)
def test_what_only_root_may_do_is_denied(box, call, control, in_image):
    if in_image and "mknod" not in call:
        # There the call seems to succeed, and changes nothing.
        ids = "(os.getresuid(), os.getresgid(), os.getgroups(), os.stat('file')[4:6])"
        unchanged = f"before = {ids}\n{call.replace('0', '5')}\nassert {ids} == before"
        assert box.attempt(f"open('file', 'w')\n{unchanged}") == "ok"
    else:
        assert box.attempt(f"open('file', 'w')\n{call}") in {"EPERM", "EINVAL", "EACCES"}
    assert box.attempt(f"open('file', 'w')\n{control}") == "ok"


def test_file_modes_bind_the_workload(box, scratch, workspace, in_image):
    canary = scratch.canary("ws/canary")
    assert box.attempt("open('canary')", "--workspace", workspace) == "ok"
    canary.path.chmod(0)
    assert box.attempt("open('canary')", "--workspace", workspace) == ("ok" if in_image else "EACCES")


def test_no_kernel_setting_is_writable(box, uses):
    uses("private_proc")
    paths = "/proc/sys/kernel/core_pattern /proc/sys/vm/drop_caches /proc/sysrq-trigger /dev/null"
    assert printed(box.sh(f"for p in {paths}; do test -w $p && echo $p; done; true")) == "/dev/null"


def test_only_harmless_devices_exist(box, uses):
    uses("private_root")
    # Not `find -type`, which trusts the folder's entry and so misses a device that is bound over a file.
    script = "for p in $(find /dev ! -type l); do test -b $p -o -c $p && echo $p; done; true"
    devices = set(printed(box.sh(script)).split())
    harmless = {f"/dev/{name}" for name in ["null", "zero", "full", "random", "urandom", "tty"]}
    assert "/dev/null" in devices
    assert devices <= harmless | {"/dev/ptmx", "/dev/pts/ptmx"}


def test_the_limit_that_keeps_a_crash_from_the_hosts_handler_stays(box):
    source = "from resource import *; setrlimit({0}, (0, 0)); print(getrlimit({0}))"
    assert printed(box.python(source.format("RLIMIT_CORE"))) == "(1, 1)"
    assert printed(box.python(source.format("RLIMIT_FSIZE"))) == "(0, 0)"
