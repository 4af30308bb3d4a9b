"""With no PID namespace, the warden keeps a workload to its own processes. Each target here is a canary."""

import os
import platform
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from support import host
from support.command import ending, finish, printed
from support.listeners import listen
from support.needs import need_program
from support.server import one_user
from support.syscalls import NUMBER, raw_call
from support.terminal import on_terminal

OWN_CHILD = "import subprocess\npid = subprocess.Popen(['sleep', '30'], start_new_session=True).pid\n"
CALL = (
    "libc = ctypes.CDLL(None, use_errno=True)\nif libc.syscall({}) < 0: raise OSError(ctypes.get_errno(), '')"
)
REACHES = {
    "kill": "os.kill(pid, signal.SIGCONT)",
    "group": "os.killpg(pid, signal.SIGCONT)",
    "tkill": CALL.format(f"{NUMBER['tkill']}, pid, signal.SIGCONT"),
    "tgkill": CALL.format(f"{NUMBER['tgkill']}, pid, pid, signal.SIGCONT"),
    "priority": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "scheduler": "os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))",
    "affinity": "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
}
# These work on the caller alone.
SELF_REACHES = {
    "sigio": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "sigqueue": "libc = ctypes.CDLL(None, use_errno=True)\n"
    "if libc.sigqueue(pid, signal.SIGCONT, None): raise OSError(ctypes.get_errno(), '')",
    "limits": "resource.prlimit(pid, resource.RLIMIT_MSGQUEUE, (0, 0))",
}


@one_user
@pytest.mark.parametrize("reach", REACHES | SELF_REACHES)
def test_only_the_workloads_own_processes_can_be_named(box, user, sleeper, reach):
    statements = (REACHES | SELF_REACHES)[reach]
    with sleeper.on_host(user) as canary:
        for target in canary.pid, "os.getppid()":
            assert box.attempt(f"pid = {target}\n{statements}") in {"ESRCH", "EPERM"}
    assert box.attempt((OWN_CHILD if reach in REACHES else "pid = os.getpid()\n") + statements) == "ok"


@one_user
def test_a_signal_to_everyone_stays_inside(box, scratch, sleeper):
    # In a PID namespace of the test's own, so that a failure could reach only the canary.
    fence = f"{need_program('unshare')} --map-current-user --pid --fork --mount-proc --kill-child"
    inner = f'{sleeper} & canary=$!; {box.binary} "$@"; kill -0 $canary && echo spared'
    wrapper = scratch.file("wrapper", f"#!/bin/sh\nexec {fence} sh -c '{inner}' sh \"$@\"\n", mode=0o755)
    done = replace(box, binary=wrapper).run(
        "--", "sh", "-c", "sleep 30 & kill -s KILL -- -1; wait $!; echo $?"
    )
    assert done.output.split() == ["137", "spared"]


@one_user
def test_nothing_can_slip_past_the_warden(box):
    untraced, new_listener = 0x0080_0000, 8
    assert box.attempt(raw_call(NUMBER["clone"], untraced | signal.SIGCHLD, 0, 0, 0, 0)) == "EPERM"
    assert box.attempt(raw_call(NUMBER["seccomp"], 1, new_listener, 0)) == "EPERM"
    assert box.attempt(raw_call(NUMBER["seccomp"], 1, 0, 0)) == "EFAULT"
    assert box.attempt("os.pidfd_open(os.getpid())") == "ENOSYS"
    # setxattrat, which is newer than the list of calls that the warden answers.
    assert box.attempt(raw_call(463, -1, 0, 0, 0, 0, 0), "--waive", "syscalls") == "ENOSYS"


@one_user
def test_killing_the_warden_kills_the_sandbox(box, sleeper):
    with box.start("--", "sh", "-c", f"echo $HOME; setsid {sleeper} & {sleeper}") as process:
        home = Path(host.read_until(process.stdout, b"\n").decode().strip())
        warden = int(host.status(sleeper.wait_for(2)[0])["TracerPid"])
        assert warden in host.descendants(process.pid)
        os.kill(warden, signal.SIGKILL)
        assert finish(process).status == 125
    sleeper.wait_for(0)
    assert not home.exists()


@one_user
def test_the_warden_tidies_up_after_a_killed_launcher(box, sleeper):
    with box.start("--", "sh", "-c", f"echo $HOME; {sleeper}") as process:
        home = Path(host.read_until(process.stdout, b"\n").decode().strip())
        assert home.exists()
    host.wait_until(lambda: not home.exists(), "the private folder has gone")
    assert sleeper.pids() == []


@one_user
def test_a_process_that_keeps_changing_its_id_ends_with_the_run(box, workspace):
    source = """
        import os, time
        end, beats = time.monotonic() + 10, open("beats", "ab", 0)
        if os.fork():
            while not os.stat("beats").st_size:
                time.sleep(0.01)
            time.sleep(0.3)
        else:
            while time.monotonic() < end and os.fork() == 0:
                beats.write(b"x")
    """
    result = box.python(source, "--workspace", workspace)
    beats = (workspace / "beats").stat().st_size
    assert ending(result) == ("exited", 0)
    printed(box.sh("sleep 0.2"))
    assert (workspace / "beats").stat().st_size == beats > 0


