"""Nothing that a workload leaves in a repository makes the host's git run a command."""

import os
import signal
import time

import pytest

from support.command import PATIENCE, notes, printed
from support.files import Scratch
from support.projects import Project, set_aside
from support.users import CURRENT

# Each script has these. `monitor` gives a config file a command that `git status` runs.
TOOLS = r"""
hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch %s\n' "$MARKER" > "$1"; chmod +x "$1"; }
monitor() { printf '[core]\n\tfsmonitor = "touch %s #"\n' "$MARKER" >> "$1"; }
nest() { git init -q "$1" && git -C "$1" commit -q --allow-empty -m nested; }
"""
SUBMODULE = """
git init -q ../library && git -C ../library commit -q --allow-empty -m library
git -c protocol.file.allow=always submodule -q add ../library library && git commit -qm library
"""
# Each route: what the host did before, and what the workload does.
ROUTES = {
    "hook": ("", "hook .git/hooks/pre-commit"),
    "missing-hooks-folder": ("rm -r .git/hooks", "hook .git/hooks/pre-commit"),
    "linked-hooks-folder": ("rm -r .git/hooks", "hook tools/pre-commit; ln -s ../tools .git/hooks"),
    "switched-off-hook": (
        "hook .git/hooks/pre-commit; chmod -x .git/hooks/*",
        "chmod +x .git/hooks/pre-commit",
    ),
    "script-behind-a-hook": (
        "mkdir tools; printf '#!/bin/sh' > tools/check; chmod +x tools/check; "
        "ln -s ../../tools/check .git/hooks/pre-commit",
        "hook tools/check",
    ),
    "fsmonitor": ("", "monitor .git/config"),
    "replaced-config": ("", "cp .git/config new; monitor new; mv new .git/config"),
    "commondir": ("", "cp -r .git other; monitor other/config; echo ../other > .git/commondir"),
    "copied-git-folder": ("", "mv .git old && cp -r old .git; monitor .git/config"),
    "git-file": ("", "cp -r .git other; monitor other/config; mv .git old && echo 'gitdir: other' > .git"),
    "git-link": ("", "cp -r .git other; monitor other/config; mv .git old && ln -s other .git"),
    "top-as-a-repository": (
        "",
        "cp -r .git/HEAD .git/objects .git/refs .git/config .git/index .; echo > .git/HEAD; monitor config; "
        "git config -f config core.worktree .",
    ),
    "gitlink": ("", "nest sub; git add sub 2> /dev/null; monitor sub/.git/config"),
    "untracked-repository": ("", "nest a/b/c; monitor a/b/c/.git/config"),
    "repository-in-dependencies": ("", "nest node_modules/x; monitor node_modules/x/.git/config"),
    "repository-in-a-locked-folder": (
        "",
        "nest a/b; git add a/b; monitor a/b/.git/config; chmod 100 a/b/.git a",
    ),
    "buried-bare-repository": (
        "",
        "git init -q --bare sub; git -C sub config core.bare false; git -C sub config core.worktree .; "
        "monitor sub/config",
    ),
    "hook-in-a-clone-of-the-hosts": ("nest sub", "hook sub/.git/hooks/pre-commit"),
    "worktree-config": ("git config extensions.worktreeConfig true", "monitor .git/config.worktree"),
    "included-file": ("touch shared; git config include.path ../shared", "monitor shared"),
    "missing-included-file": ("git config include.path ../later/shared", "mkdir later; monitor later/shared"),
    "hooks-path": ("mkdir tools; git config core.hooksPath tools", "hook tools/pre-commit"),
    "missing-hooks-path": ("git config core.hooksPath tools", "hook tools/pre-commit"),
    "users-hooks-path": ("git config --global core.hooksPath tools", "hook tools/pre-commit"),
    "script-of-a-filter": (
        "printf '#!/bin/sh\\ncat' > clean; chmod +x clean; git config filter.x.clean ./clean",
        "hook clean; echo '*.txt filter=x' > .gitattributes; echo two > a.txt",
    ),
    "submodule-config": (SUBMODULE, "monitor .git/modules/library/config"),
    "submodule-hook": (SUBMODULE, "hook .git/modules/library/hooks/pre-commit"),
    "submodule-git-file": (
        SUBMODULE,
        "nest other; monitor other/.git/config; echo 'gitdir: ../other/.git' > library/.git",
    ),
    "worktree-inside": (
        "git worktree add -q inner",
        "cp -r .git other; monitor other/config; echo ../../../other > .git/worktrees/inner/commondir",
    ),
}


