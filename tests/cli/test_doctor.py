"""`shutfast doctor` and `shutfast completions`."""

import errno
import subprocess
from dataclasses import replace

import pytest

from support.files import fingerprint
from support.hosts import FILTERED, HOSTS, NO_LANDLOCK
from support.syscalls import Call, answering


def native_entry(report: dict) -> dict:
    [entry] = [entry for entry in report["backends"] if entry["name"] == "native"]
    return entry


def test_doctor_agrees_with_a_real_run(shutfast):
    done = shutfast.call("doctor", "--json")
    assert (done.status, done.json["auto"]) == (0, "native")
    assert done.json["host"]
    native = native_entry(done.json)
    assert native["usable"]
    proved, real = native["enforcement"]["guarantees"], shutfast.enforcement()["guarantees"]
    # A plain run sets no CPU limit.
    assert {**proved, "cpu": None} == {**real, "cpu": None}


def test_the_table_names_each_guarantee(shutfast):
    table = shutfast.call("doctor").output
    for word in "native", "filesystem", "network", "processes", "privileges", "syscalls", "memory", "pids":
        assert word in table


def test_a_supervised_limit_is_a_gap_with_a_fix(shutfast):
    native = native_entry(shutfast.call("doctor", "--json").json)
    supervised = native["enforcement"]["guarantees"]["memory"]["strength"] == "supervised"
    assert any("memory" in gap["what"] and gap["fix"] for gap in native["gaps"]) == supervised


def test_missing_landlock_is_a_gap_with_a_fix(shutfast):
    done = shutfast.under(answering({Call("landlock_create_ruleset"): errno.ENOSYS})).call("doctor", "--json")
    assert done.status == 0
    assert any("landlock" in gap["what"].lower() and gap["fix"] for gap in native_entry(done.json)["gaps"])


def test_with_nothing_usable_doctor_fails_and_gives_the_fix(shutfast):
    shutfast = shutfast.under(answering(FILTERED | NO_LANDLOCK))
    done = shutfast.call("doctor", "--json")
    assert (done.status, done.json["auto"]) == (1, None)
    native = native_entry(done.json)
    assert not native["usable"]
    assert "enforcement" not in native
    assert native["error"]["code"] == "isolation_unavailable"
    assert native["gaps"]
    assert all(gap["what"] and gap["fix"] for gap in native["gaps"])
    table = shutfast.call("doctor")
    assert table.status == 1
    assert all(gap["fix"] in table.stdout for gap in native["gaps"])


def limitations(shutfast) -> str:
    return "\n".join(
        f"{each['what']}: {each['fix']}" for each in shutfast.call("doctor", "--json").json["limitations"]
    )


def test_what_will_not_work_is_told_before_ready(shutfast, user):
    denied = shutfast.under(HOSTS["filtered"])
    told, ready, _ = denied.call("doctor").output.partition("\nReady: ")
    told = told.partition("what will not work here")[2]
    assert ready
    in_json, under_native = limitations(denied), limitations(shutfast)
    for what in "UDP", "PostgreSQL", "gdb", "--preload", "--disk":
        assert (what in told, what in in_json, what in under_native) == (True, True, False), what
    assert ("several tenants" in told) == (not user.is_root)


def test_a_limit_is_told_to_be_inexact_only_where_it_is(shutfast):
    guarantees = native_entry(shutfast.call("doctor", "--json").json)["enforcement"]["guarantees"]
    told = limitations(shutfast)
    assert ("--memory" in told) == (guarantees["memory"]["strength"] == "supervised")
    assert ("--cpus 0.5" in told) == (shutfast.run("--cpus", "0.5", "--", "true").status != 0)


def test_doctor_tries_roots_own_python_and_folder(shutfast, scratch, user):
    venv = scratch.folder("closed") / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True, **user.credentials)
    venv.parent.chmod(0o700)
    scratch.file("project/.git/HEAD", "ref: refs/heads/main\n")
    project = scratch.path / "project"
    before = fingerprint(project)
    own = replace(shutfast.with_env(PATH=f"{venv}/bin:{shutfast.env['PATH']}"), cwd=project)
    lines = limitations(own.under(HOSTS["filtered"])).splitlines()
    for path in venv, project:
        assert any(str(path) in line and ": add --waive privileges" in line for line in lines) == user.is_root
    assert "--waive" not in limitations(own)
    assert fingerprint(project) == before


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_cover_commands_and_flags(shutfast, shell):
    script = shutfast.call("completions", shell).output
    assert "doctor" in script
    assert "workspace" in script


def test_bash_completes_a_flag(shutfast):
    script = shutfast.call("completions", "bash").output
    script += (
        "COMP_WORDS=(shutfast run --works) COMP_CWORD=2; _shutfast shutfast --works run; echo $COMPREPLY"
    )
    assert subprocess.check_output(["bash"], input=script, text=True) == "--workspace\n"
