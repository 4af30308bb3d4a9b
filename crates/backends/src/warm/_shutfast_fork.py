"""Forks the template into a sandbox, and has the fork confine itself and wait for a job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import os

from _shutfast_confine import GUEST, LIBC, Confinement, step, take
from _shutfast_job import JobRunner, freshen, receive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

MAX_MESSAGE_BYTES = 4096
CLONE_VM, CLONE_FILES, CLONE_VFORK = 0x100, 0x400, 0x4000


def say(line: _socket.socket, text: str, file: int | None = None) -> None:
    body = text.encode(errors="replace")[:MAX_MESSAGE_BYTES]
    rights = [] if file is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, file.to_bytes(4, "little"))]
    line.sendmsg([len(body).to_bytes(4, "little"), body], rights)


def lowest_stack_address() -> int:
    with open("/proc/self/maps") as maps:
        [line] = (line for line in maps if line.endswith(" [stack]\n"))
    return int(line.partition("-")[0], 16)


class Forker:
    """A fork must be the child of its sandbox's guest, and only an orphan in that sandbox can become that.

    So a short-lived process in the sandbox makes the fork. It borrows the template's memory, as the child
    of a `vfork` does, while the template waits. That way the memory is copied only once.
    """

    def __init__(self, launcher: _socket.socket, runner: JobRunner) -> None:
        self.launcher = launcher
        self.runner = runner
        self.confinement: Confinement
        entry = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self.fork_and_leave)
        # The fork goes on from there, so that it is on the main stack, which can grow.
        stack = ctypes.c_void_p(lowest_stack_address())
        self.clone_arguments = (entry, stack, CLONE_VM | CLONE_FILES | CLONE_VFORK | _signal.SIGCHLD, None)

    def rehearse(self) -> None:
        """Runs a fork's code with harmless values, so that forks find Python's caches filled."""
        one, other = _socket.socketpair()
        say(one, str(os.getpid()), one.fileno())
        _, files = receive(other) or (b"", [])
        os.close(files[0])
        ctypes.get_errno()
        take([step("getppid", 0, b"", None, ctypes.byref(ctypes.c_int()))])
        one.close()
        other.close()

    def serve(self) -> NoReturn:
        last_request = None
        while request := receive(self.launcher):
            message, files = request
            # The descriptors get the same numbers each time, so most requests are equal.
            if request != last_request:
                last_request = request
                self.confinement = Confinement(message, files, self.launcher.fileno())
            # After a failure the sandbox has ended or there is no room, and the launcher sees the line close.
            if LIBC.setns(files[1], 0) == 0:
                parent = LIBC.clone(*self.clone_arguments)
                if parent != -1 and os.waitpid(parent, 0)[1] != 0:
                    # It was killed, perhaps in the middle of a change to this interpreter's state.
                    break
            for file in files:
                os.close(file)
        os._exit(0)

    def fork_and_leave(self, _argument: object) -> int:
        try:
            is_fork = os.fork() == 0
        except OSError:
            return 0
        if is_fork:
            try:
                self.runner.serve(self.join_sandbox(), self.confinement.spare_bytes)
            finally:
                os._exit(1)
        return 0

    def join_sandbox(self) -> _socket.socket:
        # The first step makes this socket lead to the guest.
        line = self.launcher
        try:
            listener = self.confinement.apply()
            freshen()
            while os.getppid() != GUEST:
                os.sched_yield()
        except BaseException as error:
            say(line, f"{type(error).__name__}: {error}")
            raise
        say(line, "", listener)
        if listener is not None:
            os.close(listener)
        say(line, str(os.getpid()))
        return line
