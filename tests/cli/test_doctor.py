"""`shutfast doctor` and `shutfast completions`."""

import errno
import subprocess

import pytest

from support.hosts import FILTERED, NO_LANDLOCK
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
