"""A pause holds against the workload, and a resume leaves no trace.

Root's sandboxes are held by a frozen cgroup where the host has one, and an ordinary user's by ptrace.
"""

import os
import signal
import time
from pathlib import Path

import pytest

from support.command import printed
from support.host import cgroups_of, descendants, is_alive, status, wait_until
from support.server import one_user

# Long enough for anything that can run, or that keeps a timer, to do so.
QUIET_TIME = 0.25

# A timer and a sibling send SIGCONT, threads and orphans come and go, and a vfork never returns.
HOSTILE = """
import ctypes, os, signal, struct, threading, time
libc = ctypes.CDLL(None)
def forever(step):
    if os.fork() == 0:
        while True:
            try:
                step()
            except (BlockingIOError, RuntimeError):
                time.sleep(0.01)  # It is at the limit on processes.
def send_sigcont_by_timer():
    timer = ctypes.c_void_p()
    event = struct.pack("qii48x", 0, signal.SIGCONT, 0)
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, struct.pack("4q", 0, 10**7, 0, 10**7), None) == 0
def wake_all():
    os.killpg(0, signal.SIGCONT)
    time.sleep(0.01)
def hop():
    if os.fork():
        os._exit(0)
    time.sleep(0.001)
def start_thread():
    threading.Thread(target=time.sleep, args=[0.01]).start()
    time.sleep(0.005)
os.mkfifo("fifo")
forever(wake_all)
forever(hop)
forever(start_thread)
open_fifo = [(os.POSIX_SPAWN_OPEN, 0, "fifo", 0, 0)]
forever(lambda: os.posix_spawn("/bin/true", ["true"], {}, file_actions=open_fifo))
libc.prctl(4, 0)  # PR_SET_DUMPABLE
send_sigcont_by_timer()
ticks = open("ticks", "wb", buffering=0)
while True:
    ticks.write(b".")
    print(".", end="", flush=True)
    time.sleep(0.005)
"""

TRACING = """
import ctypes, os, time
if (child := os.fork()) == 0:
    while True:
        time.sleep(0.005)
assert ctypes.CDLL(None).ptrace(0x4206, child, 0, 0) == 0  # PTRACE_SEIZE
while True:
    print(".", end="", flush=True)
    time.sleep(0.005)
"""


@pytest.fixture(params=["native", "landlock"])
def served(request, own_server):
    return own_server.start(f'backend = "{request.param}"\nserver.pool = 0')


