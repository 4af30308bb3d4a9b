"""The CPUs are shared among tenants and then among their sandboxes, however many processes each starts."""

import os
import time
from pathlib import Path

import pytest

from support.host import Sleeper, cgroups_of, wait_until
from support.needs import need

# The processes begin to spin together, once all have been started.
SPINNERS = """
import os, sys, time
go, held = os.pipe()
for _ in range(int(os.environ["COUNT"]) - 1):
    if os.fork() == 0:
        os.setsid()
        break
os.close(held)
os.read(go, 1)
end = time.monotonic() + 30
while time.monotonic() < end:
    pass
"""


def start_spinners(box, count):
    """Returns the run's id, and the host's ids of its processes."""
    mark = Sleeper()
    mark.argv = ["python3", "-c", SPINNERS, mark.argv[1]]
    run = box.submit(command=mark.argv, env={"COUNT": str(count)}, background=True).ok(202)
    return run["id"], mark.wait_for(count)


def cpu_time(pids):
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids)


def sharing(api):
    need(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    return api.get("/v1/runtime").ok()["enforcement"]["cpu_sharing"]


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_crowd_of_sessions_leaves_a_neighbour_its_share(own_server, backend):
    server = own_server.start(f'backend = "{backend}"')
    api = server.client()
    assert sharing(api)["enforced"]
    # An ordinary user's `landlock` serves one tenant.
    other = server.client() if backend == "native" else api
    crowded, quiet = api.sandbox(), other.sandbox()
    _, single = start_spinners(quiet, 1)
    _, crowd = start_spinners(crowded, 64)

    def has_its_share():
        before = cpu_time(crowd), cpu_time(single)
        time.sleep(1)
        # Shared by process, the crowd would get 64 times as much. Its fair share is 1 to 3 times.
        return 0 < cpu_time(crowd) - before[0] < 16 * (cpu_time(single) - before[1])

    try:
        wait_until(has_its_share, "the single process has had its share for a second")
    finally:
        crowded.call("DELETE")
        quiet.call("DELETE")


def test_a_supervised_crowd_has_all_its_cpus_whenever_no_one_else_wants_them(api, stranger):
    if sharing(api)["strength"] != "supervised":
        pytest.skip("a cgroup shares the CPUs")
    _, crowd = start_spinners(api.sandbox(), 6)

    def masks():
        return {frozenset(os.sched_getaffinity(pid)) for pid in crowd}

    wait_until(lambda: len(masks()) == 1 and len(*masks()) > 1, "the crowd has all its CPUs")
    (whole,) = masks()
    # Sandboxes are given a large host's CPUs in turn, so one of these shares the crowd's.
    rivals = [start_spinners(stranger.sandbox(), 1)[0] for _ in range(-(-os.cpu_count() // len(whole)))]
    wait_until(lambda: all(mask < whole for mask in masks()), "the crowd has made room")
    for rival in rivals:
        stranger.cancel(rival)
    wait_until(lambda: masks() == {whole}, "the crowd has its CPUs back")


def test_each_tenant_has_a_cgroup_with_its_sandboxes_beneath_it(own_server):
    server = own_server.start()
    ann, bob = server.client(), server.client()
    if sharing(ann)["strength"] != "kernel":
        pytest.skip("no cgroup shares the CPUs")
    folders = []
    for runner in ann.sandbox(), ann.fresh, bob.sandbox():
        mark = Sleeper()
        runner.submit(command=mark.argv, background=True).ok(202)
        (pid,) = mark.wait_for(1)
        lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        (folder,) = [Path(line.split(":")[2]) for line in lines if "-tenant-" in line]
        folders.append(folder)
    assert len(set(folders)) == 3
    assert folders[0].parent == folders[1].parent != folders[2].parent
    killed = server.process.pid
    server.restart(number=9)

    def is_swept():
        return server.shutfast.run("--", "true").status == 0 and not cgroups_of(killed)

    wait_until(is_swept, "the killed server's cgroups have gone")
    server.stop()
    assert cgroups_of(server.process.pid) == []
