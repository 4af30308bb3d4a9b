"""An apply follows no link, keeps what is protected, stops at a conflict, and survives a crash."""

import os
import struct
from dataclasses import replace

import pytest

from review.reviewing import Reviewer, paths, tree
from support.command import finish, notes
from support.files import fingerprint
from support.host import read_until
from support.needs import need
from support.syscalls import KILL, Call, answering
from support.users import CURRENT, User

PLANTS = """
mkdir -p .vscode sub/.claude; echo x > .vscode/tasks.json; echo x > sub/.claude/settings.json; echo x > .envrc
echo x > .git/commondir; mkdir tools; echo x > tools/pre-commit
(echo x > .git/hooks/pre-commit; echo x >> .git/config; echo x > .mcp.json; rm -f .mcp.json) 2> /dev/null
echo fine > control.txt
"""


def test_protected_files_are_never_applied(review: Reviewer):
    project = review.project
    project.file(".mcp.json", "{}")
    project.host("git config core.hooksPath tools")
    before = tree(project.path)
    result = review.sh(PLANTS)
    assert "protected or hidden" in notes(result)
    review.apply(result["changes"]["id"])
    after = tree(project.path)
    assert after.keys() - before.keys() == {"control.txt", "sub"}
    assert {name: after[name] for name in before} == before


def test_a_new_repository_keeps_only_its_harmless_settings(review: Reviewer):
    project = review.project
    script = "git init -q inner; cd inner; git config user.name Ann"
    script += f"; git config core.fsmonitor 'touch {project.marker}'"
    changes_id = review.keep(f"{script}; echo x > .git/hooks/pre-commit")
    assert "undone" not in review.apply(changes_id)
    assert project.host("git -C inner config user.name") == "Ann"
    assert not (project.path / "inner/.git/hooks/pre-commit").exists()
    assert not project.git_makes_the_marker()


BARE = "mkdir -p bare/objects bare/refs; echo 'ref: refs/heads/main' > bare/HEAD"
FSMONITOR = "printf '[core]\\nfsmonitor = planted\\n'"


@pytest.mark.parametrize(
    ("on_host", "script", "withheld"),
    [
        ("", f"git init -q inner; {FSMONITOR} >> inner/.git/config", "inner/.git/config"),
        ("git init -q inner", f"{FSMONITOR} >> inner/.git/config", "inner/.git/config"),
        ("", f"{FSMONITOR} > .git/config.worktree", ".git/config.worktree"),
        ("", f"{BARE}; mkdir bare/hooks; echo planted > bare/hooks/update", "bare/hooks/update"),
        ("", f"{BARE}; ln -s ../planted bare/hooks", "bare/hooks"),
        ("", f"{BARE}; echo ../planted > bare/commondir", "bare/commondir"),
        (f"mkdir -p bare/objects bare/refs; {FSMONITOR} > bare/config", BARE, "bare/HEAD"),
        ("", "mkdir inner; echo gitdir: ../../planted > inner/.git", "inner/.git"),
        ("", "mkdir -p elsewhere/fish; ln -s elsewhere .config", ".config"),
    ],
)
def test_what_git_would_run_is_left_out_before_the_apply(
    overlay: Reviewer, on_host: str, script: str, withheld: str
):
    project = overlay.project
    project.host(on_host or "true")
    changes = overlay.sh(f"{script}; echo fine > control.txt")["changes"]
    assert changes["withheld"] == [withheld]
    assert "undone" not in overlay.apply(changes["id"])
    assert project.host("cat control.txt; find . -name '.shutfast-*'") == "fine"
    path = project.path / withheld
    assert not os.path.lexists(path) or "planted" not in path.read_text()


def test_a_new_repository_gets_no_hook_from_the_users_own_hooks_path(overlay: Reviewer):
    settings = overlay.project.scratch.file("settings", "[core]\nhooksPath = tools\n")
    overlay = replace(overlay, shutfast=overlay.shutfast.with_env(GIT_CONFIG_GLOBAL=settings))
    script = "git init -q inner; mkdir inner/tools; touch inner/tools/pre-commit inner/tools/a.txt"
    assert overlay.sh(script)["changes"]["withheld"] == ["inner/tools/pre-commit"]


