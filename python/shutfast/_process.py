"""A process in a sandbox, for blocking and for async callers."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator

from shutfast._modes import run_blocking
from shutfast._process_calls import ProcessCalls
from shutfast._results import Result


class _ProcessFields:
    def __init__(self, calls: ProcessCalls, sandbox: object) -> None:
        self._calls = calls
        # A sandbox is removed when nothing refers to it.
        self._sandbox = sandbox

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, pid={self.pid}, name={self.name!r})"

    @property
    def id(self) -> str:
        """The id of its run, for `attach`."""
        return self._calls.id

    @property
    def pid(self) -> int | None:
        """Its process id as the sandbox sees it. It may be None if it was not running when it was found."""
        return self._calls.description.get("pid")

    @property
    def name(self) -> str | None:
        return self._calls.description.get("name")

    @property
    def command(self) -> list[str] | None:
        return self._calls.description.get("command")

    @property
    def missed(self) -> int:
        """How many bytes of output were dropped before they could be read."""
        return self._calls.missed


class Process(_ProcessFields):
    """It runs until it ends, is killed or loses its sandbox, whatever becomes of this object.

    Iterating gives its output as it comes, and slows it to the loop's pace rather than drop any.
    """

    def __iter__(self) -> Iterator[str]:
        with self._calls.iterating():
            while text := run_blocking(self._calls.read_piece()):
                yield text

    def write(self, data: str | bytes) -> None:
        """Sends text or bytes to its input. It waits while the process is not reading."""
        run_blocking(self._calls.write(data))

    def close_stdin(self) -> None:
        run_blocking(self._calls.close_stdin())

    def read(self, timeout: float | None = None) -> str:
        """What it has printed on both streams since the last read. This waits until there is something.

        The text is empty once the process has ended, or after `timeout` seconds.
        """
        return run_blocking(self._calls.read(timeout))

    def read_until(self, expected: str | re.Pattern[str], timeout: float | None = None) -> str:
        """Reads through the first place at which its output has this text or pattern.

        Raises `WaitTimeoutError` after `timeout` seconds, and `ProcessEndedError` if the process ends first.
        Both leave the output unread.
        """
        return run_blocking(self._calls.read_until(expected, timeout))

    def resize(self, rows: int, columns: int) -> None:
        """Sets the size of its terminal."""
        run_blocking(self._calls.resize(rows, columns))

    def send_signal(self, signal: int | str) -> None:
        """Takes a number, a `signal.Signals` or a name such as "TERM". It does nothing once it has ended."""
        run_blocking(self._calls.send_signal(signal))

    def kill(self) -> None:
        """Ends it and all that it started. Its outcome is `cancelled`, unless it had ended already."""
        run_blocking(self._calls.kill())

    def poll(self) -> Result | None:
        """Its result, or None while it is running."""
        return run_blocking(self._calls.poll())

    def wait(self, timeout: float | None = None) -> Result:
        """Raises `WaitTimeoutError` after `timeout` seconds. Neither that nor Ctrl-C ends the process."""
        return run_blocking(self._calls.wait(timeout))


class AsyncProcess(_ProcessFields):
    """`Process`, awaited. Its output belongs to the event loop that spawned it, or else first reads it."""

    async def __aiter__(self) -> AsyncIterator[str]:
        with self._calls.iterating():
            while text := await self._calls.read_piece():
                yield text

    async def write(self, data: str | bytes) -> None:
        await self._calls.write(data)

    async def close_stdin(self) -> None:
        await self._calls.close_stdin()

    async def read(self, timeout: float | None = None) -> str:
        return await self._calls.read(timeout)

    async def read_until(self, expected: str | re.Pattern[str], timeout: float | None = None) -> str:
        return await self._calls.read_until(expected, timeout)

    async def resize(self, rows: int, columns: int) -> None:
        await self._calls.resize(rows, columns)

    async def send_signal(self, signal: int | str) -> None:
        await self._calls.send_signal(signal)

    async def kill(self) -> None:
        await self._calls.kill()

    async def poll(self) -> Result | None:
        return await self._calls.poll()

    async def wait(self, timeout: float | None = None) -> Result:
        return await self._calls.wait(timeout)