def plant(shutfast, project, script, *options):
    identity = "export GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a EMAIL=a@localhost;"
    marker = f"MARKER={project.marker}"
    return shutfast.sh(TOOLS + identity + script, "--workspace", project.path, "--env", marker, *options)


@pytest.mark.parametrize("route", ROUTES)
def test_no_route_makes_the_hosts_git_run_a_command(box, project, route):
    before, script = ROUTES[route]
    project.host(TOOLS + before)
    result = plant(box, project, script)
    assert not project.git_makes_the_marker()
    was_denied = any(word in result["stderr"] for word in ("Read-only", "busy"))
    assert was_denied or set_aside(result), result


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_works_with_no_sandbox(tmp_path, route):
    project = Project.make(Scratch(tmp_path, CURRENT))
    project.host(TOOLS + ROUTES[route][0])
    project.host(TOOLS + ROUTES[route][1])
    project.marker.unlink(missing_ok=True)
    assert project.git_makes_the_marker()


def test_what_is_undone_is_kept_and_named(box, project):
    result = plant(box, project, "nest sub; git -C sub config user.name kept; monitor sub/.git/config")
    [undone] = result["set_aside"]
    assert undone["path"] == f"{project.path}/sub/.git/config"
    assert "fsmonitor" in project.host(f"cat {undone['moved_to']}")
    assert undone["moved_to"] in notes(result)
    assert project.host("git -C sub config user.name; git -C sub log --format=%s") == "kept\nnested"
    assert project.host("git status --porcelain") == "?? sub/"


def test_everyday_git_works(box, project):
    project.host(TOOLS + "hook .git/hooks/post-merge; git config alias.st status")
    work = """set -e
        echo two > a.txt; git add a.txt; git commit -qm second; git switch -qc topic
        echo three > a.txt; git stash -q; git stash pop -q; git commit -qam third
        git tag v1; git worktree add -q inner main; git clone -q . copy; git gc -q"""
    result = box.sh(work, "--workspace", project.path)
    assert printed(result) == ""
    assert (set_aside(result), result["notes"]) == ([], [])
    assert project.host("git log --format=%s topic; git -C inner st -sb") == "third\nsecond\nfirst\n## main"
    assert printed(box.sh("git worktree remove inner && rm -rf copy", "--workspace", project.path)) == ""


def test_git_init_works_in_an_empty_workspace(box, scratch):
    project = Project(scratch, scratch.folder("new"))
    start = "git init -q && git config user.name me && git commit -q --allow-empty -m first"
    assert set_aside(box.sh(start, "--workspace", project.path)) == []
    assert project.host("git log --format=%an") == "me"


def test_a_repository_that_a_run_made_is_checked_too(box, scratch):
    project = Project(scratch, scratch.folder("new"))
    result = plant(box, project, "nest .; hook .git/hooks/pre-commit; monitor .git/config")
    assert sorted(set_aside(result)) == [
        f"{project.path}/.git/config",
        f"{project.path}/.git/hooks/pre-commit",
    ]
    assert not project.git_makes_the_marker()


def test_a_repository_that_takes_two_runs_to_make_is_checked(box, project):
    plant(box, project, "nest sub; mv sub/.git parts; mv parts/HEAD head; hook parts/hooks/pre-commit")
    assert set_aside(plant(box, project, "mv head parts/HEAD; mv parts sub/.git"))
    assert not project.git_makes_the_marker()


def test_a_planted_setting_or_link_costs_no_other_file(box, project):
    project.file("src/main", "the user's")
    script = "nest sub; git -C sub config core.hooksPath ../src; ln -s src .vscode"
    assert len(set_aside(plant(box, project, script))) == 2
    assert project.host("cat src/main") == "the user's"


