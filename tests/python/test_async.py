"""`AsyncSandbox`."""

import asyncio
import inspect
import threading

import pytest

from shutfast import AsyncSandbox, InvalidRequestError, NotFoundError, Sandbox


def test_it_has_every_method_of_the_blocking_one():
    def methods(kind):
        public = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
        return {name: callable(each) and inspect.signature(each) for name, each in public.items()}

    assert methods(AsyncSandbox) == methods(Sandbox)


def test_runs_and_files(either, scratch):
    async def main():
        async with AsyncSandbox() as box:
            assert (box.id[:4], box.enforcement["isolation"]) == ("sbx_", "full")
            await box.write_file("a", "1")
            await box.upload(scratch.file("local", "2"), "b")
            assert (await box.run("cat a b > c", language="sh")).ok
            await box.download("c", scratch.path / "copy")
            await box.delete_file("a")
            assert [entry.name for entry in await box.list_files()] == ["b", "c"]
            with pytest.raises(NotFoundError):
                await box.read_file("a")

    asyncio.run(main())
    assert (scratch.path / "copy").read_text() == "12"


def test_more_runs_go_at_once_than_a_thread_pool_holds():
    count = 70
    meet = f"touch $$; until [ $(ls | wc -l) = {count} ]; do sleep 0.5; done"

    async def main():
        async with AsyncSandbox(pids=1000) as box:
            return await asyncio.gather(*(box.run(meet, language="sh") for _ in range(count)))

    assert [result.outcome for result in asyncio.run(main())] == ["exited"] * count


@pytest.mark.parametrize("streaming", [{}, {"on_stdout": print}], ids=["plain", "streaming"])
def test_cancelling_a_task_ends_its_run_and_spares_the_sandbox(either, sleeper, streaming):
    async def main():
        async with AsyncSandbox() as box:
            await box.run("x = 42")
            task = asyncio.create_task(box.run(command=sleeper.argv, **streaming))
            await asyncio.to_thread(sleeper.wait_for, 1)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(sleeper.wait_for, 0)
            assert (await box.run("print(x)")).stdout == "42\n"

    asyncio.run(main())


def test_callbacks_run_on_the_loop_and_may_use_the_sandbox():
    async def main():
        threads = set()
        async with AsyncSandbox() as box:

            async def answer(_):
                await box.write_file("seen", "")

            script = "echo first; until [ -e seen ]; do sleep 0.01; done; echo last >&2"
            result = await box.run(
                script,
                language="sh",
                on_stdout=answer,
                on_stderr=lambda _: threads.add(threading.current_thread()),
            )
        assert (result.ok, threads) == (True, {threading.current_thread()})

    asyncio.run(main())


def test_one_sandbox_serves_one_loop_after_another():
    box = AsyncSandbox()
    with pytest.raises(InvalidRequestError, match="start"):
        _ = box.id
    asyncio.run(box.run("x = 42"))
    assert asyncio.run(box.run("print(x)")).stdout == "42\n"
    asyncio.run(box.close())
