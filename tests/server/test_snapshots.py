"""Snapshots, rollback and forks: on `native`, which mounts overlays, and on `landlock`, which copies."""

import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import pytest

from support import random_tree
from support.command import printed
from support.host import wait_until
from support.server import one_user

METHODS = {"overlay": 'backend = "native"\n', "copy": 'backend = "landlock"\n'}
both_methods = pytest.mark.parametrize("method", METHODS)
RANDOM_TREE = Path(random_tree.__file__).read_text()
SEEDS = os.environ.get("SHUTFAST_TEST_SEEDS", "1").split(",")


def tree(box, seed=0, edits=0):
    return json.loads(printed(box.run(command=["python3", "-ISc", RANDOM_TREE, str(seed), str(edits)])))


def layers(server):
    return sorted((server.state / "layers").glob("layer_*"))


def workspaces(server):
    return sorted(path.name for path in (server.state / "workspaces").iterdir())


def delete_everything(api):
    for sandbox in api.sandbox_ids():
        api.attach(sandbox).call("DELETE").ok(204)
    for snapshot in api.get("/v1/snapshots").ok()["snapshots"]:
        api.delete(f"/v1/snapshots/{snapshot['id']}").ok(204)


@both_methods
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rollback_gives_the_tree_before_random_edits(own_server, method, seed):
    api = own_server.start(METHODS[method]).client()
    chance = random.Random(seed)
    box = api.sandbox()
    tree(box, seed, 80)
    taken = {}
    for step in range(20):
        expected = tree(box, f"{seed}-{step}", chance.choice([1, 4, 15]))
        taken[box.snapshot()["id"]] = expected
        if step % 5 == 4:
            tree(box, f"{seed}-{step}-lost", 10)
            snapshot = chance.choice(list(taken)[-2:])
            assert box.rollback(snapshot).ok()["restored_by"] == method
            assert tree(box) == taken[snapshot]
    for snapshot in chance.sample(list(taken), len(taken)):
        box.rollback(snapshot).ok()
        api.delete(f"/v1/snapshots/{snapshot}").ok(204)
        assert tree(box) == taken[snapshot]
    delete_everything(api)
    wait_until(lambda: not layers(own_server), "the layers are collected")
    wait_until(lambda: not workspaces(own_server), "the workspaces have gone")


def test_a_snapshot_keeps_processes_and_a_rollback_ends_them(server, api, box):
    box.python("kept = 42; open('file', 'w').write('then')")
    snapshot = box.snapshot()
    assert snapshot["format"] == "layers"
    after = box.python("print(kept); open('file', 'w').write('now'); open('new', 'w').close()")
    assert (after["stdout"], after["state_lost"]) == ("42\n", False)
    run = box.start("sleep 60")
    box.rollback(snapshot["id"]).ok()
    assert api.wait(run)["outcome"] == "cancelled"
    assert "NameError" in box.python("kept")["stderr"]
    assert (box.names(), box.get("file").content) == (["file"], b"then")
    assert {"sandbox": box.id, "snapshot": snapshot["id"]} in server.details("sandbox_rolled_back")


@one_user
def test_a_snapshot_stores_only_what_changed_and_long_chains_are_merged(own_server):
    api = own_server.start("tenants.acme.snapshots = 2").client("acme")
    box = api.sandbox()
    printed(box.sh("mkdir d; echo kept > d/unchanged; echo 0 > d/gone-0; sleep 0.05"))
    snapshot = box.snapshot()["id"]
    for step in range(1, 40):
        printed(box.sh(f"mv d/gone-{step - 1} d/gone-{step}"))
        earlier, snapshot = snapshot, box.snapshot()["id"]
        if step == 3:
            assert len(own_server.holds("unchanged")) == 2
        api.delete(f"/v1/snapshots/{earlier}").ok(204)
    wait_until(lambda: len(layers(own_server)) <= 16, "the merged layers are collected")
    assert printed(api.sandbox(snapshot=snapshot).sh("ls -A d")).split() == ["gone-39", "unchanged"]


@pytest.mark.parametrize("is_overlay", [False, True])
def test_a_write_through_an_old_mapping_is_in_the_next_snapshot(api, box, is_overlay):
    if is_overlay:
        (box,) = box.fork(1)
    box.python("""
        import mmap, os, time
        file = os.open("mapped", os.O_RDWR | os.O_CREAT)
        os.ftruncate(file, 3)
        mapping = mmap.mmap(file, 3)
        os.close(file)
        mapping[:] = b"one"
        time.sleep(0.05)
    """)
    box.snapshot()
    box.python("mapping[:] = b'two'")
    assert api.sandbox(snapshot=box.snapshot()["id"]).get("mapped").content == b"two"


