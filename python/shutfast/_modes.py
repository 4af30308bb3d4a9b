"""The two ways to wait: by blocking the thread, or on an asyncio event loop.

Each operation is written once, as a coroutine that takes a mode. In the `BLOCKING` mode such a coroutine
never suspends, so `run_blocking` completes it without an event loop.

asyncio is imported inside functions, because it would double the time of `import shutfast`.
"""

from __future__ import annotations

import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from shutfast._errors import InvalidRequestError

T = TypeVar("T")

# How long a cancelled task waits for its thread. The thread carries on if it needs more.
_CANCEL_TIMEOUT = 2

_background_tasks: set[object] = set()


class BlockingMode:
    is_async = False

    def using(self, end_call: Callable[[], object]) -> AbstractContextManager[None]:
        """Surrounds a call, which `end_call` would end from any thread."""
        return nullcontext()

    async def file_io(self, function: Callable[[], T]) -> T:
        return function()

    async def uninterrupted(self, function: Callable[[], T]) -> T:
        return function()

    async def call_back(self, name: str, callback: Callable[[Any], Any], argument: object) -> Any:
        answer = callback(argument)
        if inspect.isawaitable(answer):
            if inspect.iscoroutine(answer):
                answer.close()
            raise InvalidRequestError(f"`{name}` is async", "give a plain function, or use AsyncSandbox")
        return answer

    async def call_back_slow(self, name: str, callback: Callable[[Any], Any], argument: object) -> Any:
        return await self.call_back(name, callback, argument)

    def in_background(self, work: Background) -> Callable[[], None]:
        """Starts `work`, and returns a function that ends its call to the server from any thread."""
        mode = InterruptibleMode()
        context = contextvars.copy_context()
        arguments = [run_blocking, work(mode)]
        threading.Thread(target=context.run, args=arguments, name="shutfast-feed", daemon=True).start()
        return mode.interrupt

    def new_event(self) -> Any:
        """Something with `set()`, for `wait_for`."""
        return threading.Event()

    async def wait_for(self, event: Any, timeout: float) -> None:
        event.wait(timeout)


class InterruptibleMode(BlockingMode):
    """For calls on other threads than the one that gets Ctrl-C."""

    def __init__(self) -> None:
        self._calls: set[Callable[[], object]] = set()

    @contextmanager
    def using(self, end_call: Callable[[], object]) -> Iterator[None]:
        self._calls.add(end_call)
        try:
            yield
        finally:
            self._calls.discard(end_call)

    def interrupt(self) -> None:
        """Ends the calls that have a connection by now."""
        for end_call in self._calls.copy():
            end_call()


class AsyncMode:
    is_async = True

    def using(self, end_call: Callable[[], object]) -> AbstractContextManager[None]:
        return nullcontext()

    async def file_io(self, function: Callable[[], T]) -> T:
        """Does a short piece of work on the host's files, in the loop's executor."""
        import asyncio

        return await asyncio.to_thread(function)

    async def uninterrupted(self, function: Callable[[], T]) -> T:
        """Does blocking work that must finish even if the task is cancelled or its loop is closed."""
        return await _in_new_thread(function, _CANCEL_TIMEOUT)

    async def call_back(self, name: str, callback: Callable[[Any], Any], argument: object) -> Any:
        """Calls the user's function on the event loop, and awaits its answer if that is awaitable."""
        answer = callback(argument)
        return await answer if inspect.isawaitable(answer) else answer

    async def call_back_slow(self, name: str, callback: Callable[[Any], Any], argument: object) -> Any:
        """Like `call_back`, but a plain function gets a thread, because it may wait for a person."""
        if inspect.iscoroutinefunction(callback):
            return await callback(argument)
        answer = await _in_new_thread(lambda: callback(argument), cancel_timeout=0)
        return await answer if inspect.isawaitable(answer) else answer

    def in_background(self, work: Background) -> Callable[[], None]:
        import asyncio

        task = asyncio.create_task(work(self))
        # The loop itself keeps only a weak reference.
        _background_tasks.add(task)
        task.add_done_callback(_background_tasks.discard)

        def cancel() -> None:
            # A loop that has closed has cancelled its tasks.
            with suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)

        return cancel

    def new_event(self) -> Any:
        import asyncio

        return asyncio.Event()

    async def wait_for(self, event: Any, timeout: float) -> None:
        import asyncio

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), timeout)


Mode = BlockingMode | AsyncMode
Background = Callable[[Mode], Coroutine[Any, Any, None]]
BLOCKING = BlockingMode()
ASYNC = AsyncMode()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Completes a coroutine that was given the `BLOCKING` mode. It is safe on an event loop's thread."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        value: T = finished.value
        return value
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


async def _in_new_thread(function: Callable[[], T], cancel_timeout: float) -> T:
    """Avoids the loop's executor, which has few threads and holds up the loop's exit until they finish."""
    import asyncio
    from concurrent.futures import Future

    loop = asyncio.get_running_loop()
    outcome: Future[T] = Future()
    finished: asyncio.Future[None] = loop.create_future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        # The loop may have closed since it cancelled the task.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(finished.set_result, None)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[work], name="shutfast", daemon=True).start()
    try:
        await asyncio.shield(finished)
    except asyncio.CancelledError:
        await asyncio.wait([finished], timeout=cancel_timeout)
        raise
    return outcome.result()
