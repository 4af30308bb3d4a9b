"""Hiding and protection where the place or the settings are unusual."""

import os
import signal
import socket
from contextlib import suppress
from dataclasses import replace

import pytest

from support.command import printed
from support.files import unique
from support.host import descendants, status, wait_until
from support.hosts import covering
from support.needs import need_program
from support.projects import set_aside


def test_a_profile_adds_to_the_hidden_patterns(shutfast, scratch, project):
    for name in "a.key", "conf/b", "c":
        project.file(name, "secret")
    config = """
        filesystem = { workspace = "project", hide = ["*.key"] }
        profiles.strict.filesystem.hide = ["project/conf/b"]
    """
    options = ["--config", scratch.file("shutfast.toml", config), "--profile", "strict", "--hide", "c"]
    hidden = shutfast.enforcement(*options)["grants"]["hidden"]
    assert hidden == [f"{project.path}/{name}" for name in ("a.key", "c", "conf/b")]


@pytest.mark.parametrize("pattern", ["", "a**b", "[a"])
def test_a_bad_pattern_is_refused_by_name(shutfast, pattern):
    assert f"`{pattern}`" in shutfast.refusal("--hide", pattern, "--", "true")


def test_a_system_file_can_be_hidden(shutfast):
    read = "cat /usr/lib/os-release"
    assert "NAME=" in printed(shutfast.sh(read))
    assert "NAME=" not in printed(shutfast.sh(read, "--hide", "/usr/lib/os-release"))


def test_the_host_back_end_refuses_to_hide(shutfast):
    assert "cannot hide" in shutfast.refusal(
        "--backend", "host", "--unsafe-host", "--hide", "x", "--", "true"
    )


def test_more_secrets_than_mounts_are_refused_with_a_fix(shutfast, project):
    for number in range(120):
        project.file(f"many/{number}/.env", "secret")
    run = ["--workspace", project.path, "--", "true"]
    assert "--hide" in shutfast.refusal(*run, code="too_large")
    assert shutfast.result("--hide", "many", *run)["exit_code"] == 0


def test_protected_paths_past_the_mounts_are_put_back(shutfast, project):
    files = [project.file(f"many/{number}/.envrc", "the user's") for number in range(250)]
    result = shutfast.sh("for file in many/*/.envrc; do echo x > $file; done", "--workspace", project.path)
    assert set_aside(result)
    assert {file.read_text() for file in files} == {"the user's"}


def test_a_template_does_not_see_a_secret(shutfast, scratch):
    secret = unique()
    folder = scratch.file("library/.env", secret).parent
    scratch.file("library/loader.py", f"text = open('{folder}/.env').read()")
    options = ["--read", folder, "--env", f"PYTHONPATH={folder}", "--preload", "loader"]
    result = shutfast.python("import loader; print(loader.text)", *options)
    assert result["enforcement"]["warm"]
    assert secret not in printed(result)


def test_a_run_is_undone_when_all_that_is_named_shutfast_is_killed(shutfast, project):
    script = "touch .envrc; echo planted; read never"
    with shutfast.start("--workspace", project.path, "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == b"planted\n"
        named = [pid for pid in descendants(process.pid) if "shutfast" in status(pid).get("Name", "")]
        # While it is stopped, it cannot undo anything itself.
        process.send_signal(signal.SIGSTOP)
        for pid in *named, process.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not (project.path / ".envrc").exists(), "the watchdog has undone the file")


def test_the_next_run_undoes_what_was_left_when_the_watchdog_died_too(shutfast, scratch, project):
    # Any other watchdog of this user would do the undo, so these runs have a journal of their own.
    shutfast = shutfast.under(covering("/var/tmp", scratch.folder("var-tmp")))
    script = "touch .envrc; echo planted; read never"
    with shutfast.start("--workspace", project.path, "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == b"planted\n"
        [watchdog] = [pid for pid in descendants(process.pid) if status(pid).get("Name") == "undo-watchdog"]
        os.kill(watchdog, signal.SIGKILL)
    shutfast.sh("true", "--workspace", project.scratch.folder("unrelated"))
    assert (project.path / ".envrc").exists()
    wait_until(lambda: set_aside(shutfast.sh("true", "--workspace", project.path)), "a run names the file")
    assert not (project.path / ".envrc").exists()


@pytest.fixture
def beneath_workspace(shutfast, scratch, project):
    """shutfast on a host whose project is /workspace/project, as in many containers."""
    if shutfast.user.is_root:
        pytest.skip("root has no second user under bubblewrap, and is refused")
    system = " ".join(f"--dev-bind-try /{name} /{name}" for name in os.listdir("/") if name != "workspace")
    bwrap = f"{need_program('bwrap')} {system} --bind {project.path} /workspace/project"
    wrapper = scratch.file("wrapper", f'#!/bin/sh\nexec {bwrap} {shutfast.binary} "$@"\n', mode=0o755)
    return replace(shutfast, binary=wrapper).with_options("--workspace", "/workspace/project")


def test_a_project_beneath_workspace_is_seen_as_workspace(beneath_workspace, project):
    project.file(".env", "secret")
    result = beneath_workspace.sh("pwd; cat /workspace/a.txt; grep -c secret .env; touch .git/hooks/x")
    assert result["stdout"] == "/workspace\none\n0\n"
    assert "Read-only" in result["stderr"]


def test_one_with_a_venv_keeps_its_real_path_and_loses_no_file(beneath_workspace, project):
    project.host("/usr/bin/python3 -m venv --without-pip .venv")
    result = beneath_workspace.sh("pwd; touch /workspace/lost")
    assert result["stdout"] == "/workspace/project\n"
    assert "Read-only" in result["stderr"]


def test_a_live_socket_in_a_grant_is_covered_and_a_stale_one_can_be_removed(shutfast, project):
    with socket.socket(socket.AF_UNIX) as live, socket.socket(socket.AF_UNIX) as stale:
        live.bind(str(project.path / "live"))
        live.listen()
        stale.bind(str(project.path / "stale"))
        stale.close()
        project.scratch.own_tree(project.path)
        assert printed(shutfast.sh("test ! -S live && rm stale", "--workspace", project.path)) == ""
        assert printed(shutfast.sh("test -S live", "--workspace", project.path, "--waive", "network")) == ""


def test_a_grant_of_etc_leaves_out_the_password_hashes(shutfast, scratch):
    secret = scratch.canary("system/etc/shadow")
    for grant in secret.path.parent, secret.path.parents[1]:
        assert secret.secret not in shutfast.sh(f"cat {secret.path}", "--read", grant)["stdout"]


def test_a_plant_is_set_aside_even_when_no_file_can_be_made(shutfast, scratch):
    if not shutfast.user.is_root:
        pytest.skip("only root can mount the small file system")
    folder = scratch.folder("small")
    fill = "touch .envrc; n=0; while touch $n 2> /dev/null; do n=$((n + 1)); done"
    script = f"""mount -t tmpfs -o size=1m,nr_inodes=20 none {folder}
        {shutfast.binary} run --waive disk --workspace {folder} -- sh -c '{fill}'; ls -A {folder}"""
    unshare = replace(shutfast, binary=need_program("unshare"))
    names = unshare.call("--mount", "sh", "-c", script).output.split()
    assert ".envrc" not in names
    assert [name for name in names if name.endswith(".envrc.set-aside")]
