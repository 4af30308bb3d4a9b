"""The counter that Python compares with its recursion limit.

A job must be able to recurse exactly as deep as under a new interpreter, whatever limit it sets. Raising the
limit cannot give that, and Python has no call that sets the depth, so a fork writes to the counter itself.
"""

from __future__ import annotations

import ctypes
import sys

# In every release the counter is among this many `int`s at the start of the thread's state.
FIELDS = 20


class CallDepth:
    """For the main thread. The counter's place differs by release, so it is found by what a call changes."""

    def __init__(self) -> None:
        address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
        state = (ctypes.c_int * FIELDS).from_address(address)
        outer, inner = state[:], (lambda: state[:])()
        # If there is not exactly one, the template does not start.
        [index] = (index for index in range(FIELDS) if abs(inner[index] - outer[index]) == 1)
        self.counter = ctypes.c_int.from_address(address + index * ctypes.sizeof(ctypes.c_int))
        # Since Python 3.11 it holds the number of calls that remain.
        self.counts_down = inner[index] < outer[index]

    def value_with_no_call(self) -> int:
        return sys.getrecursionlimit() if self.counts_down else 0
