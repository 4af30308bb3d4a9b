"""A sandbox that is frozen or at a limit delays only its own calls, and its tenant can clear it up."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.command import notes, printed
from support.host import is_alive, wait_until
from support.server import one_user

FILL_TASKS = """
import os, time
if os.fork() == 0:
    os.setsid()
    for descriptor in 0, 1, 2:
        os.close(descriptor)
    # The interpreter's own place is taken too, once it has ended.
    for _ in range(3000):
        try:
            if len(os.listdir("started")) < 40 and os.fork() == 0:
                open(f"started/{os.getpid()}", "w").close()
                time.sleep(60)
                os._exit(0)
        except OSError:
            pass
        time.sleep(0.02)
"""


LARGE = bytes(range(256)) * 5000


def store_files(box):
    box.put("kept/large", LARGE).ok()
    box.put("kept/inner/small", b"small").ok()


def check_files_are_within_reach(box):
    assert box.get("kept/large").content == LARGE
    assert box.stat("kept/inner/small").ok()["size"] == 5
    assert sorted(box.names(path="kept")) == ["inner", "large"]
    box.get("kept/absent").refusal("not_found")
    box.get("/proc/self/environ").refusal("denied", "not_found")
    box.call("DELETE", "/files", path=".", recursive="true").refusal("conflict")
    box.call("DELETE", "/files", path="kept/inner", recursive="true").ok(204)
    assert box.names(path="kept") == ["large"]


@one_user
def test_deleting_a_frozen_sandbox_holds_up_no_other_tenant(own_server):
    server = own_server.start('gate.sources = ["*"]')
    api, neighbour = server.client("stuck"), server.client("other")
    box = api.sandbox()
    (guest,) = server.first_processes()
    message = "```sh\necho >> blocks; sleep 0.02\n```\n" * 100
    with ThreadPoolExecutor(2) as threads:
        run = threads.submit(box.submit, message=message, source="model", cwd=".")
        wait_until(box.names, "the first block has run")
        os.kill(guest, signal.SIGSTOP)
        deletion = threads.submit(box.call, "DELETE")
        while not deletion.done():
            assert printed(neighbour.fresh.sh("echo served")) == "served"
            server.anonymous.get("/healthz").ok()
        deletion.result().ok(204)
        run.result()
    assert not is_alive(guest)


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_processes_and_files_are_within_reach_at_the_task_limit(own_server, backend):
    api = own_server.start(f'backend = "{backend}"').client()
    box = api.sandbox(limits={"pids": 12})
    store_files(box)
    box.python("import os; os.mkdir('started')\n" + FILL_TASKS, stateful=False)
    wait_until(lambda: box.put("new", b"").status == 429, "no process can start")
    assert "its limit is 12" in notes(box.run(command=["true"]))
    check_files_are_within_reach(box)
    processes = box.processes()
    assert [Path(process["command"][0]).name[:6] for process in processes] == ["python"] * 12
    for process in processes:
        box.call("DELETE", f"/processes/{process['pid']}").ok(204)
    wait_until(lambda: box.processes() == [], "they have gone")
    assert printed(box.sh("echo room")) == "room"


FILLERS = {
    "memory": "python3 -c 'held = [bytearray(1 << 20) for _ in range(300)]; import time; time.sleep(20)'",
    "memory-in-files": "head -c 300M /dev/zero > /dev/shm/full; sleep 20",
    "disk": "head -c 300M /dev/zero > full; sleep 20",
    "private-disk": "head -c 300M /dev/zero > /tmp/full",
}


@pytest.mark.parametrize("limit", FILLERS)
def test_processes_and_files_are_within_reach_at_the_other_limits(api, sleeper, limit):
    box = api.sandbox(limits={"disk": "8M"} if "disk" in limit else {"memory": "48M"})
    store_files(box)
    box.sh(f"setsid {sleeper} > /dev/null 2>&1 &")
    result = box.sh(FILLERS[limit])
    assert "limit of" in notes(result)
    check_files_are_within_reach(box)
    for process in box.processes():
        box.call("DELETE", f"/processes/{process['pid']}").ok(204)
    sleeper.wait_for(0)


def test_a_sandbox_whose_files_fill_supervised_memory_is_rebuilt_at_once(api):
    box = api.sandbox(limits={"memory": "48M"})
    box.put("kept", b"kept").ok()
    result = box.sh(FILLERS["memory-in-files"])
    assert result["outcome"] == "out_of_memory"
    if result["enforcement"]["guarantees"]["memory"]["strength"] != "supervised":
        pytest.skip("a cgroup holds the memory limit")
    assert printed(box.sh("ls /dev/shm; cat kept")) == "kept"


def test_the_run_that_fills_the_disk_with_empty_files_is_the_one_that_is_told(api):
    box = api.sandbox(limits={"disk": "8M"})
    assert box.sh("mkdir many; cd many; seq 2300 | xargs touch")["outcome"] == "out_of_disk"
    box.call("DELETE", "/files", path="many", recursive="true").ok(204)
    assert printed(box.sh("echo room")) == "room"


def test_a_listing_that_is_larger_than_the_channels_window_is_whole(box):
    box.sh("zeros=$(yes 0 | head -n 1900); for n in $(seq 200); do sleep 60 $zeros > /dev/null 2>&1 & done")
    wait_until(lambda: [len(each["command"]) for each in box.processes()] == [1902] * 200, "all are listed")
