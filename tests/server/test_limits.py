"""Limits in a persistent sandbox. Every workload here stops at a harmless size if they do not hold."""

import textwrap
import time

import pytest

from support.command import ending, printed
from support.host import wait_until

HOG = "import time; held = b'x' * (192 << 20); time.sleep({}); print('held')"


@pytest.mark.parametrize("args", [{}, {"args": ["-"]}], ids=["interpreter", "script"])
def test_memory_over_the_limit_ends_the_runs_and_spares_the_sandbox(api, sleeper, args):
    box = api.sandbox(limits={"memory": "96M"})
    box.sh("echo kept > /tmp/kept")
    neighbour = box.start(str(sleeper))
    assert ending(box.python(HOG.format(10), **args)) == ("out_of_memory", 137)
    assert api.wait(neighbour)["outcome"] == "out_of_memory"
    assert printed(box.python("print(open('/tmp/kept').read())")) == "kept"
    assert printed(api.sandbox(limits={"memory": "384M"}).python(HOG.format(0.2), **args)) == "held"


def test_memory_is_held_between_runs(api):
    box = api.sandbox(limits={"memory": "96M"})
    box.put("hog.py", HOG.format(100).encode()).ok()
    box.sh("(sleep 0.2; python3 hog.py; echo $? > /tmp/ended; mv /tmp/ended .) >/dev/null 2>&1 &")
    wait_until(lambda: "ended" in box.names(), "the detached process is killed")
    assert box.get("ended").content == b"137\n"


def test_a_sandbox_at_its_task_limit_recovers(api):
    box = api.sandbox(limits={"pids": 20})
    source = """
        import os, time
        started = 0
        try:
            while started < 60:
                os.fork() or (time.sleep(30), os._exit(0))
                started += 1
        except OSError:
            print(started, flush=True)
        time.sleep(30)
    """
    run = box.submit(code=textwrap.dedent(source), background=True).ok(202)["id"]
    wait_until(lambda: api.get(f"/v1/runs/{run}").ok()["stdout"], "no more processes can start")
    result = api.cancel(run)
    assert result["outcome"] == "cancelled"
    assert 10 <= int(result["stdout"]) < 20
    assert printed(box.sh("for n in 1 2 3 4 5 6; do sleep 0.05 & done; wait; echo room")) == "room"


def test_a_workspace_past_its_limit_ends_the_run_and_can_be_cleared(api, box):
    fill = "for n in $(seq 12); do head -c 2000000 /dev/zero > part$n; done; sleep {}"
    small = api.sandbox(limits={"disk": "8M"})
    assert small.info()["enforcement"]["guarantees"]["disk"]["strength"] == "supervised"
    assert small.sh(fill.format(15))["outcome"] == "out_of_disk"
    small.put("more", b"x" * (1 << 20)).refusal("too_large")
    assert printed(small.sh("rm part*; echo cleared")) == "cleared"
    small.put("more", b"x" * (1 << 20)).ok()
    assert ending(box.sh(fill.format(0.3))) == ("exited", 0)


def test_no_file_grows_past_the_limit(api):
    box = api.sandbox(limits={"disk": "4M"})
    assert box.sh("head -c 20000000 /dev/zero > big")["exit_code"] != 0
    assert 0 < box.stat("big").ok()["size"] <= 4 << 20


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("seq 600 | xargs touch", id="empty-files"),
        pytest.param(f"mkdir -p {'d/' * 130}", id="deep-folders"),
        pytest.param(
            "mkdir d; for n in 1 2 3 4; do head -c 900000 /dev/zero > d/$n; done; chmod 0 d", id="locked"
        ),
        pytest.param(
            'for n in 3 4 5 6; do eval "exec $n> f"; rm f; head -c 900000 /dev/zero >&$n; done', id="unlinked"
        ),
    ],
)
def test_what_shows_no_size_still_counts(api, script):
    assert api.sandbox(limits={"disk": "1M"}).sh(f"{script}; sleep 8")["outcome"] == "out_of_disk"


