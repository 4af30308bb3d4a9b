"""The two ways to ask for less: waiving a guarantee by name, and the `host` back end."""

import pytest

from support.command import ending, printed

HOST = ["--backend", "host", "--unsafe-host"]


def enforced(report: dict) -> set[str]:
    return {name for name, held in report["guarantees"].items() if held["enforced"]}


@pytest.mark.parametrize("guarantee", ["network", "syscalls", "memory", "pids", "disk", "cpu"])
def test_a_waiver_lifts_that_guarantee_and_no_other(shutfast, guarantee):
    shutfast = shutfast.with_options("--cpus", "1")
    report = shutfast.enforcement("--waive", guarantee)
    assert (report["isolation"], report["waived"]) == ("partial", [guarantee])
    assert enforced(shutfast.enforcement()) - enforced(report) == {guarantee}


@pytest.mark.parametrize("guarantee", ["filesystem", "processes", "privileges"])
def test_native_keeps_what_it_cannot_do_without(shutfast, scratch, guarantee):
    native = shutfast.with_options("--backend", "native", "--waive", guarantee)
    report = native.enforcement()
    assert report["waived"] == [guarantee]
    assert guarantee in enforced(report)
    assert native.attempt(f"open('{scratch.canary().path}')") == "ENOENT"


def test_waivers_add_up(shutfast):
    assert shutfast.enforcement("--waive", "pids", "--waive", "network")["waived"] == ["network", "pids"]


def test_host_needs_unsafe_host(shutfast, scratch):
    marker = scratch.path / "started"
    assert "--unsafe-host" in shutfast.refusal("--backend", "host", "--", "touch", marker)
    assert not marker.exists()
    assert shutfast.run(*HOST, "--", "touch", marker).status == 0
    assert marker.exists()


def test_unsafe_host_alone_does_not_choose_host(shutfast):
    report = shutfast.enforcement("--unsafe-host")
    assert (report["backend"], report["isolation"]) == ("native", "full")


@pytest.mark.parametrize("options", [[], ["--json"]], ids=["plain", "json"])
def test_host_warns_on_every_run(shutfast, options):
    for _ in range(2):
        done = shutfast.run(*HOST, *options, "--", "true")
        assert done.status == 0
        assert done.stderr.startswith("shutfast: ")
        assert "host" in done.stderr


def test_host_claims_nothing(shutfast):
    report = shutfast.enforcement(*HOST)
    assert (report["backend"], report["isolation"], enforced(report)) == ("host", "none", set())


def test_host_runs_code_in_the_workspace(shutfast, scratch, workspace):
    script = scratch.file("script.py", "import os; print(os.getcwd())")
    assert printed(shutfast.result(*HOST, "--workspace", workspace, "--code", script)) == str(workspace)


def test_host_still_times_out(shutfast, sleeper):
    result = shutfast.sh(f"echo started; {sleeper} & {sleeper}", *HOST, "--timeout", "2s")
    assert (*ending(result), result["stdout"]) == ("timeout", 124, "started\n")
    sleeper.wait_for(0)
