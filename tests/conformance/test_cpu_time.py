"""`--cpu-time` counts every process of a run. The wall clock ends each workload here if it does not."""

import pytest

from support.command import ending, notes, printed

PRELUDE = """
import ctypes, os, resource, signal, threading, time
def spin(seconds):
    while time.process_time() < seconds:
        pass
def children(seconds, detach=lambda: None):
    while True:
        ended, held = os.pipe()
        if os.fork() == 0:
            detach()
            spin(seconds)
            os._exit(0)
        os.close(held)
        os.read(ended, 1)
        os.close(ended)
        try:
            os.wait()
        except ChildProcessError:
            pass
def orphan():
    os.setsid()
    if os.fork():
        os._exit(0)
"""

SPENDERS = {
    "handled-signal": "signal.signal(signal.SIGXCPU, signal.SIG_IGN); spin(60)",
    "thread": "threading.Thread(target=spin, args=[60]).start()",
    "children": "children(0.005)",
    "orphans": "children(0.05, orphan)",
    "unwaited": "signal.signal(signal.SIGCHLD, signal.SIG_IGN); children(0.05)",
    "untagged": "children(60, lambda: resource.setrlimit(10, (0, 0)))",
    "undumpable": "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); children(0.05)",
}


@pytest.mark.parametrize("kind", SPENDERS)
def test_cpu_time_ends_a_run_however_it_is_spent(box, kind):
    result = box.python(PRELUDE + SPENDERS[kind], "--cpu-time", "300ms", "--timeout", "30s")
    assert (*ending(result), result["timeout_cause"]) == ("timeout", 124, "cpu_time")
    assert "CPU time limit of 300ms; raise it with --cpu-time" in notes(result)
    assert 300 <= result["usage"]["cpu_ms"] < 5000
    assert result["enforcement"]["cpu_time"]["strength"] == "supervised"


def test_waiting_takes_no_cpu_time_and_ended_children_count_once(box):
    source = """
for _ in range(10):
    if os.fork() == 0:
        spin(0.03)
        os._exit(0)
    os.wait()
time.sleep(0.8)
print(round(1000 * sum(os.times()[:4])))
"""
    result = box.python(PRELUDE + source, "--cpu-time", "1s")
    assert 300 <= result["usage"]["cpu_ms"] < int(printed(result)) + 200
    assert "timeout_cause" not in result