def test_locked_files_and_forged_marks_are_saved_as_they_are(api, box):
    printed(box.sh("mkdir d; echo 1 > d/old; echo 2 > locked; chmod 0 locked; sleep 0.05"))
    box.snapshot()
    printed(
        box.python("import os; os.setxattr('d', 'user.overlay.opaque', b'y'); open('d/new', 'w').close()")
    )
    (fork,) = box.fork(1)
    assert printed(fork.sh("ls d; stat -c %a locked; chmod 0 .")).split() == ["new", "old", "0"]
    assert printed(fork.sh("chmod 600 locked; cat locked")) == "2"


def test_a_tree_that_is_changing_can_be_saved(api, box):
    printed(box.sh("echo kept > steady"))
    churn = "while :; do mkdir -p a/b; echo 1 > a/b/f; mv a c; rm -r c; echo 2 > a; rm a; done"
    run = box.start(churn)
    for _ in range(8):
        box.snapshot()
    api.cancel(run)
    expected = tree(box)
    assert tree(api.sandbox(snapshot=box.snapshot()["id"])) == expected


@both_methods
def test_forks_are_independent_and_outlive_the_original(own_server, method):
    api = own_server.start(METHODS[method]).client()
    box = api.sandbox(limits={"pids": 50})
    box.python("variable = 1; open('file', 'w').write('shared ')")
    made = box.call("POST", "/fork", {"count": 3}).ok(201)["sandboxes"]
    assert {(each["restored_by"], each["limits"]["pids"]) for each in made} == {(method, 50)}
    first, second, unused = (api.attach(each["id"]) for each in made)
    result = first.python("print('variable' in dir()); _ = open('file', 'a').write('first')")
    assert (result["stdout"], result["state_lost"]) == ("False\n", False)
    printed(second.sh("rm file; touch other"))
    assert printed(box.python("print(variable, open('file').read())")) == "1 shared"
    box.call("DELETE").ok(204)
    assert api.get("/v1/snapshots").ok()["snapshots"] == []
    own_server.restart(number=signal.SIGKILL)
    first, second, unused = (own_server.again(api).attach(each.id) for each in (first, second, unused))
    assert first.get("file").content == b"shared first"
    assert second.names() == ["other"]
    assert unused.get("file").content == b"shared "
    assert [each.get("forked_from") for each in own_server.details("sandbox_created")] == [
        None,
        *[box.id] * 3,
    ]


@one_user
def test_deleting_forks_does_not_make_the_next_ones_copy_everything(own_server):
    api = own_server.start().client()
    box = api.sandbox()
    printed(box.sh("echo kept > unchanged; sleep 0.05"))
    box.fork(1)[0].call("DELETE").ok(204)
    first = layers(own_server)
    # Deleting a snapshot collects at once.
    api.delete(f"/v1/snapshots/{api.sandbox().snapshot()['id']}").ok(204)
    box.fork(1)
    assert set(first) < set(layers(own_server))
    assert len(own_server.holds("unchanged")) == 2


@one_user
def test_a_fork_has_its_profiles_preloaded_python(own_server):
    box = own_server.start('python.preload = ["decimal"]').client().sandbox()
    box.put("file", b"kept").ok()
    (fork,) = box.fork(1)
    show = "import sys; print('decimal' in sys.modules, open('file').read())"
    assert printed(fork.python(show)) == printed(box.python(show)) == "True kept"


@one_user
def test_forks_meet_the_quota_all_or_none(own_server):
    api = own_server.start("tenants.acme.sandboxes = 3").client("acme")
    box = api.sandbox()
    box.call("POST", "/fork", {"count": 3}).refusal("quota_exceeded")
    for count in 0, -1, 1001, "2":
        box.call("POST", "/fork", {"count": count}).refusal("invalid_request")
    assert api.sandbox_ids() == [box.id]
    assert len(box.fork(2)) == 2


def test_no_tenant_can_roll_back_to_anothers_snapshot(api, stranger, box):
    box.put("secret", b"ours").ok()
    snapshot = box.snapshot()["id"]
    theirs = stranger.sandbox()
    theirs.python("kept = 1")
    theirs.rollback(snapshot).refusal("not_found")
    assert (theirs.names(), printed(theirs.python("print(kept)"))) == ([], "1")
    other = api.sandbox()
    other.rollback(snapshot).ok()
    assert other.names() == ["secret"]


