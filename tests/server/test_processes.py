"""Cancels, hang-ups, background runs and detached processes."""

import os

import pytest

from support.client import Reply
from support.command import ending, printed
from support.host import wait_until
from support.server import one_user


def test_a_cancel_ends_the_runs_processes_and_answers_its_caller(api, runner, sleeper):
    with runner.send(command=["sh", "-c", f"echo before; setsid {sleeper} & {sleeper}"]) as connection:
        sleeper.wait_for(2)
        (run,) = runner.in_progress()
        assert not run["background"]
        result = api.cancel(run["id"])
        assert Reply.read(connection).ok() == result
    assert (result["outcome"], result["stdout"]) == ("cancelled", "before\n")
    sleeper.wait_for(0)
    assert runner.in_progress() == []


@one_user
def test_cancelling_a_finished_run_returns_its_result(api):
    result = api.fresh.sh("echo done")
    assert api.cancel(result["id"]) == result


@one_user
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_hang_up_cancels_the_run(api, runner, sleeper, stream):
    with runner.send(command=sleeper.argv, stream=stream):
        sleeper.wait_for(1)
        (run,) = runner.in_progress()
    sleeper.wait_for(0)
    assert api.wait(run["id"])["outcome"] == "cancelled"


def test_a_background_run_can_be_listed_read_and_awaited(api, box):
    script = "echo first; until [ -e go ]; do sleep 0.02; done; echo second"
    pending = box.submit(command=["sh", "-c", script], background=True).ok(202)
    assert pending["outcome"] == "pending"
    route = f"/v1/runs/{pending['id']}"
    wait_until(lambda: api.get(route).ok()["stdout"] == "first\n", "the output so far can be read")
    assert api.get(route, wait="50ms").ok()["outcome"] == "pending"
    for (run,) in box.in_progress(), api.fresh.in_progress():
        assert (run["id"], run["sandbox"], run["background"]) == (pending["id"], box.id, True)
        assert run["started_at"]
    assert api.sandbox().in_progress() == []
    box.put("go", b"").ok()
    assert printed(api.wait(pending["id"])) == "first\nsecond"


@one_user
def test_a_background_run_has_no_timeout_only_in_a_persistent_sandbox(own_server):
    api = own_server.start('limits = { timeout = "500ms" }').client()
    box, script = api.sandbox(), "sleep 20"
    runs = [box.start("sleep 1.2"), box.start(script, limits={"timeout": "300ms"}), api.fresh.start(script)]
    assert [api.wait(run)["outcome"] for run in runs] == ["exited", "timeout", "timeout"]


@one_user
def test_the_operator_can_bound_background_runs(own_server):
    api = own_server.start('limits.timeout = "300ms"\nserver.background_timeout = "3s"').client()
    box = api.sandbox()
    runs = [box.start("sleep 60"), box.start("sleep 0.5", limits={"timeout": "3s"})]
    assert [api.wait(run)["outcome"] for run in runs] == ["timeout", "exited"]
    for timeout in "4s", "none":
        reply = box.submit(command=["true"], background=True, limits={"timeout": timeout})
        assert "at most 3s" in reply.refusal("invalid_request")


@one_user
def test_an_unread_result_is_the_last_to_give_up_its_room(own_server):
    api = own_server.start('server.result_storage = "1M"').client()
    unread = api.fresh.start("echo kept")
    wait_until(lambda: api.fresh.in_progress() == [], "it has ended")

    def flood():
        first, *_ = [api.fresh.sh("head -c 70000 /dev/zero")["id"] for _ in range(3)]
        wait_until(lambda: api.get(f"/v1/runs/{first}").status == 404, "a later result has made room")

    flood()
    assert api.wait(unread)["stdout"] == "kept\n"
    flood()
    api.get(f"/v1/runs/{unread}").refusal("not_found")


@one_user
def test_an_unread_result_that_cannot_fit_takes_no_room(own_server):
    server = own_server.start('server.result_storage = "1M"')
    api = server.client()
    small = api.fresh.sh("echo kept")["id"]
    large = api.fresh.start("head -c 300000 /dev/zero")
    wait_until(lambda: api.fresh.in_progress() == [], "it has ended")
    wait_until(lambda: not server.holds(large), "its file has gone")
    assert api.wait(small)["stdout"] == "kept\n"


