"""Top-level `await`. One loop serves every cell, since connections and tasks belong to their loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import threading
import warnings
from concurrent.futures import Future
from types import CodeType
from typing import Any

from . import session

loop: asyncio.AbstractEventLoop | None = None


def use_loop() -> asyncio.AbstractEventLoop:
    global loop
    if loop is None or loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def ensure_loop() -> None:
    """Leaves a loop that the code has set. `asyncio.run` leaves none, and Python 3.14 starts with none."""
    global loop
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        current = asyncio.get_event_loop()
        if not current.is_closed():
            loop = loop or current
            return
    use_loop()


def evaluate(steps: list[CodeType], global_names: dict[str, Any], local_names: Any) -> object:
    async def run_steps() -> object:
        value = None
        for step in steps:
            value = eval(step, global_names, local_names)
            if step.co_flags & inspect.CO_COROUTINE:
                value = await value
        return value

    task = use_loop().create_task(run_steps())
    try:
        return task.get_loop().run_until_complete(task)
    finally:
        task.cancel()


def patch_asyncio(module: Any) -> None:
    """Lets a cell use `get_event_loop`, and both `await` and `asyncio.run`."""
    plain_run = module.run

    @functools.wraps(plain_run)
    def run(*arguments: Any, **options: Any) -> Any:
        if loop is None or asyncio._get_running_loop() is not loop:
            return plain_run(*arguments, **options)
        # A thread can run only one loop at a time.
        outcome: Future[Any] = Future()

        def run_beside() -> None:
            try:
                outcome.set_result(plain_run(*arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run_beside, daemon=True).start()
        return outcome.result()

    module.run = run
    session.before_cell.append(ensure_loop)
    if threading.current_thread() is threading.main_thread():
        ensure_loop()