@one_user
def test_a_host_workspace_is_never_rolled_back_or_forked(own_server, workspace, scratch):
    box = own_server.start(f'filesystem.workspace = "{workspace}"').client().sandbox()
    snapshot = box.snapshot()
    assert snapshot["format"] == "archive"
    notes = scratch.file(workspace / "notes", "kept")
    box.rollback(snapshot["id"]).refusal("invalid_request")
    box.call("POST", "/fork").refusal("invalid_request")
    assert notes.read_text() == "kept"


def test_a_snapshots_files_count_toward_the_disk_limit_until_they_are_deleted(api):
    box = api.sandbox(limits={"disk": "16M"})
    write = "head -c 10M /dev/zero > {}".format
    printed(box.sh(f"mkdir d; {write('d/first')}"))
    snapshot = box.snapshot()["id"]
    box.rollback(snapshot).ok()
    box.put("second", bytes(10 << 20)).refusal("too_large")
    printed(box.sh("rm -r d"))
    printed(box.sh(write("second")))
    assert 10 << 20 <= box.snapshot()["size"] < 11 << 20
    api.sandbox(limits={"disk": "8M"}).rollback(snapshot).refusal("too_large")


@one_user
def test_a_deletion_is_saved_and_counted_once(api, box):
    printed(box.sh("seq 50 | xargs touch"))
    (fork,) = box.fork(1)
    printed(fork.sh("seq 40 | xargs rm"))
    for left in range(9, 5, -1):
        printed(fork.sh(f"rm {41 + left}"))
        assert fork.snapshot()["size"] == left * 4096


def test_files_that_keep_changing_their_kind_can_be_saved(api, box):
    printed(box.sh("touch a b c; ln -s a link"))
    (fork,) = box.fork(1)
    churn = """python3 -c 'if True:
        import os
        while True:
            for name in "abc":
                os.remove(name)
                open("new", "w").close()
                os.rename("new", name)
            os.symlink("a", "new")
            os.rename("new", "link")
            open("new", "w").close()
            os.rename("new", "link")
    '"""
    run = fork.start(churn)
    for _ in range(25):
        snapshot = fork.snapshot()["id"]
        api.delete(f"/v1/snapshots/{snapshot}").ok(204)
    api.cancel(run)
    assert api.wait(run)["outcome"] == "cancelled"


@one_user
def test_what_no_snapshot_shows_any_more_is_bounded(own_server):
    api = own_server.start().client()
    box = api.sandbox(limits={"disk": "4M"})
    snapshot = box.snapshot()["id"]
    for step in range(8):
        printed(box.sh(f"rm -f big*; head -c 3M /dev/zero > big{step}"))
        earlier, snapshot = snapshot, box.snapshot()["id"]
        api.delete(f"/v1/snapshots/{earlier}").ok(204)
        # Three times the limit holds four, and the sandbox has one.
        wait_until(lambda: len(own_server.holds("big*")) <= 5, "what is hidden is removed")


@one_user
def test_an_archive_of_schema_1_can_be_rolled_back_to(server, api, box):
    box.put("file", b"then").ok()
    snapshot, archive = server.archive_snapshot(box)
    printed(box.sh("mv file other"))
    assert box.rollback(snapshot).ok()["restored_by"] == "copy"
    api.delete(f"/v1/snapshots/{snapshot}").ok(204)
    assert (box.names(), box.get("file").content) == (["file"], b"then")
    box.call("DELETE").ok(204)
    wait_until(lambda: not archive.exists(), "the archive is collected")


def test_an_exact_archive_writes_only_in_an_empty_folder(api, box):
    printed(box.sh("echo 1 > inside"))
    archive = box.call("GET", "/archive", exact="true").body
    box.call("PUT", "/archive", archive).refusal("invalid_request")
    other = api.sandbox()
    printed(other.sh("mkdir d"))
    for damaged in archive.replace(b"inside", b"../out"), archive[:20]:
        assert "not a whole" in other.call("PUT", "/archive", damaged, path="d").refusal("invalid_request")
    other.call("PUT", "/archive", archive, path="d").ok(204)
    assert printed(other.sh("find .")).split() == [".", "./d", "./d/inside"]


