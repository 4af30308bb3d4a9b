"""What `native` in particular is made of, and that its report credits only what is there."""

import errno
import os
import stat
from pathlib import Path

import pytest

from support import host
from support.command import finish, printed
from support.files import unique
from support.listeners import listen
from support.needs import need
from support.syscalls import NUMBER, Call, answering, landlock_abi, raw_call
from support.users import CURRENT

FEATURES = {"private_root", "private_tmp", "private_proc", "loopback", "unix_sockets", "terminal"}


@pytest.fixture
def native(shutfast):
    return shutfast.with_options("--backend", "native")


@pytest.fixture(params=[errno.ENOSYS, errno.EOPNOTSUPP], ids=["not-built", "turned-off"])
def without_landlock(request, native):
    return native.under(answering({Call("landlock_create_ruleset"): request.param}))


def credits(report: dict) -> str:
    return " ".join(by for held in report["guarantees"].values() for by in held["by"]).lower()


def test_every_feature_is_offered(native):
    assert set(native.enforcement()["features"]) >= FEATURES


@pytest.mark.parametrize("kind", ["user", "mnt", "pid", "net", "ipc", "uts"])
def test_the_workload_has_a_namespace_of_its_own(native, kind):
    inside = printed(native.sh(f"readlink /proc/self/ns/{kind}"))
    assert inside.startswith(f"{kind}:")
    assert inside != os.readlink(f"/proc/self/ns/{kind}")


def test_landlock_is_credited_where_the_kernel_has_it(native):
    need(landlock_abi(), "a kernel with Landlock")
    assert "landlock" in credits(native.enforcement())


def test_without_landlock_the_report_says_so(without_landlock):
    report = without_landlock.enforcement()
    assert report["isolation"] == "full"
    assert "landlock" not in credits(report)
    assert any("landlock" in caveat.lower() for caveat in report["caveats"])


def test_without_landlock_namespaces_still_confine(without_landlock, scratch):
    own, sibling = scratch.canary("tenant-a/canary"), scratch.canary("tenant-b/canary")
    box = without_landlock.with_options("--read", own.path.parent)
    assert printed(box.sh(f"cat {own.path}")) == own.secret
    assert box.attempt(f"open('{own.path}', 'a')") == "EROFS"
    assert box.attempt(f"open('{sibling.path}')") == "ENOENT"
    with listen("tcp", scratch.path) as listener:
        assert box.attempt(listener.dial) == "ECONNREFUSED"
        assert not listener.was_reached()


def test_memory_is_credited_to_a_cgroup_exactly_when_the_workload_is_in_one(native, user, sleeper):
    with native.start("--json", "--", "sh", "-c", f"{sleeper} & read line") as process:
        [pid] = sleeper.wait_for(1)
        in_cgroup = f"shutfast-{process.pid}-" in Path(f"/proc/{pid}/cgroup").read_text()
        assert bool(host.cgroups_of(process.pid)) == in_cgroup
        memory = finish(process, "\n").result["enforcement"]["guarantees"]["memory"]
    assert memory["strength"] == ("kernel" if in_cgroup else "supervised")
    assert in_cgroup or not user.is_root


def test_root_gives_each_sandbox_its_own_uid_and_others_keep_theirs(native, user, sleeper):
    with native.start("--", *sleeper.argv), native.start("--", *sleeper.argv):
        uids = {int(host.status(pid)["Uid"].split()[0]) for pid in sleeper.wait_for(2)}
    if user.is_root:
        assert len(uids - {0}) == 2
    else:
        assert uids == {user.uid}


def test_the_guests_disk_priority_cannot_be_lowered(native):
    process, idle = 1, 3 << 13
    assert native.attempt(raw_call(NUMBER["ioprio_set"], process, 1, idle)) == "EPERM"
    assert native.attempt(raw_call(NUMBER["ioprio_set"], process, 0, idle)) == "ok"


def test_the_old_call_for_limits_leaves_the_core_limit_too(native):
    lower = f"ctypes.CDLL(None).syscall({NUMBER['setrlimit']}, which, bytes(16))"
    source = f"import ctypes, resource\nfor which in 4, 1: {lower}; print(resource.getrlimit(which))"
    assert printed(native.python(source)).splitlines() == ["(1, 1)", "(0, 0)"]


def test_what_tells_of_the_host_in_proc_is_empty(native):
    assert Path("/proc/cmdline").read_text()
    assert printed(native.sh("cat /proc/cmdline /proc/keys 2>/dev/null; head -c 5 /proc/version")) == "Linux"


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_a_device_in_a_grant_does_not_open(native, workspace):
    need(CURRENT.is_root, "root, to make a device")
    os.mknod(workspace / "null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    assert (workspace / "null").read_bytes() == b""
    assert native.attempt("open('null')", "--workspace", workspace) == "EACCES"


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_the_guest_keeps_none_of_the_callers_variables(native, sleeper):
    need(CURRENT.is_root, "root, to read an undumpable process")
    secret = unique()
    with native.with_env(CANARY=secret).start("--", *sleeper.argv) as launcher:
        [workload] = sleeper.wait_for(1)
        assert secret.encode() in Path(f"/proc/{launcher.pid}/environ").read_bytes()
        assert secret.encode() not in Path(f"/proc/{host.status(workload)['PPid']}/environ").read_bytes()


def test_fallocate_works_on_a_private_file_beside_a_measured_folder(native, workspace):
    script = "fallocate -l 1M /tmp/private && stat -c %b /tmp/private; fallocate -l 1M granted"
    result = native.sh(script, "--workspace", workspace)
    assert result["stdout"] == "2048\n"
    assert "not supported" in result["stderr"]
    full = native.sh("fallocate -l 9M /tmp/private", "--workspace", workspace, "--disk", "8M")
    assert "No space left" in full["stderr"]


def test_fallocate_keeps_to_the_callers_own_limit(native, workspace):
    script = (
        "ulimit -S -f 100; for size in 1K 1M; do fallocate -l $size /tmp/a; echo $?; done; wc -c < /tmp/a"
    )
    assert native.sh(script, "--workspace", workspace)["stdout"] == "0\n153\n1024\n"


def test_a_private_file_can_be_setuid_beside_a_writable_folder(native, workspace):
    script = "touch /tmp/private granted; chmod 4755 /tmp/private granted; stat -c %A /tmp/private granted"
    private, granted = printed(native.sh(script, "--workspace", workspace)).split()
    assert (private, "s" in granted.lower()) == ("-rwsr-xr-x", False)


def test_a_call_with_a_wrong_key_is_still_passed_to_the_guest(native, workspace):
    def chmod(mode, key):
        call = f"libc.syscall({NUMBER['fchmodat']}, -100, b'file', {mode}, 0, 0, ctypes.c_long({key}))"
        return f"import ctypes; libc = ctypes.CDLL(None); open('file', 'w'); print({call})"

    assert printed(native.python(chmod(0o4700, 0), "--workspace", workspace)) == "-1"
    assert printed(native.python(chmod(0o700, 0), "--workspace", workspace)) == "0"