def test_an_upload_that_does_not_fit_changes_nothing(api):
    box = api.sandbox(limits={"disk": "4M"})
    megabyte = b"x" * (1 << 20)
    box.put("file", megabyte).ok()
    for path in "file", "/tmp/file":
        box.put(path, megabyte * 6).refusal("too_large")
        box.put(path, iter([megabyte] * 6)).refusal("too_large")
    assert box.names() == ["file"]
    assert box.get("file").content == megabyte
    statuses = [box.put(f"part{number}", megabyte).status for number in range(8)]
    assert (statuses[0], statuses[-1]) == (200, 413)


def test_room_cannot_be_reserved_faster_than_it_is_measured(api, box):
    source = "import ctypes; file = open('file', 'w'); c = ctypes.c_long\n"
    source += "print(ctypes.CDLL(None).fallocate(file.fileno(), 1, c(0), c(1 << 20)))"
    assert printed(box.python(source)) == "-1"
    assert printed(api.fresh.python(source)) == "0"


def test_nothing_runs_in_a_workspace_too_deep_to_measure(box):
    box.sh(f"head -c 30M /dev/zero > big; mkdir -p {'deep/' * 140}; sleep 15")
    assert "far over" in box.submit(command=["true"]).refusal("conflict")
    # A file call still works, though it lasts through several checks of the limit.
    with box.client.open("GET", f"{box.route}/files", path="big") as download:
        time.sleep(0.5)
        assert len(download.read()) == 30 << 20
    box.call("DELETE", "/files", path="deep", recursive="true").ok(204)
    wait_until(lambda: box.submit(command=["true"]).status == 200, "it runs again")


def test_a_stalled_download_shelters_no_detached_writer(api, sleeper):
    box = api.sandbox(limits={"disk": "40M"})
    # The first excess ends the download, and the next ends the sandbox, so it writes in steps.
    fill = "until [ -e go ]; do sleep 0.05; done; "
    fill += "for n in $(seq 12); do sleep 0.3; head -c 4M /dev/zero > part$n; done"
    box.sh(f"head -c 30M /dev/zero > big; ({fill}) >/dev/null 2>&1 & setsid {sleeper} &")
    sleeper.wait_for(1)
    box.put("go", b"").ok()
    with api.open("GET", f"{box.route}/files", path="big"):
        sleeper.wait_for(0)


def test_a_detached_writer_past_the_disk_limit_ends_its_sandbox(api, sleeper):
    box = api.sandbox(limits={"disk": "8M"})
    fill = "for n in $(seq 12); do head -c 2000000 /dev/zero > part$n; done"
    box.sh(f"(until [ -e go ]; do sleep 0.05; done; sleep 0.5; {fill}) >/dev/null 2>&1 & setsid {sleeper} &")
    sleeper.wait_for(1)
    box.put("go", b"").ok()
    sleeper.wait_for(0)
    assert box.sh("rm part*")["state_lost"]


@pytest.fixture
def project_api(own_server, workspace):
    """A server whose sandboxes work in a host folder, with no disk limit set."""
    return own_server.start(f'filesystem.workspace = "{workspace}"').client()


def test_a_requests_disk_limit_covers_a_host_workspace(project_api):
    fill = "head -c 20M /dev/zero > {}"
    assert project_api.fresh.sh(fill.format("one"), limits={"disk": "8M"})["outcome"] == "out_of_disk"
    assert ending(project_api.fresh.sh(fill.format("two"))) == ("exited", 0)


def test_the_runs_of_a_sandbox_add_up_in_a_host_workspace(project_api):
    box = project_api.sandbox(limits={"disk": "8M"})
    assert ending(box.sh("head -c 5M /dev/zero > one")) == ("exited", 0)
    assert box.sh("head -c 5M /dev/zero > two")["outcome"] == "out_of_disk"
    assert printed(box.sh("rm one two; echo cleared")) == "cleared"
    assert ending(box.sh("head -c 5M /dev/zero > three")) == ("exited", 0)


def test_what_the_host_adds_between_runs_does_not_count(project_api, workspace):
    box = project_api.sandbox(limits={"disk": "8M"})
    assert printed(box.python("kept = 1; print(kept)")) == "1"
    time.sleep(0.3)
    (workspace / "dataset").write_bytes(bytes(40 << 20))
    time.sleep(0.1)
    churn = "for _ in range(4): open('new', 'wb').write(bytes(3 << 20))\nprint(kept)"
    assert printed(box.python(churn)) == "1"
