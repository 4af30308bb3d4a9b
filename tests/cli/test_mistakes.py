"""What people type or paste by mistake either works, or is answered with the right form."""

import re
import subprocess

import pytest

from support.command import REFUSED, ending, printed
from support.files import fingerprint
from support.server import one_user

pytestmark = one_user


@pytest.mark.parametrize(
    "words",
    [["job.py"], ["./job.py"], ["echo 4 | sed s/4/42/"], ["print(6 * 7)"], ["--code", "print(6 * 7)"]],
    ids=" ".join,
)
def test_the_form_that_is_named_runs(shutfast, scratch, words):
    scratch.file("job.py", "print(6 * 7)")
    done = shutfast.run(*words)
    assert done.status in (REFUSED, 127)
    [command] = re.findall(r"`([^`]*shutfast run[^`]*)`", done.stderr)
    env = shutfast.env | {"PATH": f"{shutfast.binary.parent}:{shutfast.env['PATH']}"}
    again = subprocess.run(
        command,
        shell=True,
        cwd=scratch.path,
        env=env,
        input=b"",
        capture_output=True,
        **shutfast.user.credentials,
    )
    assert again.stdout == b"42\n", again.stderr


@pytest.mark.parametrize(
    ("words", "form"),
    [
        (["job.py"], "shutfast run --code FILE"),
        (["--code", "job.py"], "shutfast run --code FILE"),
        (["run", "-c", "print(1)"], "shutfast run --code -"),
        (["run", "--lang", "python", "job.py"], "--code FILE"),
        (["run", "--network", "true"], "--allow-host HOST"),
        (["run", "--message", "some words", "--source", "me"], "--message -"),
        (["run", "--code", "absent.py"], "check the path"),
        (["run", "--memory", "none", "true"], "waive"),
        (["run", "--timeout", "0", "true"], "`none`"),
    ],
)
def test_another_tools_form_is_answered_with_ours(shutfast, words, form):
    done = shutfast.call(*words)
    assert (done.status, form in done.stderr) == (REFUSED, True), done


def test_a_timeout_of_none_lifts_the_limit(shutfast, scratch):
    config = scratch.file("c.toml", "limits.timeout = '50ms'\n[profiles.long]\nlimits.timeout = 'none'")
    box = shutfast.with_options("--config", config)
    assert ending(box.sh("sleep 30")) == ("timeout", 124)
    assert ending(box.sh("sleep 0.2", "--timeout", "none")) == ("exited", 0)
    assert ending(box.sh("sleep 0.2", "--profile", "long")) == ("exited", 0)


def test_a_script_with_lone_carriage_returns_runs_as_the_gate_read_it(shutfast, scratch):
    script = scratch.file("old", "#!/bin/bash\r# it's old\recho one\recho two\r")
    assert printed(shutfast.result("--code", script)) == "one\ntwo"
    config = scratch.file("c.toml", "gate.deny = ['echo two']")
    assert "echo two" in shutfast.refusal("--config", config, "--code", script, code="denied")


def test_mixed_line_ends_are_refused_and_a_quoted_return_is_data(shutfast, scratch):
    mixed = scratch.file("mixed.sh", "#!/bin/bash\n# note\recho one\n")
    assert "line 2 of the shell code has a lone carriage return" in shutfast.refusal("--code", mixed)
    data = scratch.file("data.sh", "printf 'a\rb' | tr -d '\r'")
    assert printed(shutfast.result("--code", data)) == "ab"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("limits.memory = \u201c512M\u201d", "curly quote `\u201c`"),
        ("filesystem.read = [\u2018/opt\u2019]", "curly quote `\u2018`"),
        ("limits.\u200bpids = 9", r"\u{200b}"),
        ("limits.memory = '512M\u200b'", r"\u{200b}"),
        ("filesystem.read = ['/opt\u200b']", r"\u{200b}"),
        ("filesystem.hide = ['*.pem\u200b']", r"\u{200b}"),
        ("[profiles.a.gate]\ndeny = ['git\u00a0push']", r"\u{a0}"),
    ],
)
def test_a_pasted_character_in_the_config_is_named(shutfast, scratch, line, named):
    assert named in shutfast.refusal("--config", scratch.file("c.toml", line), "--", "true")


def test_a_value_may_hold_such_a_character(shutfast, scratch):
    config = scratch.file(
        "c.toml", "# \u201cpasted\u201d\nenv.PRICE = '5\u00a0kr'\nfilesystem.hide = ['*.pem']"
    )
    assert printed(shutfast.sh("echo $PRICE", "--config", config)) == "5\u00a0kr"


def test_a_config_with_lone_carriage_returns_is_read(shutfast, scratch):
    config = scratch.file("c.toml", "# old\renv.WORD = 'read'\r")
    assert printed(shutfast.sh("echo $WORD", "--config", config)) == "read"


def test_doctor_starts_no_engine_that_has_no_daemon(shutfast, scratch):
    home = scratch.folder("home")
    for name in "podman", "nerdctl", "docker":
        scratch.file(f"engines/{name}", f"#!/bin/sh\n# It starts podman.\ntouch {home}/{name}\n", mode=0o755)
    before = fingerprint(home)
    done = shutfast.with_env(PATH=f"{scratch.path}/engines:{shutfast.env['PATH']}").call("doctor", "--json")
    assert [engine["reachable"] for engine in done.json["engines"]] == [None] * 3
    assert fingerprint(home) == before
