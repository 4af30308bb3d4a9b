"""File watches."""

import asyncio
import gc
import threading

import pytest

from shutfast import AsyncSandbox, FileChange, NotFoundError, Sandbox, _watches
from support.host import wait_until


def test_a_watch_reports_what_changes_after_it_was_made(either):
    with Sandbox() as box:
        box.write_file("src/deep/old", "")
        with box.watch("src") as watch, box.watch("src", recursive=False) as shallow:
            assert watch.read(timeout=0.01) is None
            box.run("rm src/deep/old; mkdir src/new", language="sh")
            assert next(watch) == FileChange(path="deep/old", type="removed")
            assert next(watch) == next(shallow) == FileChange(path="new", type="created")
        assert list(watch) == []
        with pytest.raises(NotFoundError):
            box.watch("missing")


def test_an_async_watch_is_iterated_until_it_is_closed(either):
    async def main():
        async with AsyncSandbox() as box, await box.watch() as watch:
            assert await watch.read(timeout=0.01) is None
            await box.run(command=["mkdir", "a"])
            async for change in watch:
                await watch.close()
                yield change

    async def collect():
        return [change async for change in main()]

    assert asyncio.run(collect()) == [FileChange(path="a", type="created")]


def test_changes_that_nobody_reads_are_bounded(box, monkeypatch):
    monkeypatch.setattr(_watches, "_MAX_UNREAD_CHANGES", 2)
    with box.watch() as watch:
        box.run(command=["mkdir", "a", "b", "c", "d"])
        wait_until(lambda: len(watch._calls._unread.changes) == 3, "the changes have come")
    assert [change.type for change in watch] == ["created", "created", "overflow"]


def test_a_dropped_watch_or_process_leaves_no_thread(box):
    before = set(threading.enumerate())
    held = [box.watch(), box.spawn("print(1, flush=True); input()")]
    held[1].read()
    readers = set(threading.enumerate()) - before
    assert len(readers) == 2
    held.clear()
    gc.collect()
    wait_until(lambda: not any(reader.is_alive() for reader in readers), "the readers have ended")
    assert len(box.processes()) == 1
