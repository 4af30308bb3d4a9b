"""Outside processes, and the sandbox's own init, are out of the workload's reach."""

import ctypes
import os

import pytest

from support.command import printed
from support.files import unique

UNREACHABLE = {"ESRCH", "ENOENT", "EPERM", "EACCES"}
REACHES = {
    "signal": "os.kill(pid, signal.SIGCONT)",
    "environment": "open(f'/proc/{pid}/environ').read()",
    "descriptors": "os.readlink(f'/proc/{pid}/fd/0')",
    "memory-map": "open(f'/proc/{pid}/maps').read()",
    "root": "os.listdir(f'/proc/{pid}/root/usr')",
    "limits": "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
}


@pytest.mark.parametrize("reach", REACHES)
def test_a_host_process_of_the_same_user_is_out_of_reach(box, unconfined, user, sleeper, reach):
    with sleeper.on_host(user) as process:
        statements = f"pid = {process.pid}\n{REACHES[reach]}"
        assert box.attempt(statements) in UNREACHABLE
        assert unconfined.attempt(statements) == "ok"


def test_host_command_lines_are_not_listed(box, unconfined, user, sleeper):
    search = f"grep -las '{sleeper.argv[1][:-1]}[{sleeper.argv[1][-1]}]' /proc/[0-9]*/cmdline; true"
    with sleeper.on_host(user) as process:
        assert printed(box.sh(search)) == ""
        assert printed(unconfined.sh(search)) == f"/proc/{process.pid}/cmdline"


def test_one_sandbox_does_not_see_another(box, sleeper):
    search = "cat /proc/[0-9]*/comm 2>/dev/null; true"
    with box.start("--", *sleeper.argv):
        sleeper.wait_for(1)
        assert "sleep" not in printed(box.sh(search)).split()


INIT_REACHES = {name: REACHES[name] for name in REACHES if name != "signal"} | {
    "memory": "open(f'/proc/{pid}/mem', 'rb')"
}


@pytest.mark.parametrize("reach", INIT_REACHES)
def test_init_is_out_of_reach(box, uses, reach):
    # With a /proc of its own, PID 1 is the sandbox's and not the host's.
    uses("private_proc")
    assert box.attempt(f"pid = 1\n{INIT_REACHES[reach]}") in UNREACHABLE
    own = "0" if reach == "limits" else "os.getpid()"
    assert box.attempt(f"pid = {own}\n{INIT_REACHES[reach]}") == "ok"


def test_init_is_not_listed(box, uses):
    uses("private_proc")
    own, *listed = printed(box.sh("echo $$; exec ls /proc")).split()
    assert [name for name in listed if name.isdigit()] == [own]


def test_signals_to_init_do_not_disturb_the_run(box, uses):
    uses("private_proc")
    script = "for name in TERM INT HUP STOP KILL; do kill -s $name 1; done 2>/dev/null; sleep 0.1; echo alive"
    assert printed(box.sh(script)) == "alive"


def test_the_workload_holds_only_its_three_streams(box):
    source = """
        import os
        def is_open(fd):
            try:
                return bool(os.fstat(fd))
            except OSError:
                return False
        print(*filter(is_open, range(1024)))
    """
    assert printed(box.python(source)) == "0 1 2"


def test_a_signal_to_the_process_group_stays_inside(box):
    result = box.sh("trap 'echo caught' USR1; kill -s USR1 0; echo alive")
    assert printed(result).split() == ["caught", "alive"]


def test_the_workloads_own_children_can_be_signalled(box, sleeper):
    assert printed(box.sh(f"{sleeper} & kill -s KILL $!; wait $!; echo $?")) == "137"


def test_host_shared_memory_is_out_of_reach(box, unconfined):
    libc = ctypes.CDLL(None)
    key, create_new, remove = 0x5F00_0000 | os.getpid(), 0o3000, 0
    segment = libc.shmget(key, 4096, create_new | 0o666)
    assert segment >= 0
    source = f"import ctypes; print(ctypes.CDLL(None).shmget({key}, 0, 0))"
    try:
        assert printed(box.python(source)) == "-1"
        assert printed(unconfined.python(source)) == str(segment)
    finally:
        libc.shmctl(segment, remove, None)


def test_a_callers_variable_is_absent_unless_passed(box):
    secret = unique()
    box = box.with_env(CANARY=secret)
    script = "env; cat /proc/[0-9]*/environ 2>/dev/null; true"
    assert secret not in printed(box.sh(script))
    assert f"CANARY={secret}" in printed(box.sh(script, "--env", "CANARY"))


@pytest.mark.parametrize(
    "slowing",
    [
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))",
        "os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])",
    ],
)
def test_init_cannot_be_slowed(box, uses, slowing):
    uses("private_proc")
    assert box.attempt(f"pid = 1\n{slowing}") == "EPERM"
    assert box.attempt(f"pid = os.getpid()\n{slowing}") == "ok"
