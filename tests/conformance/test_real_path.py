"""A project is seen at its real path, with what it points to, and no workload can point it further."""

import shutil
import sys
from pathlib import Path

import pytest

from support.command import printed
from support.files import link_or_copy
from support.needs import need
from support.projects import Project, set_aside


@pytest.fixture
def on_this_system(box, backend):
    if backend not in ("native", "landlock"):
        pytest.skip("an image has its own interpreters")
    return box


@pytest.fixture
def base_python(scratch) -> Path:
    """A Python install outside /usr."""
    system = Path("/usr/bin/python3").resolve()
    prefix = scratch.folder("pythons/base")
    shutil.copytree(f"/usr/lib/{system.name}", prefix / "lib" / system.name, copy_function=link_or_copy)
    (prefix / "bin").mkdir()
    return Path(shutil.copy(system, prefix / "bin"))


def test_the_workspace_has_its_own_name_and_the_usual_one(box, project):
    result = box.sh("pwd -P", "--workspace", project.path)
    assert printed(result) == result["enforcement"]["workspace"] == str(project.path)
    assert printed(box.sh("cat /workspace/a.txt; touch /workspace/b", "--workspace", project.path)) == "one"
    assert (project.path / "b").exists()


def test_cwd_chooses_the_working_folder(box, project):
    folder = project.file("src/x").parent
    for given in "src", folder:
        assert printed(box.sh("pwd -P", "--workspace", project.path, "--cwd", given)) == str(folder)
    assert "absent" in box.refusal("--workspace", project.path, "--cwd", "absent", "--", "true")


def test_a_venv_brings_its_base_and_its_scripts_run(on_this_system, project, base_python):
    project.host(f"{base_python} -m venv --without-pip .venv")
    project.file("src/package.py", "value = 7")
    project.host('echo "$PWD/src" > $(echo .venv/lib/*/site-packages)/editable.pth')
    script = f"#!{project.path}/.venv/bin/python\nimport package, sys; print(package.value, sys.base_prefix)"
    project.file(".venv/bin/tool", script).chmod(0o755)
    result = on_this_system.result("--workspace", project.path, "--", ".venv/bin/tool")
    assert printed(result) == f"7 {base_python.parents[1]}"
    assert str(base_python.parent) in result["enforcement"]["grants"]["read"]


def test_a_venv_that_is_made_inside_works_outside(on_this_system, project):
    result = on_this_system.sh("/usr/bin/python3 -m venv .venv", "--workspace", project.path)
    assert (printed(result), result["notes"]) == ("", [])
    assert str(project.path / ".venv") in project.host(".venv/bin/pip --version")
    assert printed(on_this_system.sh(".venv/bin/pip --version", "--workspace", project.path)).startswith(
        "pip"
    )


def test_uv_runs_in_the_hosts_venv_and_leaves_it(on_this_system, project, base_python):
    built = Path(sys.prefix, "bin/uv")
    need(built.exists(), "the uv that scripts/test installs")
    uv = shutil.copy(built, project.scratch.folder("tools"))
    project.file("pyproject.toml", '[project]\nname = "x"\nversion = "1"\nrequires-python = ">=3.9"\n')
    project.host(f"{uv} sync --offline --quiet --python {base_python}; touch .venv/the-hosts")
    code = "import sys; print(sys.prefix)"
    result = on_this_system.result(
        "--workspace", project.path, "--read", uv, "--", uv, "run", "python", "-c", code
    )
    assert (printed(result), result["notes"]) == (str(project.path / ".venv"), [])
    assert (project.path / ".venv/the-hosts").exists()


