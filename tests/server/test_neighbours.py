"""A sandbox that is frozen or at a limit delays only its own calls, and its tenant can clear it up."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.command import printed
from support.host import is_alive, wait_until
from support.server import one_user

FILL_TASKS = """
import os, time
if os.fork() == 0:
    os.setsid()
    for descriptor in 0, 1, 2:
        os.close(descriptor)
    # The interpreter's own place is taken too, once it has ended.
    for _ in range(600):
        try:
            if len(os.listdir("started")) < 40 and os.fork() == 0:
                open(f"started/{os.getpid()}", "w").close()
                time.sleep(60)
                os._exit(0)
        except OSError:
            pass
        time.sleep(0.02)
"""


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
def test_processes_can_be_listed_and_killed_at_the_task_limit(own_server, backend):
    api = own_server.start(f'backend = "{backend}"').client()
    box = api.sandbox(limits={"pids": 12})
    box.python("import os; os.mkdir('started')\n" + FILL_TASKS, stateful=False)
    wait_until(lambda: box.stat("started").status == 429, "no file call can start")
    processes = box.processes()
    assert [Path(process["command"][0]).name[:6] for process in processes] == ["python"] * 12
    for process in processes:
        box.call("DELETE", f"/processes/{process['pid']}").ok(204)
    wait_until(lambda: box.processes() == [], "they have gone")
    assert printed(box.sh("echo room")) == "room"


def test_the_run_that_fills_the_disk_with_empty_files_is_the_one_that_is_told(api):
    box = api.sandbox(limits={"disk": "8M"})
    assert box.sh("mkdir many; cd many; seq 2300 | xargs touch")["outcome"] == "out_of_disk"
    box.call("DELETE", "/files", path="many", recursive="true").ok(204)
    assert printed(box.sh("echo room")) == "room"


def test_a_listing_that_is_larger_than_the_channels_window_is_whole(box):
    box.sh("zeros=$(yes 0 | head -n 1900); for n in $(seq 200); do sleep 60 $zeros > /dev/null 2>&1 & done")
    wait_until(lambda: [len(each["command"]) for each in box.processes()] == [1902] * 200, "all are listed")
