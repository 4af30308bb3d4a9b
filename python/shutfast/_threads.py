"""Lets asyncio await, and cancel, the blocking client.

Each call has a thread of its own. So a sandbox is tied to no event loop, which frameworks that make a loop
for each call need, and no pool's size limits how many runs go at once.
"""

from __future__ import annotations

import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from shutfast._errors import InvalidRequestError

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# How long a cancelled caller waits for its thread to withdraw the run. The thread goes on if it needs more.
_TIDYING_SECONDS = 2


class _Abandoned(BaseException):
    """Unwinds a thread whose caller was cancelled."""


class _Caller:
    """The task that awaits this thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.gone = False
        self.interrupts: list[Callable[[], object]] = []

    def leave(self) -> None:
        self.gone = True
        for interrupt in list(self.interrupts):
            interrupt()


_caller: contextvars.ContextVar[_Caller | None] = contextvars.ContextVar("shutfast_caller", default=None)


async def in_thread(function: Callable[[], T]) -> T:
    # Imported late: it would double the time of `import shutfast`. Whoever awaits this has loaded it.
    import asyncio

    caller = _Caller(asyncio.get_running_loop())
    ended: asyncio.Future[tuple[Any, BaseException | None]] = caller.loop.create_future()

    def work() -> None:
        _caller.set(caller)
        try:
            answer: tuple[Any, BaseException | None] = (function(), None)
        except BaseException as error:
            answer = (None, error)
        # The loop may have closed since it cancelled the caller.
        with suppress(RuntimeError):
            caller.loop.call_soon_threadsafe(ended.set_result, answer)

    threading.Thread(target=contextvars.copy_context().run, args=[work], name="shutfast", daemon=True).start()
    try:
        value: T
        value, error = await asyncio.shield(ended)
    except asyncio.CancelledError:
        caller.leave()
        await asyncio.wait([ended], timeout=_TIDYING_SECONDS)
        raise
    if error is not None:
        raise error
    return value


@contextmanager
def interrupted_by(interrupt: Callable[[], object]) -> Iterator[None]:
    """Around a wait: if the awaiting task is cancelled, `interrupt` is called and must end it."""
    caller = _caller.get()
    if caller is None:
        yield
        return
    caller.interrupts.append(interrupt)
    try:
        if caller.gone:
            raise _Abandoned
        yield
    finally:
        caller.interrupts.remove(interrupt)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around work that must be finished even for a cancelled caller."""
    token = _caller.set(None)
    try:
        yield
    finally:
        _caller.reset(token)


def call_back(name: str, callback: Callable[[Any], Any], argument: object) -> Any:
    """Calls the user's function where the user is: on the awaiting task's loop, if there is one."""
    caller = _caller.get()
    if caller is None:
        return awaited(name, callback(argument))

    import asyncio

    async def call() -> Any:
        _caller.set(None)
        answer = callback(argument)
        return await answer if inspect.isawaitable(answer) else answer

    future = asyncio.run_coroutine_threadsafe(call(), caller.loop)
    with interrupted_by(future.cancel):
        return future.result()


def awaited(name: str, answer: object) -> Any:
    """What a callback returned, or what that gives when it is awaited."""
    if not inspect.isawaitable(answer):
        return answer
    if _caller.get() is None:
        if inspect.iscoroutine(answer):
            answer.close()
        raise InvalidRequestError(f"`{name}` is async", "give a plain function, or use AsyncSandbox")
    return call_back(name, lambda pending: pending, answer)