@pytest.mark.parametrize("granted", [False, True], ids=["new", "granted"])
def test_a_venv_that_a_workload_aims_widens_no_later_grant(on_this_system, project, base_python, granted):
    options = ["--workspace", project.path]
    if granted:
        project.host("/usr/bin/python3 -m venv --without-pip .venv")
        options += ["--write", project.path / ".venv"]
    aim = f"mkdir -p .venv/bin; touch .venv/pyvenv.cfg; ln -sf {base_python} .venv/bin/python"
    assert set_aside(on_this_system.sh(aim, *options)) == [f"{project.path}/.venv/pyvenv.cfg"]
    assert on_this_system.enforcement("--workspace", project.path)["grants"]["read"] == []


@pytest.fixture
def worktree(project) -> Project:
    project.host("git worktree add -q ../linked")
    return Project(project.scratch, project.scratch.path / "linked")


def test_a_linked_worktree_brings_its_repository_and_no_more(box, project, worktree):
    script = f"echo two > a.txt && git commit -qam second && ! cat {project.path}/a.txt"
    result = box.sh(script, "--workspace", worktree.path)
    assert (printed(result), result["notes"]) == ("", [])
    assert result["enforcement"]["grants"]["write"] == [str(worktree.path), f"{project.path}/.git"]
    assert project.host("git log -1 --format=%s linked") == "second"


def test_a_worktrees_repository_is_protected_too(box, project, worktree):
    monitor = f"printf '[core]\\nfsmonitor = touch {project.marker}\\n'"
    script = f"""
        {monitor} >> {project.path}/.git/config
        git init -q other; {monitor} >> other/.git/config
        echo $PWD/other/.git > {project.path}/.git/worktrees/linked/commondir
        echo $PWD/other/.git > {project.path}/.git/commondir
        echo 'gitdir: other/.git' > .git"""
    assert set_aside(box.sh(script, "--workspace", worktree.path))
    assert worktree.host("git branch --show-current") == "linked"
    assert not worktree.git_makes_the_marker()
    assert not project.git_makes_the_marker()


def test_a_submodule_brings_its_repository(box, project):
    Project.make(project.scratch, "library")
    project.host("git -c protocol.file.allow=always submodule -q add ../library library")
    assert printed(box.sh("git log --format=%s", "--workspace", project.path / "library")) == "first"


def test_pruning_keeps_a_worktree_that_lives_elsewhere(box, project, worktree):
    project.host("git worktree add -q ../gone && rm -r ../gone")
    result = box.sh(f"git worktree prune && ! cat {worktree.path}/a.txt", "--workspace", project.path)
    assert (printed(result), result["notes"]) == ("", [])
    assert project.host("ls .git/worktrees") == "linked"
    assert worktree.host("git branch --show-current") == "linked"


@pytest.mark.parametrize("target", [".git", ".git/worktrees/linked"])
def test_a_git_file_that_a_workload_aims_widens_no_later_grant(box, project, worktree, target):
    folder = project.scratch.folder("empty")
    aim = f"echo 'gitdir: {project.path}/{target}' > .git"
    assert set_aside(box.sh(aim, "--workspace", folder)) == [f"{folder}/.git"]
    # Even one that stayed, as an older shutfast would have let it, is not believed.
    Project(project.scratch, folder).host(aim)
    assert box.enforcement("--workspace", folder)["grants"]["write"] == [str(folder)]


def test_a_link_that_a_workload_aims_widens_no_later_grant(box, project):
    canary = project.scratch.canary()
    box.sh(
        f"mkdir out; ln -s {canary.path} out/secret; ln -s ../a.txt out/plain", "--workspace", project.path
    )
    planted = project.path / "out/secret"
    assert planted.is_symlink()
    for words in ["--read", planted, "--", "true"], ["--code", planted], ["--config", planted, "--", "true"]:
        assert "an earlier run made" in box.refusal(*words)
    assert printed(box.sh(f"cat {project.path}/a.txt", "--read", project.path / "out/plain")) == "one"
    project.host(f"sleep 0.05; ln -s {canary.path} out/the-users")
    assert printed(box.sh(f"cat {canary.path}", "--read", project.path / "out/the-users")) == canary.secret
