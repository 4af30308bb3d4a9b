"""The host's folder is untouched until the changes are applied, and no change is lost."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from review.reviewing import Reviewer, paths
from support.command import Shutfast, finish, notes, printed
from support.files import Scratch, fingerprint
from support.host import descendants, is_alive, read_until, status, wait_until
from support.needs import need
from support.projects import Project
from support.syscalls import without_namespace
from support.users import CURRENT

EDITS = "echo two >> a.txt; echo new > b.txt; rm gone.txt; mkdir empty"


def test_the_folder_is_untouched_until_the_changes_are_applied(review: Reviewer):
    project = review.project
    project.file("gone.txt", "old")
    project.file(".env", "KEY=secret")
    before = fingerprint(project.path)
    result = review.sh(f"{EDITS}; cat {project.path}/a.txt; echo x > .envrc")
    changes = result["changes"]
    assert printed(result) == "one\ntwo"
    assert paths(changes) == (["b.txt", "empty/"], ["a.txt"], ["gone.txt"])
    assert f"shutfast changes diff {changes['id']}" in notes(result)
    assert ("was copied" in notes(result)) == (review.backend == "landlock")
    assert [each["id"] for each in review.listed()] == [changes["id"]]
    assert fingerprint(project.path) == before

    review.apply(changes["id"])
    assert project.host("cat a.txt b.txt; echo $(ls -A)") == "one\ntwo\nnew\n.env .git a.txt b.txt empty"
    assert {path.lstat().st_uid for path in project.path.rglob("*")} == {project.scratch.owner.uid}
    assert review.stored() == []


def test_discarded_changes_leave_nothing(review: Reviewer):
    before = fingerprint(review.project.path)
    changes_id = review.keep("rm a.txt; mkdir -p x/y; chmod 500 x/y x")
    assert review.changes("discard", changes_id).status == 0
    assert fingerprint(review.project.path) == before
    assert review.stored() == []
    assert "no set of changes" in review.refused_apply(changes_id)


def test_touching_and_looking_are_no_change(review: Reviewer):
    changes = review.sh("touch a.txt; cp a.txt b; mv b a.txt; chmod 644 a.txt; git status; git diff")[
        "changes"
    ]
    assert (changes["id"], *paths(changes)) == (None, [], [], [])
    assert review.stored() == []


def test_a_killed_shutfast_keeps_the_changes(review: Reviewer):
    with review.shutfast.start(
        *review.options, "--", "sh", "-c", "echo new > b.txt; echo ready; sleep 60"
    ) as run:
        read_until(run.stdout, b"ready\n")
        [running] = review.listed()
        assert running["status"] == "in use"
        assert "still working" in review.changes("discard", running["id"]).stderr
        run.send_signal(signal.SIGKILL)
    wait_until(lambda: review.listed()[0]["status"] == "waiting", "the changes are free")
    assert not (review.project.path / "b.txt").exists()
    review.apply(running["id"])
    assert review.project.host("cat b.txt") == "new"


def test_a_killed_runs_undo_puts_nothing_back_in_a_copy_that_is_being_removed(
    shutfast: Shutfast, project: Project
):
    review = Reviewer(shutfast, project, "landlock")
    project.host("for n in $(seq 40); do mkdir $n; (cd $n; touch .envrc $(seq 100)); done")
    with shutfast.start(*review.options, "--", "sh", "-c", "touch new; pwd -P; read never") as run:
        copy = Path(read_until(run.stdout, b"\n").decode().strip())
        [watchdog] = [pid for pid in descendants(run.pid) if status(pid).get("Name") == "undo-watchdog"]
        os.kill(watchdog, signal.SIGSTOP)
    with ExitStack() as stack:
        try:
            wait_until(lambda: review.listed()[0]["status"] == "waiting", "the changes are free")
            protected = list(copy.glob("*/.envrc"))
            assert len(protected) == 40
            discard = stack.enter_context(shutfast.spawn("changes", "discard", review.listed()[0]["id"]))
            wait_until(lambda: not all(map(Path.exists, protected)), "the removal has begun")
        finally:
            os.kill(watchdog, signal.SIGCONT)
        assert finish(discard).status == 0
    wait_until(lambda: not is_alive(watchdog), "the undo is over")
    assert (review.stored(), copy.exists()) == ([], False)


def test_the_disk_limit_holds_and_the_changes_are_kept(review: Reviewer):
    script = "echo new > b.txt; head -c 40M /dev/zero > big; sleep 60"
    result = review.shutfast.sh(script, *review.options, "--disk", "8M")
    assert result["outcome"] == "out_of_disk"
    assert "b.txt" in result["changes"]["added"]


def test_a_commit_applies_to_a_sound_repository(review: Reviewer):
    project = review.project
    project.host("echo KEY=secret > .env; git add .env; git commit -qm secret")
    changes_id = review.keep("git switch -qc work; echo two >> a.txt; git commit -qam inside; git gc -q")
    # An editor's git rewrites the index, which is no conflict.
    assert project.host("touch -d yesterday a.txt; git status --short; git log -1 --format=%s") == "secret"
    review.apply(changes_id)
    assert project.host("git fsck --strict && git status --short && git log -1 --format=%s") == "inside"
    assert project.host("git show HEAD:.env") == "KEY=secret"


def test_a_worktrees_repository_is_under_review_too(review: Reviewer):
    main = review.project
    main.host("git worktree add -q ../linked")
    linked = Reviewer(review.shutfast, Project(main.scratch, main.scratch.path / "linked"), review.backend)
    before = fingerprint(main.path)
    changes_id = linked.keep(f"echo two >> {linked.project.path}/a.txt; git commit -qam inside")
    assert fingerprint(main.path) == before
    linked.apply(changes_id)
    assert main.host("git fsck --strict && git log -1 --format=%s linked") == "inside"
    assert linked.project.host("git status --short; git worktree prune -n -v; cat a.txt") == "one\ntwo"


def test_a_write_grant_in_the_workspace_is_held_back_and_one_beside_it_is_not(review: Reviewer):
    project = review.project
    settings = project.file(".vscode/settings.json", "{}")
    beside = project.scratch.folder("beside")
    script = f"echo 1 > {settings}; echo 2 > {beside}/out"
    result = review.sh(script, "--write", settings.parent, "--write", beside)
    assert (settings.read_text(), (beside / "out").read_text()) == ("{}", "2\n")
    assert "reaches the host at once" in notes(result)
    review.apply(result["changes"]["id"])
    assert settings.read_text() == "1\n"


def test_what_would_get_round_a_review_is_refused(shutfast: Shutfast, scratch: Scratch):
    inner = scratch.folder("outer/inner")
    reviewed = shutfast.with_options("--review")
    assert "--workspace" in reviewed.refusal("--", "true")
    assert "no review" in reviewed.refusal("--workspace", inner, "--write", inner.parent, "--", "true")
    on_host = "--backend", "host", "--unsafe-host"
    assert "cannot keep code" in reviewed.refusal("--workspace", inner, *on_host, "--", "true")
    assert "XDG_STATE_HOME" in reviewed.refusal("--workspace", shutfast.env["HOME"], "--", "true")
    assert reviewed.result("--workspace", inner, "--", "true")["exit_code"] == 0


def test_no_sandbox_sees_the_stored_changes(overlay: Reviewer):
    overlay.keep("echo new > b.txt")
    home = overlay.shutfast.env["HOME"]
    overlay.project.scratch.file(f"{home}/.local/state/other")
    seen = overlay.shutfast.sh(f"cd {home}/.local/state; find . -mindepth 1 | sort", "--read", home)
    assert printed(seen).split() == ["./other", "./shutfast-changes"]


@pytest.mark.parametrize("name", ["shared", "shared/file"])
def test_a_file_of_another_group_can_be_changed(overlay: Reviewer, name: str):
    need(CURRENT.is_root, "root, to give a file away")
    if overlay.shutfast.user.is_root:
        pytest.skip("root's sandbox cannot change such a file with no review either")
    file = overlay.project.file("shared/file", "old\n")
    os.chown(overlay.project.path / name, -1, 54999)
    overlay.apply(overlay.keep("echo new >> shared/file"))
    assert file.read_text() == "old\nnew\n"


def test_a_host_with_no_namespaces_reviews_a_copy(shutfast: Shutfast, project: Project):
    review = Reviewer(shutfast.under(without_namespace("mount")), project, "auto")
    changes = review.sh("echo two >> a.txt; git commit -qam inside")["changes"]
    assert "the workspace was copied" in changes["copied"]
    review.apply(changes["id"])
    assert project.host("git fsck --strict && git status --short && cat a.txt") == "one\ntwo"
