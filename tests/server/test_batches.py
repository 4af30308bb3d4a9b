"""`POST /v1/batches`: many runs in one request, each on the same path as any other."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import printed
from support.host import wait_until
from support.server import one_user

pytestmark = one_user

BURN = "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass"


def test_each_run_is_gated_recorded_and_answered_alone(server, api):
    runs = [
        {"code": "print(input())", "stdin": "given"},
        {"command": ["rm", "x"], "extra_gate": {"deny": ["rm"]}},
        {"code": "1", "limits": {"timeout": "soon"}},
        "print(1)",
        {"command": ["true"], "background": True},
        {"command": ["sh", "-c", "head -c 3000000 /dev/zero | tr '\\0' x"]},
    ]
    given, denied, malformed, bare, background, large = api.batch_answers(runs)
    assert printed(given) == "given"
    assert api.wait(given["id"]) == given
    assert denied["code"] == "denied"
    assert [each["code"] for each in (malformed, bare, background)] == ["invalid_request"] * 3
    assert "limits.timeout" in malformed["message"]
    assert large["stdout"] == "x" * 3000000
    events = sorted(entry["event"] for entry in server.audit("--tenant", api.tenant))
    assert events == [
        *["refused"] * 4,
        "run_denied",
        *["run_finished"] * 2,
        *["run_started"] * 2,
        "token_created",
    ]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({}, "invalid_request"),
        ({"runs": [], "concurrency": 0}, "invalid_request"),
        ({"runs": [], "concurrency": 1025}, "invalid_request"),
        ({"runs": [{}] * 10001}, "too_large"),
    ],
)
def test_a_batch_past_its_limits_is_refused_whole(api, body, code):
    api.post("/v1/batches", body).refusal(code)


def test_results_come_as_they_end_and_hanging_up_ends_the_rest(server, api, sleeper):
    runs = [{"command": sleeper.argv}, {"command": ["echo", "quick"]}, *[{"command": sleeper.argv}] * 30]
    with api.batch(runs, concurrency=12) as events:
        name, first = next(events)
        assert (name, first["index"], printed(first["result"])) == ("result", 1, "quick")
        # Programs that sleep get all of the concurrency, however few CPUs there are.
        sleeper.wait_for(12)
    sleeper.wait_for(0)
    wait_until(lambda: api.fresh.in_progress() == [], "all have ended")
    assert len(server.details("run_started", "--tenant", api.tenant)) == 13


def test_busy_programs_wait_for_a_cpu_and_other_runs_pass_them(api, stranger):
    cpus = len(os.sched_getaffinity(0))
    spin = {"command": ["sh", "-c", "while :; do :; done"], "limits": {"timeout": "30s"}}
    with api.batch([spin] * (cpus + 3), concurrency=cpus + 3):
        wait_until(lambda: len(api.fresh.in_progress()) == cpus + 3, "all have been taken")
        assert printed(api.fresh.sh("echo passed")) == "passed"
        assert printed(stranger.batch_answers([{"command": ["echo", "served"]}])[0]) == "served"
        assert sum("queued" in run for run in api.fresh.in_progress()) >= 3


def test_no_timeout_is_false_in_two_mixed_batches_at_once(api):
    programs = [BURN.format(0.2), "pass", "import time; time.sleep(0.5)\n" + BURN.format(0.2)] * 8
    runs = [{"code": code, "limits": {"timeout": "2s"}} for code in programs]
    with ThreadPoolExecutor(2) as threads:
        batches = [threads.submit(api.batch_answers, runs, concurrency=32) for _ in range(2)]
    failed = [answer for batch in batches for answer in batch.result() if answer["outcome"] != "exited"]
    # A crowd outside this server can starve every try of a few, and they then say so.
    assert [answer["timeout_cause"] for answer in failed] == ["starved"] * min(len(failed), 4)


def test_a_batch_waits_for_its_quota_for_a_bounded_time(own_server, sleeper):
    server = own_server.start('tenants.small.concurrent_runs = 2\nserver.queue_timeout = "500ms"')
    api = server.client("small")
    answers = api.batch_answers([{"command": ["sleep", "0.6"]}] * 3, concurrency=8)
    assert [answer["outcome"] for answer in answers] == ["exited"] * 3
    for _ in range(2):
        api.fresh.start(f"exec {sleeper}")
    assert [answer["code"] for answer in api.batch_answers([{"code": ""}] * 200)] == ["quota_exceeded"] * 200


def test_a_caller_who_does_not_read_holds_the_batch_back(server, api):
    runs = [{"command": ["sh", "-c", "head -c 8000000 /dev/zero | tr '\\0' x"]}] * 8

    def started():
        return len(server.details("run_started", "--tenant", api.tenant))

    with api.batch(runs, concurrency=1) as events:
        wait_until(lambda: started() and api.fresh.in_progress() == [], "a result is waiting")
        api.fresh.sh("sleep 0.5")
        assert started() < 5
        assert [name for name, _ in events] == ["result"] * 8 + ["end"]


def test_a_run_in_a_batch_waits_for_the_person(server, api):
    approver = server.client(api.tenant, "--role", "approve")
    run = {"command": ["echo", "ran"], "extra_gate": {"ask": ["echo"]}}
    with api.batch([run] * 3, concurrency=1) as events:
        for decision, expected in ("approve", "result"), ("deny", "refusal"):
            approval = next(events)[1]["pending"]["approval"]["id"]
            approver.post(f"/v1/approvals/{approval}/{decision}", {}).ok()
            assert next(events)[0] == expected
        abandoned = next(events)[1]["pending"]["approval"]["id"]
    assert approver.get(f"/v1/approvals/{abandoned}", wait="20s").ok()["status"] == "withdrawn"


def test_a_batch_ends_with_its_token(server, api, sleeper):
    colleague = server.client(api.tenant)
    with colleague.batch([{"command": sleeper.argv}] * 4, concurrency=2) as events:
        sleeper.wait_for(2)
        server.command("token", "revoke", colleague.token)
        assert [(name, data["error"]["code"]) for name, data in events] == [("error", "unauthorized")]
        sleeper.wait_for(0)
