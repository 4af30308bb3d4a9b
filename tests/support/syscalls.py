"""System call numbers, and seccomp filters that imitate a host where a call fails or lies."""

import ctypes
import errno
import platform
import struct
from collections.abc import Callable
from dataclasses import dataclass

# Each is (x86_64, aarch64).
_NUMBERS = {
    "add_key": (248, 217),
    "adjtimex": (159, 171),
    "bpf": (321, 280),
    "capset": (126, 91),
    "chroot": (161, 51),
    "clone": (56, 220),
    "clone3": (435, 435),
    "close_range": (436, 436),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fsopen": (430, 430),
    "getpid": (39, 172),
    "inotify_init1": (294, 26),
    "io_uring_setup": (425, 425),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "listen": (50, 201),
    "memfd_create": (319, 279),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "name_to_handle_at": (303, 264),
    "open_tree": (428, 428),
    "openat2": (437, 437),
    "perf_event_open": (298, 241),
    "personality": (135, 92),
    "pidfd_getfd": (438, 438),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "ptrace": (101, 117),
    "renameat2": (316, 276),
    "request_key": (249, 218),
    "sched_setaffinity": (203, 122),
    "seccomp": (317, 277),
    "setgroups": (116, 159),
    "sethostname": (170, 161),
    "setns": (308, 268),
    "setresgid": (119, 149),
    "setresuid": (117, 147),
    "setrlimit": (160, 164),
    "setsid": (112, 157),
    "symlinkat": (266, 36),
    "syncfs": (306, 267),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "umount2": (166, 39),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
}
NUMBER = {name: pair[["x86_64", "aarch64"].index(platform.machine())] for name, pair in _NUMBERS.items()}

NAMESPACES = {
    "mount": 0x0002_0000,
    "uts": 0x0400_0000,
    "ipc": 0x0800_0000,
    "user": 0x1000_0000,
    "pid": 0x2000_0000,
    "net": 0x4000_0000,
}
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 22, 24, 38
PR_SET_CHILD_SUBREAPER = 36
# As an errno: the call is not made, and reports success.
FAKE_SUCCESS = 0
# As an errno: the process is killed.
KILL = 0x8000_0000

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ERRNO, _ALLOW = 0x0005_0000, 0x7FFF_0000
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Call:
    """A system call; with `equals` or `any_bit`, only where the low half of that argument matches."""

    name: str
    argument: int = 0
    equals: int | None = None
    any_bit: int | None = None
    # The place of another argument, which must not be zero.
    unless_zero: int | None = None

    def answered_with(self, error: int) -> list[tuple[int, int, int, int]]:
        body = [(_RETURN, 0, 0, KILL if error == KILL else _ERRNO | error)]
        if self.unless_zero is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * self.unless_zero), (_JUMP_IF_EQUAL, 1, 0, 0), *body]
        for jump, value in [(_JUMP_IF_EQUAL, self.equals), (_JUMP_IF_ANY_BIT, self.any_bit)]:
            if value is not None:
                body = [(_LOAD, 0, 0, 16 + 8 * self.argument), (jump, 0, len(body), value), *body]
        return [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, len(body), NUMBER[self.name]), *body]


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _prctl(*arguments: int) -> None:
    padded = [*arguments, 0, 0, 0][:5]
    if _libc.prctl(*map(ctypes.c_ulong, padded)) != 0:
        raise OSError(ctypes.get_errno(), "prctl")


def answering(answers: dict[Call, int]) -> Callable[[], None]:
    """For `Shutfast.under`: gives each call its errno, in that process and all that it starts."""
    instructions = [step for call, error in answers.items() for step in call.answered_with(error)]
    instructions.append((_RETURN, 0, 0, _ALLOW))
    program = _Program(len(instructions), b"".join(struct.pack("HBBI", *step) for step in instructions))

    def install() -> None:
        # Root on a host needs no more, which puts the launcher's own no_new_privs step to the test.
        try:
            _prctl(PR_SET_SECCOMP, 2, ctypes.addressof(program))
        except PermissionError:
            _prctl(PR_SET_NO_NEW_PRIVS, 1)
            _prctl(PR_SET_SECCOMP, 2, ctypes.addressof(program))

    return install


def without_namespace(kind: str, also: dict[Call, int] | None = None) -> Callable[[], None]:
    """Denies one kind of namespace the way Docker's default profile does."""
    flag = NAMESPACES[kind]
    denied = dict.fromkeys([Call("clone", any_bit=flag), Call("unshare", any_bit=flag)], errno.EPERM)
    return answering(denied | {Call("clone3"): errno.ENOSYS} | (also or {}))


def without_any_back_end() -> Callable[[], None]:
    return without_namespace("user", {Call("landlock_create_ruleset"): errno.ENOSYS})


def landlock_abi() -> int:
    """0 where the kernel has no Landlock."""
    return max(0, _libc.syscall(NUMBER["landlock_create_ruleset"], None, ctypes.c_size_t(0), 1))


def raw_call(number: int, *arguments: int) -> str:
    """Python statements for `Shutfast.attempt` that make one system call."""
    return (
        "libc = ctypes.CDLL(None, use_errno=True)\n"
        f"if libc.syscall(*map(ctypes.c_long, {[number, *arguments]})) < 0:\n"
        "    raise OSError(ctypes.get_errno(), 'syscall')\n"
    )
