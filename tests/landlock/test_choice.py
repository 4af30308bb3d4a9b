"""`auto` chooses by proof, and `doctor` names what stands in the way."""

import re
from dataclasses import replace

import pytest

from support.command import printed
from support.host import wait_until
from support.hosts import FILTERED, HOSTS, NO_LANDLOCK, covering, limited
from support.needs import need_program
from support.server import one_user
from support.syscalls import answering

CAUSES = {"filtered": "Docker's default profile", "limited": "max_user_namespaces", "masked": "/proc/uptime"}


def gaps(report: dict, backend: str) -> str:
    [trial] = [trial for trial in report["backends"] if trial["name"] == backend]
    return "\n".join(f"{gap['what']}: {gap['fix']}" for gap in trial["gaps"])


@pytest.mark.parametrize("host", CAUSES)
def test_where_native_is_denied_auto_confines_with_landlock_and_says_why(shutfast, scratch, workspace, host):
    shutfast, canary = shutfast.under(HOSTS[host]), scratch.canary()
    result = shutfast.sh(f"cat {canary.path}; touch made", "--workspace", workspace)
    report = result["enforcement"]
    assert (report["backend"], report["isolation"]) == ("landlock", "full")
    assert report["caveats"][0].startswith("`native` was passed over: could not ")
    assert canary.secret not in result["stdout"]
    assert (workspace / "made").exists()
    assert shutfast.refusal("--backend", "native", "--", "true", code="isolation_unavailable")


@pytest.mark.parametrize("host", CAUSES)
def test_doctor_names_what_denies_native(shutfast, host):
    done = shutfast.under(HOSTS[host]).call("doctor", "--json")
    assert (done.status, done.json["auto"]) == (0, "landlock")
    assert CAUSES[host] in gaps(done.json, "native")


def test_under_bubblewrap_without_user_namespaces(shutfast, scratch, user):
    bwrap = f"{need_program('bwrap')} --unshare-user --disable-userns --dev-bind / /"
    wrapper = scratch.file("wrapper", f'#!/bin/sh\nexec {bwrap} {shutfast.binary} "$@"\n', mode=0o755)
    shutfast = replace(shutfast, binary=wrapper)
    if user.is_root:
        # The one user that exists in there is the host's root.
        assert "--waive privileges" in shutfast.refusal("--", "true", code="isolation_unavailable")
    else:
        assert shutfast.enforcement()["backend"] == "landlock"


def test_with_neither_namespaces_nor_landlock_nothing_runs(shutfast, workspace):
    words = ["--workspace", workspace, "--", "touch", workspace / "marker"]
    said = shutfast.under(answering(FILTERED | NO_LANDLOCK)).refusal(*words, code="isolation_unavailable")
    assert "user namespaces" in said
    assert "lsm=" in said
    assert not (workspace / "marker").exists()
    printed(shutfast.under(answering(FILTERED)).result(*words))
    assert (workspace / "marker").exists()


def test_a_named_back_end_is_never_swapped(box):
    assert "Landlock" in box.under(answering(NO_LANDLOCK)).refusal("--", "true", code="isolation_unavailable")


@one_user
def test_a_server_that_proved_native_never_moves_to_landlock(own_server):
    own_server.shutfast = own_server.shutfast.under(lambda: limited(6))
    api, made = own_server.start("server.pool = 0").client(), []

    def reload_is_refused():
        while (reply := api.post("/v1/sandboxes", {})).status == 201:
            assert reply.json["enforcement"]["backend"] == "native"
            made.append(api.attach(reply.json["id"]))
            assert len(made) <= 6
        assert "could not make the namespaces" in reply.refusal("isolation_unavailable")
        reply = own_server.reload("server.pool = 0")
        if reply.status == 204:
            return False
        assert "could not make the namespaces" in reply.refusal("isolation_unavailable")
        return True

    # The kernel frees a trial's namespaces late, which can leave room for a reload.
    wait_until(reload_is_refused, "no namespace is left for a reload")
    made.pop().call("DELETE").ok(204)
    wait_until(lambda: api.fresh.submit(command=["true"]).status == 200, "a namespace is free again")


def test_doctor_names_the_command_that_installs_the_apparmor_profile(shutfast, scratch):
    switch = scratch.file("kernel/apparmor_restrict_unprivileged_userns", "1\n")
    report = shutfast.under(covering("/proc/sys/kernel", switch.parent)).call("doctor", "--json").json
    [fix] = [gap["fix"] for gap in report["backends"][0]["gaps"] if "AppArmor" in gap["what"]]
    assert "`shutfast doctor --fix`" in fix


def test_doctor_gives_the_fix_for_a_missing_cgroup(shutfast):
    report = shutfast.call("doctor", "--json").json
    supervised = report["backends"][1]["enforcement"]["guarantees"]["memory"]["strength"] == "supervised"
    assert bool(re.search("Delegate=yes|docker run --memory", gaps(report, "landlock"))) == supervised