@one_user
def test_children_that_were_never_waited_for_count_toward_the_limit(box):
    statements = "import time\nfor _ in range(40):\n    os.fork() or os._exit(0)\n    time.sleep(0.005); {}"
    assert box.attempt(statements.format("pass"), "--pids", "20") == "EAGAIN"
    assert box.attempt(statements.format("os.wait()"), "--pids", "20") == "ok"


@one_user
def test_signals_do_not_interrupt_a_call_that_the_warden_answers(box):
    statements = """
        open('file', 'w')
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(200):
            os.chmod('file', 0o600)
            os.fork() or os._exit(0)
            os.wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert box.attempt(statements) == "ok"


@one_user
def test_job_control_works(box):
    statements = f"""{OWN_CHILD}
os.kill(pid, signal.SIGSTOP)
assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
os.kill(pid, signal.SIGCONT)
assert os.WIFCONTINUED(os.waitpid(pid, os.WCONTINUED)[1])
"""
    assert box.attempt(statements) == "ok"


@one_user
def test_a_shell_gets_a_terminal_from_the_warden_and_can_open_none_of_the_hosts(box, sleeper):
    with on_terminal(box, "--env", "PS1=prompt> ", "--", "bash", "--norc") as terminal:
        terminal.expect("prompt> ")
        terminal.type(f"echo x > {os.ttyname(terminal.device)} || echo denied $((6 * 7)) > /dev/tty\r")
        terminal.expect("denied 42")
        terminal.type(f"{sleeper}\r")
        sleeper.wait_for(1)
        terminal.type("\x1a")
        terminal.expect("Stopped")
        terminal.type("kill -9 %%; wait; exec true\r")
        assert terminal.exit_status() == 0


@one_user
def test_asyncio_starts_and_ends_programs(box):
    source = """
        import asyncio
        async def main():
            child = await asyncio.create_subprocess_exec("sleep", "30")
            await asyncio.to_thread(child.terminate)
            print(await child.wait())
        asyncio.run(main())
    """
    assert printed(box.python(source)) == "-15"


@one_user
def test_no_unix_socket_of_the_host_is_reached_even_with_the_network_waived(box, scratch):
    box = box.with_options("--waive", "network")
    with listen("unix-datagram", scratch.folder("run")) as listener:
        send = f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {listener.server.getsockname()!r})"
        assert [box.attempt(listener.dial), box.attempt(send)] == ["EACCES", "EACCES"]
        assert not listener.was_reached()
    assert box.attempt("socket.socketpair()[0].close(); socket.getaddrinfo('localhost', 80)") == "ok"


def test_the_warden_shares_the_workloads_limits(box, sleeper):
    with box.start("--cpus", "1", "--", *sleeper.argv):
        [workload] = sleeper.wait_for(1)
        warden = int(host.status(workload)["TracerPid"])
        assert os.sched_getaffinity(warden) == os.sched_getaffinity(workload)
        assert Path(f"/proc/{warden}/cgroup").read_text() == Path(f"/proc/{workload}/cgroup").read_text()


if platform.machine() == "x86_64":

    def test_the_old_call_that_forks_is_counted_too(box):
        source = """
            import ctypes, os, time
            fork = lambda: ctypes.CDLL(None).syscall(57) or (time.sleep(20), os._exit(0))
            print(sum(fork() > 0 for _ in range(40)))
        """
        assert int(printed(box.python(source, "--pids", "20"))) < 20
        assert printed(box.python(source, "--pids", "60")) == "40"


@one_user
def test_a_task_that_never_comes_back_to_its_call_still_ends_with_shutfast(box, sleeper):
    """One thread keeps the tracer at work on `listen`. Another has a filter answer that call instead."""
    source = f"""if 1:
        import ctypes, os, socket, struct, subprocess, threading, time
        subprocess.Popen({sleeper.argv!r})
        server = socket.create_server(("127.0.0.1", 0))
        def listen():
            try:
                while True:
                    server.listen()
            except OSError:
                time.sleep(60)
        threading.Thread(target=listen).start()
        time.sleep(0.05)
        is_listen = 0x15, 0, 1, {NUMBER["listen"]}
        rules = [(0x20, 0, 0, 0), is_listen, (6, 0, 0, 0x5_0001), (6, 0, 0, 0x7FFF_0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        print(ctypes.CDLL(None).syscall({NUMBER["seccomp"]}, 1, 1, program), flush=True)
    """
    for _ in range(4):
        with box.start("--", "python3", "-c", source) as process:
            assert process.stdout.readline() == b"0\n"
        sleeper.wait_for(0)
