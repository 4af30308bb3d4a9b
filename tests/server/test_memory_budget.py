"""The server-wide memory budget: runs queue, fairly and for a bounded time, and the host keeps its memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from server.test_monitoring import total
from support.client import Reply
from support.command import printed
from support.host import wait_until
from support.needs import need
from support.server import one_user

MIB = 1 << 20
# A tenant that holds 100M must leave as much free, so its next run, with a limit of 128M, does not fit.
SMALL = 'limits.memory = "128M"\nserver.memory_budget = "300M"\n'
HOLD = "import sys; held = b'x' * ({} << 20); print('held', flush=True); sys.stdin.read()"
GROW_WHEN_TOLD = "import sys; print('ready', flush=True); input(); " + HOLD


def start(runner, code, **fields):
    return runner.submit(code=code, background=True, open_stdin=True, **fields).ok(202)["id"]


def await_output(api, run, word):
    wait_until(lambda: word in api.get(f"/v1/runs/{run}").ok()["stdout"], f"the run prints {word}")


def fill(server, api, **fields):
    """Starts a run that holds the tenant's share until its input is closed."""
    run = start(api.fresh, HOLD.format(100), **fields)
    await_output(api, run, "held")
    wait_until(lambda: total(server, "shutfast_memory_used_bytes") > 100 * MIB, "it is counted")
    return run


def release(api, run):
    api.post(f"/v1/runs/{run}/stdin", b"", close="true").ok(204)


def queued(api):
    return [run["id"] for run in api.fresh.in_progress() if run.get("queued")]


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_run_waits_for_memory_and_another_tenant_does_not(own_server, backend):
    server = own_server.start(f'{SMALL}backend = "{backend}"')
    # An ordinary user's `landlock` serves only one tenant, and the metrics need the operator's.
    api = server.client("operator")
    holder = fill(server, api)
    waiting = api.fresh.start("echo ran")
    assert (queued(api), total(server, "shutfast_runs_queued")) == ([waiting], 1)
    if backend == "native":
        assert printed(server.client().fresh.sh("echo served")) == "served"
    assert api.get(f"/v1/runs/{waiting}").ok()["outcome"] == "pending"
    release(api, holder)
    assert printed(api.wait(waiting)) == "ran"
    assert total(server, "shutfast_runs_queued") == 0
    assert total(server, "shutfast_queue_waits_total") >= 1


@one_user
def test_a_queued_run_can_be_followed_and_written_to(own_server):
    server = own_server.start(SMALL)
    api = server.client()
    holder = fill(server, api)
    waiting = start(api.fresh, "print(input())")
    with api.follow(waiting) as events, api.begin("POST", f"/v1/runs/{waiting}/stdin", 3, b"hi\n") as writer:
        assert queued(api) == [waiting]
        release(api, holder)
        Reply.read(writer).ok(204)
        assert printed(dict(events)["result"]) == "hi"


@one_user
def test_a_queued_run_loses_none_of_its_timeout(own_server):
    server = own_server.start(SMALL)
    api = server.client()
    holder = fill(server, api)
    waiting = api.fresh.start("echo ran", limits={"timeout": "2s"})
    assert api.get(f"/v1/runs/{waiting}", wait="2100ms").ok()["outcome"] == "pending"
    release(api, holder)
    assert printed(api.wait(waiting)) == "ran"


@one_user
def test_a_run_that_waits_too_long_is_refused_with_the_fix(own_server):
    server = own_server.start(SMALL + 'server.queue_timeout = "300ms"')
    api = server.client()
    fill(server, api)
    reply = api.fresh.submit(command=["true"])
    said = reply.refusal("server_busy")
    assert all(word in said for word in ("nothing ran", "300ms", "300M", "server.memory_budget")), said
    assert reply.headers["Retry-After"]
    api.get(f"/v1/runs/{api.fresh.start('true')}", wait="30s").refusal("server_busy")
    assert printed(api.fresh.sh("echo fits", limits={"memory": "16M"})) == "fits"


@one_user
def test_queued_runs_hold_no_thread_and_can_be_cancelled(own_server):
    server = own_server.start(SMALL)
    api, count = server.client(), 40
    box = api.sandbox()
    fill(server, api)
    tasks = f"/proc/{server.process.pid}/task"
    before = len(os.listdir(tasks))
    body = b'{"command": ["touch", "ran"]}'
    connections = []
    for started in range(1, count + 1):
        connections.append(api.begin("POST", f"{box.route}/runs", len(body), body))
        wait_until(lambda started=started: len(queued(api)) == started, "it is queued")
    assert len(os.listdir(tasks)) - before < count / 2
    assert api.cancel(queued(api)[0])["outcome"] == "cancelled"
    assert Reply.read(connections[0]).ok()["outcome"] == "cancelled"
    for connection in connections:
        connection.close()
    wait_until(lambda: box.in_progress() == [], "hanging up has cancelled the others")
    assert box.names() == []