@one_user
@pytest.mark.parametrize("needs_approval", [False, True], ids=["background", "approved"])
def test_sleeping_runs_do_not_hold_a_thread_each(own_server, sleeper, needs_approval):
    server = own_server.start('gate = { default = "ask" }' if needs_approval else "")
    api = server.client()
    approver = server.client(api.tenant, "--role", "approve")
    box, count = api.sandbox(), 40
    tasks = f"/proc/{server.process.pid}/task"
    before = len(os.listdir(tasks))
    for started in range(1, count + 1):
        pending = box.submit(command=sleeper.argv, background=not needs_approval).ok(202)
        if needs_approval:
            approver.post(f"/v1/approvals/{pending['approval']['id']}/approve", {}).ok()
        sleeper.wait_for(started)
    assert len(os.listdir(tasks)) - before < count / 2
    assert server.stop() == 0
    assert len(server.details("run_finished")) == count


def test_a_detached_process_outlives_its_run_and_can_be_killed(box, sleeper):
    box.sh(f"setsid {sleeper} >/dev/null 2>&1 &")
    sleeper.wait_for(1)
    box.sh("true")
    (process,) = [entry for entry in box.processes() if sleeper.argv[1] in str(entry["command"])]
    assert printed(box.sh(f"cat /proc/{process['pid']}/comm")) == "sleep"
    box.call("DELETE", f"/processes/{process['pid']}").ok(204)
    sleeper.wait_for(0)


def test_a_server_left_running_answers_later_runs_though_it_prints(box):
    box.put("page", b"hello").ok()
    box.sh("python3 -m http.server --bind 127.0.0.1 8000 &")
    fetch = "from urllib.request import urlopen; print(urlopen('http://127.0.0.1:8000/page').read())"
    wait_until(lambda: box.python(fetch)["exit_code"] == 0, "the server listens")
    for _ in range(3):
        result = box.python(fetch)
        assert (printed(result), result["stderr"]) == ("b'hello'", "")


@one_user
@pytest.mark.parametrize("pid", ["1", "0", "-1", "4000000", "4294967295", "x"])
def test_only_a_listed_process_can_be_killed(box, sleeper, pid):
    run = box.start(str(sleeper))
    sleeper.wait_for(1)
    box.call("DELETE", f"/processes/{pid}").refusal("not_found", "invalid_request", "denied")
    assert [entry["id"] for entry in box.in_progress()] == [run]
    assert len(sleeper.pids()) == 1


@pytest.mark.parametrize("end", ["timeout", "cancelled"])
def test_ending_one_run_spares_the_sandbox_and_its_other_runs(api, box, sleeper, end):
    doomed = type(sleeper)()
    box.python("kept = 42")
    box.sh(f"echo kept > /tmp/kept; setsid {sleeper} &")
    neighbour = box.start(str(sleeper))
    spared = sleeper.wait_for(2)
    script = f"(setsid env -i {doomed} &); trap '' TERM INT; {doomed}"
    run = box.start(script, limits={"timeout": "1s" if end == "timeout" else "60s"})
    if end == "cancelled":
        doomed.wait_for(2)
        api.cancel(run)
    assert api.wait(run)["outcome"] == end
    doomed.wait_for(0)
    assert sleeper.pids() == spared
    assert [entry["id"] for entry in box.in_progress()] == [neighbour]
    assert printed(box.python("print(kept, open('/tmp/kept').read())")) == "42 kept"


def test_a_run_that_kills_all_it_can_leaves_a_usable_sandbox(box):
    # The guard keeps this harmless if the code were ever on the host.
    result = box.sh('[ "$PWD" = /workspace ] && [ $$ -lt 100 ] && kill -s KILL -- -1 $$')
    assert ending(result) == ("signaled", 137)
    assert printed(box.sh("echo usable")) == "usable"


def test_removing_a_sandbox_ends_all_that_is_in_it(api, box, sleeper):
    box.sh(f"setsid {sleeper} &")
    run = box.start(str(sleeper))
    sleeper.wait_for(2)
    box.call("DELETE").ok(204)
    sleeper.wait_for(0)
    assert api.wait(run)["outcome"] == "cancelled"
