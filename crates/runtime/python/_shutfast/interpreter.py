"""The interpreter that keeps state between a sandbox's runs.

Standard input starts as a socket to the guest. Each cell arrives there as a length, JSON, and four
descriptors: its input, output, errors and results. The answer is an exit status and what the cell used.
Before the first cell, one byte says that the interpreter has started, which starts that cell's clock.
"""

from __future__ import annotations

import _socket
import contextlib
import io
import json
import linecache
import os
import resource
import signal
import struct
import sys

from . import cells, hooks, packages, results, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

LENGTH = struct.Struct("<I")
DESCRIPTORS = struct.Struct("4i")
ANSWER = struct.Struct("<BQQ")
FAILED_INSTALL = "application/vnd.shutfast.failed-install"
# Source is kept for tracebacks through functions that earlier cells defined.
MAX_KEPT_SOURCE = 8 << 20


class Interpreter:
    def __init__(self) -> None:
        self.in_cell = False
        self.cell_count = 0
        self.kept: dict[str, int] = {}
        self.kept_bytes = 0

    def interrupt(self, *_details: object) -> None:
        if self.in_cell:
            raise KeyboardInterrupt

    def run(self, source: str, rewritten: str | None) -> int:
        """Returns the cell's exit status."""
        # An empty cell starts the interpreter ahead of its use, and must not take the first number.
        if not source:
            return 0
        try:
            self.in_cell = True
            try:
                return self.evaluate(source, rewritten)
            finally:
                self.in_cell = False
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return (leaving.code or 0) & 0xFF
            print(leaving.code, file=sys.stderr)
            return 1
        except BaseException as error:
            from . import tracebacks

            tracebacks.report(error)
            return 1

    def evaluate(self, source: str, rewritten: str | None) -> int:
        name = self.keep(source)
        for prepare in session.before_cell:
            prepare()
        succeeded = False
        try:
            value, status = cells.run(source, rewritten, name)
            if value is not None:
                vars(sys.modules["builtins"])["_"] = value
                results.display_main(value)
            if status and session.has_details:
                results.send({FAILED_INSTALL: "true"})
            succeeded = True
        except SystemExit as leaving:
            succeeded = not leaving.code
            raise
        finally:
            for finish in session.after_cell:
                finish(succeeded)
        return status

    def keep(self, source: str) -> str:
        """Returns the name by which a traceback finds the source."""
        self.cell_count += 1
        name = f"<cell {self.cell_count}>"
        lines = [line + "\n" for line in cells.lines_of(source)]
        linecache.cache[name] = (len(source), None, lines, name)
        self.kept[name] = len(source) + 512
        self.kept_bytes += self.kept[name]
        while self.kept_bytes > MAX_KEPT_SOURCE and len(self.kept) > 1:
            oldest = next(iter(self.kept))
            self.kept_bytes -= self.kept.pop(oldest)
            linecache.cache.pop(oldest, None)
            session.rewritten_lines.pop(oldest, None)
        return name


@contextlib.contextmanager
def environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def working_folder(folder: str | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    before = os.open(".", os.O_PATH)
    os.chdir(folder)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.fchdir(before)
            os.close(before)


def receive(guest: _socket.socket) -> tuple[Any, tuple[int, ...]]:
    space = _socket.CMSG_SPACE(DESCRIPTORS.size)
    header, attached, _, _ = guest.recvmsg(LENGTH.size, space, _socket.MSG_CMSG_CLOEXEC)
    if not header:
        sys.exit()
    body = bytearray(LENGTH.unpack(header)[0])
    unread = memoryview(body)
    while unread:
        count = guest.recv_into(unread)
        if not count:
            sys.exit()
        unread = unread[count:]
    return json.loads(body), DESCRIPTORS.unpack(attached[0][2])


def attach(descriptors: tuple[int, ...]) -> None:
    """Makes the cell's streams the process's, so that child processes and C code write to them."""
    for number, descriptor in enumerate(descriptors):
        if descriptor != number:
            os.dup2(descriptor, number)
            os.close(descriptor)
    # A new reader, with nothing left over from the last cell's input.
    sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(getattr(sys, name), "closed", False):
            setattr(sys, name, io.TextIOWrapper(io.FileIO(number, "w", False), "utf-8", write_through=True))


def usage() -> tuple[float, int]:
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(used.ru_utime + used.ru_stime for used in both), max(used.ru_maxrss for used in both) * 1024


def main() -> None:
    guest = _socket.socket(fileno=os.dup(0))
    guest.setblocking(True)
    interpreter = Interpreter()
    own_pid = os.getpid()
    signal.signal(signal.SIGINT, interpreter.interrupt)
    sys.argv = [""]
    sys.path[0] = ""
    hooks.add_notebook_names()
    hooks.install({**hooks.FONTS, **hooks.NOTEBOOK, **hooks.WORKERS, **hooks.CELLS})
    guest.sendall(b"\0")
    while True:
        cell, descriptors = receive(guest)
        attach(descriptors[:3])
        session.is_gated = cell["is_gated"]
        session.has_details = cell["has_details"]
        # An earlier run may have installed a package, or written a module.
        packages.refresh()
        started, _ = usage()
        with open(descriptors[3], "wb") as results.pipe:
            if cell["language"] == "javascript":
                from . import javascript

                status = javascript.run(cell)
            else:
                with environment(cell["env"]), working_folder(cell["folder"]):
                    status = interpreter.run(cell["code"], cell["rewritten"])
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
        # A cell that forked must not leave two interpreters.
        if os.getpid() != own_pid:
            os._exit(status)
        ended, peak = usage()
        guest.sendall(ANSWER.pack(status, round((ended - started) * 1000), peak))