def test_a_sandbox_keeps_its_changes_when_overlays_are_taken_away(own_server):
    api = own_server.start(METHODS["overlay"]).client()
    box = api.sandbox()
    tree(box, "before", 60)
    (fork,) = box.fork(1)
    expected = tree(fork, "after", 30)
    own_server.restart(METHODS["copy"])
    assert own_server.again(api).attach(fork.id).names()
    wait_until(lambda: not own_server.holds("upper"), "the upper layer has gone")
    # Only here can a workload read attributes.
    own_server.restart(METHODS["overlay"])
    assert tree(own_server.again(api).attach(fork.id)) == expected


def copy_state(server, original, user, script):
    """The script copies `original`, which is its $0, to the state folder's place, which is its $1."""
    subprocess.run(["sh", "-ec", script, original, server.state], check=True, user=user.uid)


def test_a_copy_of_the_state_folder_has_the_snapshots(own_server, scratch, user):
    api = own_server.start("").client()
    box = api.sandbox()
    printed(box.sh("mkdir d e; touch d/old gone e/gone"))
    (fork,) = box.fork(1)
    printed(fork.sh("rm -r d gone e/gone; mkdir d; touch d/new; chmod 555 e"))
    snapshot = fork.snapshot()["id"]
    scripts = [
        'cp -a "$0" "$1"',
        'mkdir -m 700 "$1"; tar -C "$0" -c . | tar -C "$1" -xp',
        # As rsync copies for an ordinary user.
        'mkdir -m 700 "$1"; cd "$0"; find . ! -type c | tar -c --xattrs --no-recursion -T - '
        '| tar -C "$1" -xp --xattrs',
    ]
    for number, script in enumerate(scripts):
        own_server.stop()
        copy_state(own_server, own_server.state.rename(scratch.path / f"original-{number}"), user, script)
        api = own_server.start().again(api)
        for restored in api.attach(fork.id), api.sandbox(snapshot=snapshot):
            found = printed(restored.sh("find . | sort; stat -c %a e"))
            assert found.split() == [".", "./d", "./d/new", "./e", "555"], script


@one_user
def test_after_a_crash_a_copy_needs_its_attributes(own_server, scratch, user):
    api = own_server.start("").client()
    box = api.sandbox()
    printed(box.sh("mkdir d; touch d/old"))
    (fork,) = box.fork(1)
    # The list that this stop makes must not be taken for the later files.
    own_server.restart()
    printed(own_server.again(api).attach(fork.id).sh("rm -r d; mkdir d"))
    own_server.stop(signal.SIGKILL)
    original = own_server.state.rename(scratch.path / "original")
    copy_state(own_server, original, user, 'cp -a --no-preserve=xattr "$0" "$1"')
    assert "cp -a" in own_server.refusal()
    own_server.state.rename(scratch.path / "spoilt")
    copy_state(own_server, original, user, 'cp -a "$0" "$1"')
    assert printed(own_server.start().again(api).attach(fork.id).sh("find .")).split() == [".", "./d"]


@both_methods
def test_a_crash_at_any_moment_loses_no_snapshot_and_leaves_no_layer(own_server, method):
    api = own_server.start(METHODS[method] + "tenants.acme.snapshots = 1000").client("acme")
    box = api.sandbox()
    printed(box.sh("mkdir d; cd d; seq 100 | xargs touch"))
    whole = "[ $(ls d | wc -l) = 100 ] && cat step"
    box.put("step", b"0").ok()
    taken = [(box.snapshot()["id"], "0")]

    def work(box):
        with suppress(OSError, HTTPException):
            while True:
                step = str(len(taken))
                box.put("step", step.encode()).ok()
                taken.append((box.snapshot()["id"], step))
                box.fork(1)[0].names()
                box.rollback(taken[-2][0]).ok()

    chance = random.Random(method)
    for _ in range(4):
        with ThreadPoolExecutor(1) as threads:
            working = threads.submit(work, box)
            time.sleep(chance.uniform(0, 0.3))
            own_server.stop(signal.SIGKILL)
            working.result()
        api = own_server.start().again(api)
        box = api.attach(box.id)
        for sandbox in api.sandbox_ids():
            assert printed(api.attach(sandbox).sh(whole)).isdigit()
            if sandbox != box.id:
                api.attach(sandbox).call("DELETE").ok(204)
        snapshot, step = taken[-1]
        box.rollback(snapshot).ok()
        assert printed(box.sh(whole)) == step
    delete_everything(api)
    wait_until(lambda: not layers(own_server), "the layers are collected")
    wait_until(lambda: not workspaces(own_server), "the workspaces have gone")
