"""An interpreter outside the system is a reported read grant of its prefixes, and of nothing wider."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.command import printed
from support.needs import need_program

IMPORT = "import installed; print(installed.WORD)"


def ask(python, expression: str) -> str:
    source = f"import sysconfig; print({expression})"
    return subprocess.check_output([python, "-B", "-c", source], text=True, env={}).strip()


def assert_grants_lie_within(result: dict, *prefixes: Path) -> None:
    """Something of each prefix is reported as readable, and nothing else is granted."""
    grants = result["enforcement"]["grants"]
    holders = {next(filter(Path(path).is_relative_to, prefixes), path) for path in grants["read"]}
    assert (holders, grants["write"]) == (set(prefixes), [])


def make_venv(base, scratch) -> Path:
    venv = scratch.path / "project/venv"
    subprocess.run([base, "-B", "-m", "venv", "--without-pip", venv], check=True, env={})
    scratch.own_tree(venv.parent)
    packages = ask(venv / "bin/python", "sysconfig.get_path('purelib')")
    scratch.file(Path(packages, "installed.py"), "WORD = 'from-venv'")
    return venv


@pytest.fixture
def venv(scratch) -> Path:
    return make_venv(need_program("python3"), scratch)


@pytest.fixture
def own_install(scratch) -> Path:
    """A whole Python under a home folder, laid out as pyenv, uv and conda lay theirs out."""
    system = Path(need_program("python3")).resolve()
    library = Path(ask(system, "sysconfig.get_path('stdlib')"))
    prefix = scratch.folder("home/.pythons/3")
    unneeded = shutil.ignore_patterns("test", "config-*", "site-packages", "__pycache__")
    shutil.copytree(library, prefix / "lib" / library.name, ignore=unneeded)
    shutil.copy(system, scratch.folder(prefix / "bin") / "python3")
    return scratch.own_tree(prefix)


def test_a_venv_named_by_python_is_granted_and_reported(shutfast, venv):
    result = shutfast.result("--python", venv / "bin/python", "--code", "-", stdin=IMPORT)
    assert printed(result) == "from-venv"
    assert_grants_lie_within(result, venv)
    assert "ModuleNotFoundError" in shutfast.result("--code", "-", stdin=IMPORT)["stderr"]


def test_a_venv_named_as_the_program_works(shutfast, venv):
    assert shutfast.run("--", venv / "bin/python", "-c", IMPORT).output == "from-venv\n"


def test_a_venv_named_in_the_config_works(shutfast, scratch, venv):
    config = scratch.file("policy.toml", "python.interpreter = 'project/venv/bin/python'")
    assert shutfast.run("--config", config, "--code", "-", stdin=IMPORT).output == "from-venv\n"


def test_the_named_interpreter_is_python_for_a_shell_too(shutfast, venv):
    result = shutfast.sh(f"python -c '{IMPORT}'", "--python", venv / "bin/python")
    assert printed(result) == "from-venv"


def test_a_venv_is_read_only_and_its_project_is_not_granted(shutfast, scratch, venv):
    canary = scratch.canary("project/.env")
    box = shutfast.with_options("--python", venv / "bin/python")
    assert box.attempt(f"open('{venv}/pyvenv.cfg')") == "ok"
    assert box.attempt(f"open('{venv}/pyvenv.cfg', 'a')") in {"EROFS", "EACCES"}
    assert box.attempt(f"open('{canary.path}')") == "ENOENT"


def test_an_install_in_a_home_folder_brings_only_itself(shutfast, scratch, own_install):
    canary = scratch.canary("home/.pythons/canary")
    source = f"import os, sys; print(sys.prefix, os.path.exists('{canary.path}'))"
    result = shutfast.result("--python", own_install / "bin/python3", "--code", "-", stdin=source)
    assert printed(result) == f"{own_install} False"
    assert_grants_lie_within(result, own_install)


def test_a_venv_brings_the_install_it_was_made_from(shutfast, scratch, own_install):
    venv = make_venv(own_install / "bin/python3", scratch)
    result = shutfast.result("--python", venv / "bin/python", "--code", "-", stdin=IMPORT)
    assert printed(result) == "from-venv"
    assert_grants_lie_within(result, own_install, venv)


@pytest.mark.parametrize("home", ["outside", "outside/bin", "."])
def test_an_edited_pyvenv_cfg_does_not_widen_the_grant(shutfast, scratch, venv, home):
    canary = scratch.canary("outside/canary")
    scratch.folder("outside/bin")
    folder = scratch.path / home
    (venv / "pyvenv.cfg").write_text(
        f"home = {folder}\nbase-prefix = {folder}\nexecutable = {folder}/python\n"
    )
    result = shutfast.sh(f"cat {canary.path}", "--python", venv / "bin/python")
    assert "No such file" in result["stderr"]
    assert_grants_lie_within(result, venv)


def test_a_repointed_interpreter_link_does_not_widen_the_grant(shutfast, scratch, venv):
    canary = scratch.canary("outside/canary")
    python = venv / "bin/python"
    python.unlink()
    python.symlink_to(scratch.file("outside/bin/tool", f"#!/bin/sh\ncat {canary.path}\n", mode=0o755))
    done = shutfast.run("--python", python, "--code", "-")
    assert done.status in {1, 125, 126, 127}
    assert canary.secret not in done.stdout


def test_finding_the_prefixes_runs_nothing_on_the_host(shutfast, scratch, venv):
    marker = scratch.path / "ran-on-host"
    hook = f"import os; print('hook ran'); os.system('touch {marker} 2>/dev/null')\n"
    scratch.file(next(venv.glob("lib/*/site-packages")) / "hook.pth", hook)
    assert "hook ran" in shutfast.run("--python", venv / "bin/python", "--code", "-").output
    assert not marker.exists()