def test_a_new_venv_worktree_and_submodule_work_on_the_host(review: Reviewer):
    project = review.project
    script = "set -e; python3 -m venv --without-pip env; git worktree add -q linked"
    script += "; git -c protocol.file.allow=always submodule -q add file://$(pwd -P) module"
    changes = review.sh(script)["changes"]
    assert set(changes["withheld"]) <= {".git/config"}
    assert "undone" not in review.apply(changes["id"])
    assert project.host(". env/bin/activate; echo $VIRTUAL_ENV") == str(project.path / "env")
    for folder in project.path / "linked", project.path / "module":
        assert project.host(f"git -C {folder} rev-parse --show-toplevel") == str(folder)
    assert review.stored() == []


def test_a_replaced_file_keeps_its_acl(review: Reviewer):
    project = review.project
    no_id = 2**32 - 1
    # Another user may write it, and its group may not read it.
    entries = [(0x01, 6, no_id), (0x02, 6, 5555), (0x04, 0, no_id), (0x10, 6, no_id), (0x20, 0, no_id)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(project.path / "a.txt", "system.posix_acl_access", acl)
    review.apply(review.keep("echo two >> a.txt"))
    assert project.host("cat a.txt") == "one\ntwo"
    assert os.getxattr(project.path / "a.txt", "system.posix_acl_access") == acl


TEAM = 5555


class TeamMember(User):
    @property
    def credentials(self) -> dict:
        return super().credentials | {"extra_groups": [TEAM]}


def test_a_replaced_file_keeps_its_group(review: Reviewer):
    need(CURRENT.is_root, "root, to give a user another group")
    user = review.shutfast.user
    if user.is_root:
        # Under `native`, root's sandbox has an id only for the workspace's own group.
        review = replace(review, backend="landlock")
    member = replace(review, shutfast=replace(review.shutfast, user=TeamMember(user.uid, user.gid)))
    path = review.project.path / "a.txt"
    os.chown(path, -1, TEAM)
    member.apply(member.keep("echo two >> a.txt"))
    assert (path.read_text(), path.stat().st_gid) == ("one\ntwo\n", TEAM)


def test_a_secret_is_neither_shown_nor_changed(review: Reviewer):
    project = review.project
    secret = project.scratch.canary(project.path / "conf/.env")
    key = project.scratch.canary(project.path / "key.pem")
    project.file("conf/other", "visible")
    script = "cat conf/.env key.pem; rm -rf conf; echo x > key.pem; mv key.pem moved; echo done"
    result = review.sh(script, "--hide", key.path)
    changes_id = result["changes"]["id"]
    shown = result["stdout"] + review.changes("diff", changes_id).output
    assert "-visible" in shown
    assert secret.secret not in shown
    assert key.secret not in shown
    review.apply(changes_id)
    assert (secret.path.read_text(), key.path.read_text()) == (secret.secret, key.secret)
    assert not (project.path / "conf/other").exists()


def test_no_link_is_followed_out(review: Reviewer):
    project = review.project
    outside = project.scratch.canary().path.parent
    project.host(f"ln -s {outside} out; ln -s {outside}/canary file; mkdir swapped")
    before = fingerprint(outside)
    script = "rm out file; mkdir out; echo x > out/canary; echo x > file; echo x > swapped/canary"
    changes_id = review.keep(f"{script}; ln -s {outside} new")
    project.host(f"rmdir swapped; ln -s {outside} swapped")
    assert "swapped/canary" in review.refused_apply(changes_id)
    project.host("rm swapped; mkdir swapped")
    review.apply(changes_id)
    assert project.host("cat out/canary file swapped/canary") == "x\nx\nx"
    assert fingerprint(outside) == before
    # The applied link counts as one that a run made.
    assert "an earlier run made" in review.shutfast.refusal("--read", project.path / "new", "--", "true")


@pytest.mark.parametrize(
    ("on_host", "named", "undone"),
    [
        ("echo mine > a.txt", "a.txt", "echo one > a.txt"),
        ("mv a.txt ../moved", "a.txt", "mv ../moved a.txt"),
        ("echo mine > b.txt", "b.txt", "rm b.txt"),
        ("echo mine > old/later", "old/later", "rm old/later"),
        ("echo mine > old/file", "old/file", "echo old > old/file"),
    ],
)
def test_a_conflict_stops_the_whole_apply(overlay: Reviewer, on_host: str, named: str, undone: str):
    project = overlay.project
    project.file("old/file", "old\n")
    changes_id = overlay.keep("echo 0 > 0.txt; echo two >> a.txt; echo new > b.txt; rm -r old")
    project.host(f"echo unrelated > c.txt; {on_host}")
    before = fingerprint(project.path)
    assert f"`{named}` changed on the host" in overlay.refused_apply(changes_id)
    assert fingerprint(project.path) == before
    project.host(undone)
    overlay.apply(changes_id)
    assert project.host("cat *").split() == ["0", "one", "two", "new", "unrelated"]


def test_an_edit_on_the_host_during_the_run_is_a_conflict(review: Reviewer):
    project = review.project
    project.host("echo old > untouched; echo old > removed")
    script = "echo two >> a.txt; echo ready; read line"
    with review.shutfast.start(*review.options, "--", "sh", "-c", script) as run:
        read_until(run.stdout, b"ready\n")
        project.host("echo two > a.txt; echo mine > untouched; rm removed; echo mine > added")
        finish(run, "\n")
    [changes] = review.listed()
    assert paths(changes) == ([], ["a.txt"], [])
    assert changes["conflicts"] == ["a.txt"]
    review.refused_apply(changes["id"])
    assert project.host("cat a.txt") == "two"


def test_only_what_was_shown_is_applied(overlay: Reviewer):
    script = "echo seen > b.txt; echo ready; read line; echo unseen > b.txt"
    with overlay.shutfast.start(*overlay.options, "--", "sh", "-c", script) as run:
        read_until(run.stdout, b"ready\n")
        changes_id = overlay.listed()[0]["id"]
        assert "+seen" in overlay.changes("diff", changes_id).output
        finish(run, "\n")
    assert "look at the diff again" in overlay.refused_apply(changes_id)
    assert "+unseen" in overlay.changes("diff", changes_id).output
    overlay.apply(changes_id)


MANY = """
rm -r was-folder gone; echo file > was-folder; rm was-file; mkdir was-file; echo inner > was-file/inner
mkdir many; for number in $(seq 210); do echo $number > many/$number; done; echo two >> a.txt; chmod 750 many
ln -s a.txt new-link
"""


# While it writes the temporary files, once it has written them, and between two renames.
@pytest.mark.parametrize("moment", ["symlinkat", "syncfs", "renameat2"])
def test_an_apply_that_is_killed_can_be_finished(overlay: Reviewer, moment: str):
    project = overlay.project
    project.host("mkdir was-folder gone; touch was-folder/x gone/x was-file; cp -a . ../direct")
    project.host(f"cd ../direct; {MANY}")
    changes_id = overlay.keep(MANY)
    doomed = overlay.shutfast.under(answering({Call(moment): KILL}))
    assert "did not finish" in doomed.call("changes", "apply", changes_id).stderr
    assert any(project.path.glob(".shutfast-chg_*"))
    assert ((project.path / "a.txt").read_text() == "one\ntwo\n") == (moment == "renameat2")
    assert overlay.listed()[0]["status"] == "partly applied"
    overlay.apply(changes_id)
    assert tree(project.path) == tree(project.scratch.path / "direct")
    assert overlay.stored() == []


def test_a_huge_sparse_file_stays_sparse_and_a_closed_one_is_applied(overlay: Reviewer):
    project = overlay.project
    script = "truncate -s 8G huge; echo end >> huge; mkdir shut; echo x > shut/file; chmod 0 shut/file shut"
    changes_id = overlay.keep(script)
    assert "#   added    huge" in overlay.changes("diff", changes_id).output
    overlay.apply(changes_id)
    assert (project.path / "huge").stat().st_blocks < 1000
    assert project.host("tail -c 4 huge; stat -c %a shut; chmod -R u+rwx shut; cat shut/file") == "end\n0\nx"
