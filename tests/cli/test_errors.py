"""Bad input is refused with status 125 and a message that names it."""

import os
from dataclasses import replace

import pytest

from support.hosts import covering

BAD_OPTIONS = [
    (["--read", "no-such-path"], "no-such-path"),
    (["--write", "no-such-path"], "no-such-path"),
    (["--workspace", "no-such-path"], "no-such-path"),
    (["--config", "no-such.toml"], "no-such.toml"),
    (["--python", "/no/such/python"], "/no/such/python"),
    (["--profile", "nameless"], "nameless"),
    (["--memory", "lots"], "lots"),
    (["--memory", "512"], "memory"),
    (["--memory=-1G"], "-1G"),
    (["--memory", "99999999999T"], "99999999999T"),
    (["--disk", "12Q"], "12Q"),
    (["--timeout", "soon"], "soon"),
    (["--pids", "1.5"], "1.5"),
    (["--cpus", "NaN"], "NaN"),
    *(
        ([flag, "0"], flag)
        for flag in ["--timeout", "--memory", "--pids", "--disk", "--output-limit", "--cpus"]
    ),
    (["--backend", "magic"], "magic"),
    (["--waive", "everything"], "everything"),
    (["--env", "=value"], "variable"),
    (["--no-such-flag"], "--no-such-flag"),
]


@pytest.mark.parametrize(("options", "named"), BAD_OPTIONS, ids=[" ".join(case[0]) for case in BAD_OPTIONS])
def test_a_bad_option_is_named(shutfast, options, named):
    assert named in shutfast.refusal(*options, "--", "echo", "ran")
    done = shutfast.run(*options, "--", "echo", "ran")
    assert (done.status, done.stdout) == (125, "")
    assert named in done.stderr


@pytest.mark.parametrize(
    "words", [[], ["frobnicate"], ["run"], ["run", "--"], ["completions", "cmd"]], ids=str
)
def test_bad_usage_is_125(shutfast, words):
    done = shutfast.call(*words)
    assert (done.status, done.stdout) == (125, "")
    assert done.stderr


def test_json_after_the_bad_option_still_gives_json(shutfast):
    assert "lots" in shutfast.run("--memory", "lots", "--json", "--", "true").refusal("invalid_request")


def test_json_among_the_workloads_arguments_does_not(shutfast):
    done = shutfast.run("--memory", "lots", "--", "echo", "--json")
    assert (done.status, done.stdout) == (125, "")


@pytest.mark.parametrize("flag", ["--read", "--write", "--workspace"])
@pytest.mark.parametrize("path", ["/", "/proc", "/proc/self", "/dev", "/usr/.."])
def test_a_grant_that_would_undo_the_sandbox_is_refused(shutfast, flag, path):
    assert "/" in shutfast.refusal(flag, path, "--", "true")


def test_a_symlink_does_not_disguise_such_a_grant(shutfast, scratch):
    (scratch.path / "innocent").symlink_to("/proc")
    assert "innocent" in shutfast.refusal("--read", "innocent", "--", "true")


def test_a_workspace_must_be_a_folder(shutfast, scratch):
    os.mkfifo(scratch.path / "fifo")
    for name in scratch.file("file").name, "fifo":
        assert name in shutfast.refusal("--workspace", name, "--", "true")


@pytest.mark.parametrize("flag", ["--read", "--memory", "--backend", "--config"])
def test_a_message_cannot_drive_the_terminal(shutfast, flag):
    done = shutfast.run(flag, "odd\x1b]0;title\x07", "--", "true")
    assert done.status == 125
    assert "odd" in done.stderr
    assert not {"\x1b", "\x07"} & set(done.stderr)


def test_a_name_service_module_does_not_crash_it(shutfast, scratch):
    """With no HOME, the user is looked up. `compat` comes with the C library."""
    switch = scratch.file("nsswitch.conf", "passwd: systemd compat files\n")
    homeless = replace(shutfast, env={}).under(covering("/etc/nsswitch.conf", switch))
    config = scratch.file("shutfast.toml", "env.WORD = 'ran'")
    assert homeless.run("--config", config, "--", "printenv", "WORD").output == "ran\n"
