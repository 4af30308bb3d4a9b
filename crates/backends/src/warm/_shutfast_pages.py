"""Keeps the cost of a large template's memory off the path of a one-shot run.

A fork copies each page when it first writes to it, and frees its pages as it exits. After a large import,
those two take longer than a short job does.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import select

LIBC = ctypes.CDLL(None)
MIN_BYTES = 16 << 20
# A fork that is given a job sooner is one of a burst, which needs the CPUs for other work.
IDLE_SECONDS = 0.08
CHUNK_BYTES = 256 << 10
STACK_BYTES = 64 << 10
# Places in `struct rusage`.
PEAK_KILOBYTES, USAGE_FIELDS = 4, 18
MADV_POPULATE_WRITE = 23
CLONE_VM, CLONE_FILES = 0x100, 0x400


def written_ranges() -> list[tuple[int, int]]:
    """The start and size of each private mapping, if the process has written to most of it."""
    ranges = []
    start = size = 0
    with open("/proc/self/smaps") as maps:
        for line in maps:
            name, value, *_ = *line.split(), ""
            if not name.endswith(":"):
                start, end = (int(address, 16) for address in name.split("-"))
                size = end - start if value == "rw-p" else 0
            elif name == "Anonymous:" and 0 < size <= 2 * (int(value) << 10):
                ranges.append((start, size))
    return ranges


class TemplatePages:
    """Made in the template, once it has done its imports."""

    def __init__(self) -> None:
        self.ranges = written_ranges()
        self.size = sum(size for _, size in self.ranges)
        self.stack = ctypes.create_string_buffer(STACK_BYTES)
        top = ctypes.c_void_p(ctypes.addressof(self.stack) + STACK_BYTES)
        self.clone = LIBC.clone
        self.holder = (LIBC.pause, top, CLONE_VM | CLONE_FILES | _signal.SIGCHLD, None)
        self.usage = (ctypes.c_long * USAGE_FIELDS)()
        self.max_bytes = 0

    def copy_while_idle(self, line: int, max_bytes: int) -> None:
        """Returns once `line` is readable or all is copied.

        `max_bytes` is an eighth of the memory limit, or 0 if this fork is to do nothing special.
        """
        if not MIN_BYTES <= self.size <= max_bytes:
            return
        self.max_bytes = max_bytes
        if select.select([line], [], [], IDLE_SECONDS)[0]:
            return
        for start, size in self.ranges:
            for offset in range(0, size, CHUNK_BYTES):
                length = min(CHUNK_BYTES, size - offset)
                # After a failure those pages are copied when they are written, as they would have been.
                LIBC.madvise(ctypes.c_void_p(start + offset), length, MADV_POPULATE_WRITE)
                if select.select([line], [], [], 0)[0]:
                    return

    def free_after_exit(self) -> None:
        """Leaves a sleeping process that shares this memory. It frees the memory when the guest kills it."""
        # A supervisor may count the memory for both processes, so there must be room for that.
        if self.max_bytes and LIBC.getrusage(0, self.usage) == 0:
            peak_bytes = self.usage[PEAK_KILOBYTES] << 10
            if peak_bytes <= 3 * self.max_bytes:
                self.clone(*self.holder)