@one_user
def test_a_queued_run_does_not_outlive_its_policy(own_server):
    server = own_server.start(SMALL)
    api = server.client()
    holder = fill(server, api, limits={"pids": 100})
    outdated = api.fresh.start("echo ran")
    server.reload(SMALL + "limits.pids = 100").ok(204)
    kept = api.fresh.start("echo ran")
    server.reload(SMALL + 'limits.pids = 100\nlimits.timeout = "5m"').ok(204)
    release(api, holder)
    assert "nothing ran" in api.get(f"/v1/runs/{outdated}", wait="30s").refusal("conflict")
    assert printed(api.wait(kept)) == "ran"


def test_sleeping_runs_and_idle_sandboxes_cost_only_what_they_use(own_server, sleeper):
    api = own_server.start('limits.memory = "256M"\nserver.memory_budget = "1G"').client()
    for _ in range(8):
        api.sandbox().start(f"exec {sleeper}")
        api.fresh.start(f"exec {sleeper}")
    sleeper.wait_for(16)
    assert printed(api.fresh.sh("echo room")) == "room"


def test_sandboxes_that_outgrow_the_budget_cost_only_their_own_tenant(own_server):
    server = own_server.start('limits.memory = "200M"\nserver.memory_budget = "400M"')
    greedy, modest = server.client("greedy"), server.client("modest")
    kept = start(modest.fresh, HOLD.format(30))
    await_output(modest, kept, "held")
    runs = [start(greedy.fresh, GROW_WHEN_TOLD.format(130)) for _ in range(3)]
    for run in runs:
        await_output(greedy, run, "ready")
    for run in runs:
        greedy.post(f"/v1/runs/{run}/stdin", b"\n").ok(204)
    wait_until(lambda: server.details("sandbox_evicted"), "one has been ended")
    (evicted,) = server.details("sandbox_evicted", "--tenant", "greedy")
    assert "ran out of memory" in greedy.get(f"/v1/runs/{evicted['id']}", wait="30s").refusal("sandbox_lost")
    runs.remove(evicted["id"])
    for run in runs:
        await_output(greedy, run, "held")
    # What is left has no room for another limit of 200M, and still shuts no one out.
    assert printed(server.client().fresh.sh("echo served")) == "served"
    release(modest, kept)
    assert printed(modest.wait(kept)) == "held"
    assert total(server, "shutfast_evictions_total") == 1


@one_user
def test_the_default_budget_is_within_the_machine(server):
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < total(server, "shutfast_memory_budget_bytes") < machine


@pytest.fixture
def small_cgroup():
    """A cgroup of 600M beneath our own, which this process is in until it calls `leave`."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = [Path("/sys/fs/cgroup/memory" + path) for _, names, path in lines if names == "memory"]
    need(own and os.access(own[0], os.W_OK), "a memory cgroup of version 1 that can be written")
    folder = own[0] / f"budget-test-{os.getpid()}"
    folder.mkdir()

    def leave():
        (own[0] / "cgroup.procs").write_text("0")

    def is_removed():
        return subprocess.run(["find", folder, "-type", "d", "-delete"], capture_output=True).returncode == 0

    try:
        (folder / "memory.limit_in_bytes").write_text(str(600 * MIB))
        (folder / "cgroup.procs").write_text("0")
        yield leave
    finally:
        leave()
        wait_until(is_removed, "the cgroup is empty")


def test_with_no_settings_runs_that_allocate_take_turns_in_the_servers_cgroup(small_cgroup, own_server):
    server = own_server.start()
    small_cgroup()
    api = server.client()
    assert total(server, "shutfast_memory_budget_bytes") < 600 * MIB
    code = "import time; held = b'x' * (150 << 20); time.sleep(0.3); print('held')"
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(api.fresh.python, [code] * 6))
    assert [printed(result) for result in results] == ["held"] * 6


@one_user
def test_with_no_settings_another_programs_memory_ends_no_sandbox_until_it_grows(small_cgroup, own_server):
    server = own_server.start()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", "input(); " + HOLD.format(350)], **pipes) as other:
        small_cgroup()
        api = server.client()
        level = "kept = b'x' * (125 << 20); print('level', flush=True); input(); "
        run = start(api.fresh, level + GROW_WHEN_TOLD.format(32))
        await_output(api, run, "level")
        wait_until(lambda: total(server, "shutfast_memory_used_bytes") > 125 * MIB, "it is counted")
        print(file=other.stdin, flush=True)
        assert other.stdout.readline() == "held\n"

        def is_past_the_budget():
            return total(server, "shutfast_memory_budget_bytes") < total(server, "shutfast_memory_used_bytes")

        wait_until(is_past_the_budget, "the other program has taken the margin")
        api.post(f"/v1/runs/{run}/stdin", b"\n").ok(204)
        await_output(api, run, "ready")
        assert total(server, "shutfast_evictions_total") == 0
        api.post(f"/v1/runs/{run}/stdin", b"\n").ok(204)
        assert "ran out of memory" in api.get(f"/v1/runs/{run}", wait="30s").refusal("sandbox_lost")