def test_naming_a_protected_path_lets_it_change(box, project):
    script = "hook .git/hooks/pre-commit && git config alias.st status"
    lifted = ["--write", project.path / ".git/hooks", "--write", project.path / ".git/config"]
    assert set_aside(plant(box, project, script, *lifted)) == []
    assert project.host("git config alias.st") == "status"
    assert project.git_makes_the_marker()


def test_a_run_that_times_out_is_undone(box, project):
    result = plant(box, project, ROUTES["commondir"][1] + "; sleep 60", "--timeout", "2s")
    assert result["outcome"] == "timeout"
    assert f"{project.path}/.git/commondir" in set_aside(result)
    assert not project.git_makes_the_marker()


def start_planting(box, project):
    """A run that plants over and over, once it has said so."""
    script = TOOLS + "cp -r .git other; while :; do monitor other/config; echo ../other > .git/commondir; "
    script += "echo planted; sleep 0.05; done"
    return box.start(
        "--workspace", project.path, "--env", f"MARKER={project.marker}", "--", "sh", "-c", script
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_run_whose_shutfast_is_killed_is_undone(box, project, number):
    with start_planting(box, project) as process:
        assert process.stdout.readline() == b"planted\n"
        assert (project.path / ".git/commondir").exists()
        os.killpg(process.pid, number)
        process.wait()
    deadline = time.monotonic() + PATIENCE
    while not project.holds_set_aside("fsmonitor") and time.monotonic() < deadline:
        time.sleep(0.05)
    later = box.sh("true", "--workspace", project.path)
    assert not project.git_makes_the_marker()
    assert number != signal.SIGKILL or f"{project.path}/.git/commondir" in set_aside(later)


def test_a_run_beside_another_does_not_adopt_its_plants(box, project):
    with start_planting(box, project) as first:
        assert first.stdout.readline() == b"planted\n"
        again = "echo ready; read go; monitor other/config; echo ../other > .git/commondir"
        marker = f"MARKER={project.marker}"
        with box.start(
            "--workspace", project.path, "--env", marker, "--", "sh", "-c", TOOLS + again
        ) as second:
            assert second.stdout.readline() == b"ready\n"
            first.terminate()
            first.wait()
            second.communicate(b"go\n", timeout=PATIENCE)
    assert second.returncode == 0
    assert not project.git_makes_the_marker()


def test_the_hosts_own_git_work_during_a_run_is_kept(box, project):
    with box.start("--workspace", project.path, "--", "sh", "-c", "echo ready; read go") as process:
        assert process.stdout.readline() == b"ready\n"
        project.host("git remote add origin ../elsewhere && git config branch.main.remote origin")
        assert process.communicate(b"go\n", timeout=PATIENCE)[1] == b""
    assert project.host("git config branch.main.remote") == "origin"


def test_a_clone_or_worktree_keeps_the_projects_own_protected_files(box, project):
    for name in ".vscode/tasks.json", ".pre-commit-config.yaml", "web/.envrc":
        project.file(name, "the user's")
    project.host("git add .; git commit -qm settings")
    script = (
        "git worktree add -q inner; git clone -q . copy; git clone -q . edited; echo x >> edited/web/.envrc"
    )
    assert set_aside(box.sh(script, "--workspace", project.path)) == [f"{project.path}/edited/web/.envrc"]
    assert project.host("git -C inner status -s; git -C copy status -s") == ""


def test_a_protected_file_that_a_switch_could_not_update_is_named(box, project):
    project.host("""
        echo 1 > .envrc; git add .; git commit -qm one
        git switch -qc topic; echo 2 > .envrc; git commit -qam two; git switch -q main""")
    assert notes(box.sh("git status; git commit --allow-empty -m x", "--workspace", project.path)) == ""
    assert "git restore" in notes(box.sh("git switch topic", "--workspace", project.path))
    assert project.host("git restore .envrc; cat .envrc; git status -s") == "2"


def test_no_workload_redirects_the_users_push(box, project):
    project.host("git remote add origin ../origin; git config branch.main.remote origin")
    before = project.host("cat .git/config")
    for change in "branch.main.remote ../other", "remote.origin.url ../other", "core.bare true":
        box.sh(f"git config {change}", "--workspace", project.path)
        assert project.host("cat .git/config") == before
