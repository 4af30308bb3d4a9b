"""`review=True`. tests/review has the rules of a review itself."""

import asyncio
import subprocess
from pathlib import Path

import pytest

import shutfast
from review.reviewing import tree
from review.test_random_edits import edits
from shutfast import AsyncSandbox, ConflictError, InvalidRequestError, Sandbox
from support.files import Scratch
from support.host import wait_until
from support.users import USERS


@pytest.fixture
def folder(scratch: Scratch, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("XDG_STATE_HOME", str(scratch.folder("state")))
    return scratch.given_to(USERS[-1]).file("project/a.txt", "one\n").parent


def names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_work_goes_on_after_an_apply(folder: Path, backend: str):
    with Sandbox(workspace=folder, review=True, backend=backend) as box:
        box.run("kept = 42; open('a.txt', 'a').write('two\\n')")
        box.write_file("new/b.txt", "new\n")
        assert (box.changes()["added"], box.changes()["modified"]) == (["new/b.txt"], ["a.txt"])
        assert "+two\n" in box.diff()
        assert names(folder) == ["a.txt"]
        box.apply()
        assert (folder / "a.txt").read_text() == "one\ntwo\n"
        assert box.diff() == ""

        assert box.run("import os; os.rename('new', 'moved'); print(kept)").stdout == "42\n"
        (folder / "a.txt").write_text("the host's\n")
        applied = box.apply()
        assert (applied["added"], applied["modified"], applied["deleted"]) == (
            ["moved/b.txt"],
            [],
            ["new/b.txt"],
        )
        assert names(folder) == ["a.txt", "moved", "moved/b.txt"]

        box.write_file("a.txt", "the sandbox's\n")
        with pytest.raises(ConflictError, match="changed on the host"):
            box.apply()
        box.discard()
        assert box.read_file("a.txt") == b"the host's\n"
    assert list(folder.parent.glob("state/shutfast-changes/*")) == []


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_each_of_several_applies_gives_the_tree_that_direct_edits_give(folder: Path, backend: str):
    direct = Scratch(folder.parent, USERS[-1]).file("direct/a.txt", "one\n").parent
    listing = "(find . -printf '%p %M\\n'; find . -type f -exec cksum {} +) | LC_ALL=C sort | cksum"
    with Sandbox(workspace=folder, review=True, backend=backend) as box:
        for seed in range(6):
            command = ["sh", "-c", f"{edits(seed, 30)} && {listing}"]
            expected = subprocess.check_output(command, cwd=direct, **USERS[-1].credentials)
            assert box.run(command=command).stdout == expected.decode()
            box.apply()
            assert tree(folder) == tree(direct)


def test_an_applied_file_that_is_then_deleted_stays_gone_after_a_restart(folder: Path):
    with Sandbox(workspace=folder, review=True) as box:
        box.run(command=["sh", "-c", "mkdir new; touch new/gone new/kept"])
        box.apply()
        box.delete_file("new/gone")
        # A new secret needs a new sandbox to hide it.
        (folder / ".env").write_text("KEY=secret")
        listing = box.run(command=["ls", "new"])
        assert (listing.state_lost, listing.stdout) == (True, "kept\n")
        assert box.apply()["deleted"] == ["new/gone"]


def test_what_a_process_changes_after_the_diff_is_not_applied(folder: Path):
    signals = Scratch(folder.parent, USERS[-1]).folder("signals")
    later = f"while [ ! -e {signals}/go ]; do sleep 0.02; done; echo unseen > a.txt; touch {signals}/done"
    with Sandbox(workspace=folder, review=True, write=[signals]) as box:
        box.run(command=["sh", "-c", f"echo seen > a.txt; setsid sh -c '{later}' > /dev/null 2>&1 &"])
        assert "+seen" in box.diff()
        (signals / "go").touch()
        wait_until((signals / "done").exists, "the process has written")
        with pytest.raises(ConflictError, match="diff again"):
            box.apply()
        assert "+unseen" in box.diff()
        box.apply()
    assert (folder / "a.txt").read_text() == "unseen\n"


def test_an_async_sandbox_reviews_too(folder: Path):
    async def main():
        async with AsyncSandbox(workspace=folder, review=True) as box:
            await box.delete_file("a.txt")
            assert (await box.changes())["deleted"] == ["a.txt"]
            await box.discard()
            await box.write_file("b.txt", "new\n")
            assert "+new" in await box.diff()
            await box.apply()

    asyncio.run(main())
    assert names(folder) == ["a.txt", "b.txt"]


@pytest.mark.parametrize("stateful", [False, True])
def test_one_run_keeps_its_changes(folder: Path, stateful: bool):
    result = shutfast.run("open('b.txt', 'w').write('new')", workspace=folder, review=True, stateful=stateful)
    assert result.changes["added"] == ["b.txt"]
    assert "+new" in shutfast.changes.diff(result.changes["id"])
    assert names(folder) == ["a.txt"]
    shutfast.changes.apply(result.changes["id"])
    assert names(folder) == ["a.txt", "b.txt"]


def test_a_review_needs_a_workspace_and_the_option(box: Sandbox):
    with pytest.raises(InvalidRequestError, match="review=True"):
        box.apply()
    with pytest.raises(InvalidRequestError, match="workspace="):
        shutfast.run("", review=True)
