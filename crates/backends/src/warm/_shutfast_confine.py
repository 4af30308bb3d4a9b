"""The calls by which a fork takes on the restrictions of its sandbox's guest.

A fork must copy each page that it writes, and running Python code writes to many. So the template makes
the list of calls, and a fork only goes down it.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Step = tuple[Any, tuple[object, ...]]

# The GIL stays held in its calls, which `clone` needs.
LIBC = ctypes.PyDLL(None, use_errno=True)
RESOURCE_LIMITS = 16
CAPABILITY_HEADER = bytes(ctypes.c_uint32(0x20080522)) + bytes(4)
NO_CAPABILITIES = bytes(24)
SET_DUMPABLE, DROP_BOUNDING, SET_NO_NEW_PRIVS = 4, 24, 38
CLOSE_RANGE, LANDLOCK_RESTRICT_SELF = 436, 446
SET_FILTER = 1
CPU_MASK_BYTES = 1024
GUEST = 1


def step(name: str, *arguments: object) -> Step:
    return getattr(LIBC, name), arguments


def take(steps: list[Step]) -> int:
    """Returns the result of the last."""
    result = 0
    for function, arguments in steps:
        result = function(*arguments)
        if result == -1:
            raise OSError(ctypes.get_errno(), f"{function.__name__}: {os.strerror(ctypes.get_errno())}")
    return result


class Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def copy_guests_limits() -> list[Step]:
    limit = ctypes.byref((ctypes.c_ulong * 2)())
    mask = ctypes.create_string_buffer(CPU_MASK_BYTES)
    steps = []
    for resource in range(RESOURCE_LIMITS):
        steps.append(step("prlimit", GUEST, resource, None, limit))
        steps.append(step("prlimit", 0, resource, limit, None))
    steps.append(step("sched_getaffinity", GUEST, CPU_MASK_BYTES, mask))
    steps.append(step("sched_setaffinity", 0, CPU_MASK_BYTES, mask))
    return steps


def drop_privileges() -> list[Step]:
    with open("/proc/sys/kernel/cap_last_cap") as last:
        capabilities = range(int(last.read()) + 1)
    steps = [step("prctl", DROP_BOUNDING, capability, 0, 0, 0) for capability in capabilities]
    steps.append(step("capset", CAPABILITY_HEADER, NO_CAPABILITIES))
    steps.append(step("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    return steps


class Confinement:
    """What adopt.rs asks of a fork. `message` is a line of numbers by name, and then the filter. `files`
    are the line to the guest, the PID namespace, the cgroups, any Landlock rules and the other namespaces.

    The line takes the place of the descriptor `launcher`, which is the template's last.
    """

    def __init__(self, message: bytes, files: list[int], launcher: int) -> None:
        text, _, code = message.partition(b"\n")
        words = (word.split("=") for word in text.decode().split())
        settings = {name: int(value) for name, value in words}
        line, _, *rest = files
        cgroups, rest = rest[: settings["cgroups"]], rest[settings["cgroups"] :]
        rules, namespaces = rest[: settings["landlock"]], rest[settings["landlock"] :]
        user = settings["user"]
        program = ctypes.byref(Filter(len(code) // 8, code))

        steps = [step("dup3", line, launcher, os.O_CLOEXEC)]
        steps += [step("write", cgroup, b"0", 1) for cgroup in cgroups]
        steps += [step("setns", namespace, 0) for namespace in namespaces]
        if settings["drop_groups"]:
            steps.append(step("setgroups", 0, None))
        steps.append(step("setresgid", user, user, user))
        steps.append(step("setresuid", user, user, user))
        steps += copy_guests_limits()
        steps += drop_privileges()
        steps += [step("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0) for ruleset in rules]
        steps.append(step("syscall", CLOSE_RANGE, launcher + 1, max(files), 0))
        steps.append(step("prctl", SET_DUMPABLE, 1, 0, 0, 0))
        steps.append(step("setsid"))
        # With a flag, this returns the filter's listener.
        steps.append(step("syscall", settings["seccomp"], SET_FILTER, settings["filter_flags"], program))
        self.steps = steps
        self.spare_bytes = settings["spare_bytes"]
        self.has_listener = bool(settings["filter_flags"])

        # What only the process itself can find out: a call, the error that it must give, and what that shows.
        self.probes = [
            (step("syscall", settings["probe_call"]), settings["probe_errno"], "the system-call filter")
        ]
        if rules:
            device = step("syscall", settings["mknodat"], 0, b"/probe", stat.S_IFBLK, 1)
            self.probes.append((device, errno.EACCES, "Landlock"))

    def apply(self) -> int | None:
        """Returns the filter's listener, if it has one."""
        listener = take(self.steps)
        for (function, arguments), error, wall in self.probes:
            if function(*arguments) != -1 or ctypes.get_errno() != error:
                raise RuntimeError(f"{wall} is not in force")
        return listener if self.has_listener else None