def switches(pids):
    """For each thread, how often it has left a CPU."""
    counts = {}
    for thread in (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*")):
        fields = status(int(thread.name))
        counts[thread] = fields.get("voluntary_ctxt_switches"), fields.get("nonvoluntary_ctxt_switches")
    return counts


def stays_still(measure):
    before = measure()
    time.sleep(QUIET_TIME)
    return measure() == before


def assert_nothing_runs(server):
    """That includes the guest and whatever holds the pause, which may still be on their way to sleep."""
    wait_until(lambda: stays_still(lambda: switches(descendants(server.process.pid))), "nothing runs")


def wait_for_output(api, run):
    def length():
        return len(api.get(f"/v1/runs/{run}").ok()["stdout"])

    before = length()
    wait_until(lambda: length() > before + 3, "the run prints more")


def start_printing(box, code, **fields):
    run = box.submit(code=code, background=True, **fields).ok(202)["id"]
    wait_for_output(box.client, run)
    return run


def pause(box):
    paused = box.call("POST", "/pause").ok()
    assert (paused["status"], paused["processes_kept"]) == ("paused", True)


def test_nothing_runs_in_a_paused_sandbox_whatever_it_tries(served):
    api = served.client()
    box = api.sandbox()
    # A limit on CPU time has the guest keep a timer.
    run = start_printing(box, HOSTILE, limits={"cpu_time": "60s"})
    wait_until(lambda: not stays_still(lambda: switches(descendants(served.process.pid))), "it runs")
    (ticks,) = served.holds("ticks")
    for _ in range(2):
        pause(box)
        at_the_answer = ticks.stat().st_size
        assert_nothing_runs(served)
        # A write that was waiting for the disk may finish.
        assert ticks.stat().st_size <= at_the_answer + 1
        assert box.call("POST", "/resume").ok()["status"] == "running"
        wait_for_output(api, run)
    assert api.get(f"/v1/runs/{run}").ok()["stderr"] == ""
    assert [name for name in cgroups_of(served.process.pid) if "paused" in name] == []
    assert served.children_named("shutfast-holder") == []


def test_job_control_sees_no_pause_and_a_stopped_job_stays_stopped(served):
    box = served.client().sandbox()
    start = """
        import os, signal, subprocess
        stopped, running = subprocess.Popen(["sleep", "100"]), subprocess.Popen(["sleep", "100"])
        stopped.send_signal(signal.SIGSTOP)
        os.waitpid(stopped.pid, os.WUNTRACED)
        heard = []
        signal.signal(signal.SIGCONT, lambda *_: heard.append("SIGCONT"))
        def news(job): return os.waitpid(job.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)[0]
    """
    printed(box.python(start))
    pause(box)
    box.call("POST", "/resume").ok()
    result = box.python("print(news(stopped), news(running), heard)")
    assert (printed(result), result["state_lost"]) == ("0 0 []", False)

    def states():
        sleepers = [status(pid) for pid in descendants(served.process.pid)]
        return sorted(each["State"][0].upper() for each in sleepers if each.get("Name") == "sleep")

    wait_until(lambda: states() == ["S", "T"], "one job sleeps and the other is stopped")
    printed(box.python("stopped.send_signal(signal.SIGCONT)"))
    wait_until(lambda: states() == ["S", "S"], "the stopped job goes on")


def test_a_copy_of_a_python_template_is_held(own_server):
    server = own_server.start('backend = "native"\npython.preload = ["json"]\nserver.pool = 0')
    api = server.client()
    box = api.sandbox()
    run = start_printing(box, HOSTILE)
    pause(box)
    assert_nothing_runs(server)
    box.call("POST", "/resume").ok()
    wait_for_output(api, run)
    assert api.cancel(run)["enforcement"]["warm"]


def test_a_debugger_is_frozen_or_else_the_pause_is_refused(own_server):
    server = own_server.start('waive = ["syscalls"]\nbackend = "native"\nserver.pool = 0')
    api = server.client()
    box = api.sandbox()
    pause(box)
    box.call("POST", "/resume").ok()
    run = start_printing(box, TRACING)
    if server.details("sandbox_paused")[0]["held_by"] == "cgroup freezer":
        pause(box)
        assert_nothing_runs(server)
        box.call("POST", "/resume").ok()
    else:
        assert "is being traced" in box.call("POST", "/pause").refusal("conflict")
        assert (box.info()["status"], len(server.details("sandbox_paused"))) == ("running", 1)
    wait_for_output(api, run)


def test_a_file_call_in_progress_does_not_prevent_a_pause(served):
    api = served.client()
    box = api.sandbox()
    idle = set(descendants(served.process.pid))
    with api.begin("PUT", f"{box.route}/files?path=late", 6, b"abc") as upload:
        wait_until(lambda: set(descendants(served.process.pid)) - idle, "the upload has begun")
        pause(box)
        upload.sendall(b"def")
        box.call("POST", "/resume").ok()
        assert upload.recv(10) == b"HTTP/1.1 2"
    assert box.get("late").content == b"abcdef"


def test_a_server_that_is_killed_leaves_no_paused_process(served, sleeper):
    api = served.client()
    box = api.sandbox()
    box.start(f"echo kept > file; exec {sleeper}")
    sleeper.wait_for(1)
    pause(box)
    left = descendants(served.process.pid)
    served.restart(number=signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, left)), "nothing of the sandbox is left")
    box = served.again(api).attach(box.id)
    assert (box.info()["status"], box.info()["processes_kept"]) == ("paused", False)
    box.submit(command=["true"]).refusal("conflict")
    box.call("POST", "/resume").ok()
    result = box.sh("cat file")
    assert (printed(result), result["state_lost"]) == ("kept", True)
    # A pause removes the empty cgroup that the killed server left.
    pause(box)


@one_user
def test_a_sandbox_ends_if_what_holds_its_pause_is_killed(own_server, sleeper):
    server = own_server.start('backend = "native"')
    box = server.client().sandbox()
    box.start(f"exec {sleeper}")
    sleeper.wait_for(1)
    pause(box)
    if server.details("sandbox_paused")[0]["held_by"] != "ptrace":
        pytest.skip("this user has a cgroup, so no process holds a pause")
    (holder,) = server.children_named("shutfast-holder")
    os.kill(holder, signal.SIGKILL)
    sleeper.wait_for(0)
    wait_until(lambda: not box.info()["processes_kept"], "it says that its processes are gone")
    assert box.info()["status"] == "paused"
