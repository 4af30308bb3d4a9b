"""`AsyncSandbox`."""

import asyncio
import inspect
import os
import threading

import pytest

import shutfast
from shutfast import AsyncSandbox, InvalidRequestError, NotFoundError, Sandbox, TooLargeError


@pytest.mark.parametrize("blocking", ["Sandbox", "Process", "Watch"])
def test_it_has_every_method_of_the_blocking_one(blocking):
    def methods(kind):
        public = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
        return {
            name: callable(each) and str(inspect.signature(each)).replace("Async", "")
            for name, each in public.items()
        }

    assert methods(getattr(shutfast, f"Async{blocking}")) == methods(getattr(shutfast, blocking))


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


def test_a_call_to_a_running_sandbox_starts_no_thread(either, monkeypatch):
    async def main():
        async with AsyncSandbox() as box:
            with monkeypatch.context() as patch:
                patch.delattr(threading.Thread, "start")
                await box.write_file("a", "1")
                runs = [box.run(command=["cat", "a"], on_stdout=len) for _ in range(4)]
                assert [result.stdout for result in await asyncio.gather(*runs)] == ["1"] * 4
                assert await box.read_file("a") == b"1"

    asyncio.run(main())


def test_one_sandbox_serves_two_loops_at_once(meanwhile):
    box = AsyncSandbox()
    meet = "touch $$; until [ $(ls | wc -l) = 2 ]; do sleep 0.05; done"
    runs = [meanwhile(asyncio.run, box.run(meet, language="sh")) for _ in range(2)]
    assert [run.result().ok for run in runs] == [True, True]
    asyncio.run(box.close())


def test_the_blocking_client_works_on_a_loops_thread():
    async def main():
        with Sandbox() as box:
            return box.run("print(42)").stdout

    assert asyncio.run(main()) == "42\n"


def test_cancelling_ends_a_run_whose_connection_a_forked_child_holds(
    either, program, sleeper, meanwhile, scratch
):
    source = f"""
        import asyncio, os, shutfast

        async def until_exists(name):
            while not os.path.exists(name):
                await asyncio.sleep(0.02)

        async def main():
            async with shutfast.AsyncSandbox() as box:
                task = asyncio.create_task(box.run(command={sleeper.argv}))
                await until_exists("started")
                reader, writer = os.pipe()
                if os.fork() == 0:
                    os.close(writer)
                    os.read(reader, 1)
                    os._exit(0)
                task.cancel()
                await until_exists("ended")

        asyncio.run(main())
    """
    caller = meanwhile(program, source)
    sleeper.wait_for(1)
    scratch.file("started")
    sleeper.wait_for(0)
    assert not caller.done()
    scratch.file("ended")
    caller.result()


def test_large_files_go_both_ways_or_are_refused_with_the_reason(either, scratch):
    source = scratch.file("large", os.urandom(1 << 20) * 5)

    async def main():
        async with AsyncSandbox(disk="8M") as box:
            await box.upload(source, "large")
            await box.download("large", scratch.path / "copy")
            with pytest.raises(TooLargeError, match="disk limit"):
                await box.write_file("larger", bytes(50 << 20))
            assert (await box.run("1")).ok

    asyncio.run(main())
    assert (scratch.path / "copy").read_bytes() == source.read_bytes()


def test_a_plain_approver_does_not_block_the_loop():
    async def main():
        loop = asyncio.get_running_loop()

        def approve(_):
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, True), loop).result(10)

        async with AsyncSandbox(gate={"default": "ask"}, approve=approve) as box:
            return await box.run("1")

    assert asyncio.run(main()).ok


def test_the_async_client_imports_nothing_once_code_has_run(either, program):
    printed = program("""
        import asyncio, sys, shutfast

        class Recorder:
            def find_spec(self, name, path, target=None):
                print(name)

        async def main():
            async with shutfast.AsyncSandbox() as box:
                sys.meta_path.insert(0, Recorder())
                await box.run("open('f', 'w'); print(1)", on_stdout=len)
                await box.download("f", "f")
                await box.upload("f", "g")
                task = asyncio.create_task(box.run(command=["sleep", "20"]))
                await asyncio.sleep(0.1)
                task.cancel()
                await asyncio.wait([task])
            del sys.meta_path[0]

        asyncio.run(main())
    """)
    assert printed == ""
