"""Runs shutfast on a pseudo-terminal of the test's own, and plays the person at it."""

import fcntl
import os
import select
import struct
import subprocess
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from support.command import Shutfast
from support.host import wait_until


class Terminal:
    process: subprocess.Popen

    def __init__(self) -> None:
        self.keyboard, self.device = os.openpty()
        self.screen = b""
        self.resize(24, 80)
        self.first_modes = self.modes()

    def modes(self) -> list:
        return termios.tcgetattr(self.device)

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())

    def _refresh(self) -> bytes:
        while select.select([self.keyboard], [], [], 0)[0]:
            self.screen += os.read(self.keyboard, 1 << 16)
        return self.screen

    def _wait(self, condition, what: str) -> None:
        try:
            wait_until(condition, what)
        except AssertionError as error:
            raise AssertionError(f"{error}; the screen ends {self.screen[-1000:]!r}") from None

    def expect(self, text: str) -> None:
        self._wait(lambda: text.encode() in self._refresh(), f"the screen shows {text!r}")

    def exit_status(self) -> int:
        self._wait(lambda: (self._refresh(), self.process.poll())[1] is not None, "shutfast exits")
        self._refresh()
        return self.process.returncode

    def pending_input(self) -> bytes:
        """What the user's shell would read next, an unfinished line included."""
        modes = self.modes()
        modes[3] &= ~termios.ICANON
        termios.tcsetattr(self.device, termios.TCSANOW, modes)
        return os.read(self.device, 4096) if select.select([self.device], [], [], 0.05)[0] else b""


@contextmanager
def on_terminal(shutfast: Shutfast, *words: object, **streams: object) -> Iterator[Terminal]:
    """`shutfast run` with a controlling terminal, which is each stream that `streams` does not replace."""
    terminal = Terminal()
    os.fchown(terminal.device, shutfast.user.uid, -1)
    attached = shutfast.under(lambda: fcntl.ioctl(terminal.device, termios.TIOCSCTTY, 0))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.device) | streams
    try:
        with attached.with_env(TERM="xterm").start(*words, **streams) as terminal.process:
            yield terminal
    finally:
        os.close(terminal.keyboard)
        os.close(terminal.device)
