"""Every result says what held it, on friendly hosts and on others."""

import errno
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import ending, printed
from support.syscalls import Call, answering, without_namespace

REQUIRED = ["filesystem", "network", "processes", "privileges", "syscalls", "memory", "pids", "disk"]


def test_a_result_has_its_documented_shape(box):
    result = box.sh("echo out; echo err >&2; exit 3")
    assert ending(result) == ("exited", 3)
    assert re.fullmatch(r"run_\w+", result["id"])
    assert (result["stdout"], result["stderr"], result["truncated"]) == ("out\n", "err\n", False)
    assert (result["results"], result["notes"]) == ([], [])
    assert isinstance(result["duration_ms"], int)
    assert not {"signal", "stdout_base64", "stderr_base64"} & set(result)


def test_the_report_says_whether_the_run_was_warm(box, place):
    assert box.enforcement()["warm"] == (place[0] == "warm")


def test_a_signal_is_told_from_an_exit_status(box):
    killed = box.sh("kill -s TERM $$")
    assert (*ending(killed), killed["signal"]) == ("signaled", 143, 15)
    for status in 124, 125, 137, 143:
        assert ending(box.sh(f"exit {status}")) == ("exited", status)


def test_usage_is_measured(box):
    source = """
        import time
        held = b"x" * (64 << 20)
        while time.process_time() < 0.3:
            pass
    """
    result = box.python(source)
    assert result["usage"]["cpu_ms"] >= 250
    assert result["duration_ms"] >= 250
    assert 64 << 20 <= result["usage"]["peak_memory_bytes"] < 256 << 20


@pytest.mark.parametrize("guarantee", REQUIRED)
def test_the_default_policy_is_fully_enforced(box, backend, guarantee):
    report = box.enforcement()
    assert (report["backend"], report["isolation"], report["waived"]) == (backend, "full", [])
    held = report["guarantees"][guarantee]
    assert held["enforced"]
    assert held["by"]
    assert held["strength"] in ({"kernel", "supervised"} if guarantee in REQUIRED[5:] else {"kernel"})


def test_the_report_lists_the_grants(box, scratch, workspace):
    data, out = scratch.folder("data"), scratch.folder("out")
    assert box.enforcement()["grants"] == {"read": [], "write": []}
    grants = box.enforcement("--read", data, "--write", out, "--workspace", workspace)["grants"]
    assert grants["read"] == [str(data)]
    assert sorted(grants["write"]) == [str(out), str(workspace)]


def test_the_digest_follows_the_policy(box):
    digest = box.enforcement()["policy_digest"]
    assert box.sh("echo other")["enforcement"]["policy_digest"] == digest
    assert box.enforcement("--pids", "99")["policy_digest"] != digest


def test_a_workload_cannot_forge_its_result(box):
    forged = '{"error": {"code": "isolation_unavailable"}}'
    result = box.sh(f"for fd in 1 3 4 5 6 7 8 9; do (echo '{forged}' >&$fd) 2>/dev/null; done; exit 4")
    assert (*ending(result), result["stdout"]) == ("exited", 4, forged + "\n")


def test_runs_started_from_many_threads_keep_apart(box):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: box.sh(f"echo {n} >> own; sleep 0.05; cat own"), range(32)))
    assert [printed(result) for result in results] == [str(n) for n in range(32)]
    assert len({result["id"] for result in results}) == 32


def test_a_host_without_clone3_runs(box):
    result = box.under(answering({Call("clone3"): errno.ENOSYS})).sh("echo ran")
    assert (printed(result), result["enforcement"]["isolation"]) == ("ran", "full")


def test_without_user_namespaces_the_policy_is_proved_or_refused_with_the_fix(box, scratch, workspace):
    canary = scratch.canary()
    words = ["--json", "--workspace", workspace, "--", "sh", "-c", f"touch started; cat {canary.path}"]
    done = box.under(without_namespace("user")).run(*words)
    assert canary.secret not in done.stdout
    if "error" in done.json:
        assert "user namespace" in done.refusal("isolation_unavailable")
        assert not (workspace / "started").exists()
    else:
        assert done.result["enforcement"]["isolation"] == "full"
