"""`snapshot`, `rollback` and `fork`."""

import asyncio

import pytest

import shutfast
from shutfast import AsyncSandbox, InvalidRequestError, NotFoundError, Sandbox


def test_snapshot_rollback_and_fork(either):
    with Sandbox() as box:
        box.write_file("file", "then")
        snapshot = box.snapshot()
        box.write_file("file", "now")
        first, second = box.fork(2)
        box.rollback(snapshot)
        first.write_file("file", "first")
        assert [each.read_file("file") for each in (box, first, second)] == [b"then", b"first", b"now"]
        first.close()
        second.close()
    with Sandbox(snapshot=snapshot) as later:
        assert later.read_file("file") == b"then"
        later.delete_snapshot(snapshot)
        with pytest.raises(NotFoundError):
            later.rollback(snapshot)


def test_the_same_awaited(either):
    async def main():
        async with AsyncSandbox() as box:
            snapshot = await box.snapshot()
            await box.write_file("file", "now")
            (fork,) = await box.fork()
            await box.rollback(snapshot)
            async with fork:
                assert (await box.list_files(), await fork.read_file("file")) == ([], b"now")
            await box.delete_snapshot(snapshot)

    asyncio.run(main())


def test_a_private_snapshot_brings_its_options():
    with Sandbox(pids=77) as box:
        box.write_file("file", "kept")
        snapshot = box.snapshot()
    with pytest.raises(InvalidRequestError, match="other options"):
        Sandbox(snapshot=snapshot, pids=78).start()
    with pytest.raises(InvalidRequestError, match="fresh run"):
        shutfast.run("pass", snapshot=snapshot)
    with Sandbox(snapshot=snapshot) as later:
        assert later.read_file("file") == b"kept"
        later.delete_snapshot(snapshot)
