"""The template: imports the modules that it is given, and then forks into sandboxes. Standard library only.

Standard input starts as a socket to the launcher. It sees no request: a fork gets its job from its own
sandbox's guest, after the launcher has verified it. Nothing here is trusted to have worked; see adopt.rs.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import gc
import json
import os
import resource
import site
import stat
import sys
from contextlib import suppress

import _shutfast_job as job

LIBC = ctypes.CDLL(None, use_errno=True)
MAX_MESSAGE_CHARACTERS = 1000
RESOURCE_LIMITS = 16
CAPABILITY_VERSION = 0x20080522
SET_DUMPABLE, DROP_BOUNDING, SET_NO_NEW_PRIVS = 4, 24, 38
LANDLOCK_RESTRICT_SELF = 446
SET_FILTER = 1
# Its place among the namespaces.
PID = 2
GUEST = 1
SET_FLAGS, SET_OWNER, SET_SIGNAL = 4, 8, 10


class Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def call(name: str, *arguments: object) -> int:
    result: int = getattr(LIBC, name)(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def error_of(name: str, *arguments: object) -> int | None:
    try:
        call(name, *arguments)
    except OSError as error:
        return error.errno
    return None


def say(line: _socket.socket, text: str, *files: int) -> None:
    body = text[:MAX_MESSAGE_CHARACTERS].encode(errors="replace")
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, bytes(ctypes.c_int(file))) for file in files]
    line.sendmsg([len(body).to_bytes(4, "little"), body], rights)


def end_with(launcher: _socket.socket) -> None:
    """While it imports it does not read, so the kernel must end it if the launcher goes."""
    for setting in (SET_OWNER, -os.getpgrp()), (SET_SIGNAL, _signal.SIGKILL), (SET_FLAGS, os.O_ASYNC):
        call("fcntl", launcher.fileno(), *setting)
    # Raises if it has gone already.
    launcher.send(b"")


def add_operators_user_site() -> None:
    """In a sandbox a hook does this, with the same result: it comes before the system's packages."""
    base = os.environ.get("SHUTFAST_USER_BASE")
    if base and site.ENABLE_USER_SITE:
        before = list(sys.path)
        site.addsitedir(site.getusersitepackages().replace(site.getuserbase(), base, 1))
        added = [entry for entry in sys.path if entry not in before]
        at = next((at for at, entry in enumerate(before) if entry.endswith("-packages")), len(before))
        sys.path[:] = before[:at] + added + before[at:]


def preload(modules: list[str]) -> None:
    """Refuses what a fork could not have a copy of to itself."""
    add_operators_user_site()
    open_files = os.listdir("/proc/self/fd")
    for name in modules:
        __import__(name)
    gc.collect()
    if len(os.listdir("/proc/self/fd")) != len(open_files):
        raise RuntimeError("a module keeps a file or socket open, which forks would share")
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        raise RuntimeError("a module starts a thread, which forks would not have")
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        raise RuntimeError("a module starts a process, which would run outside every sandbox")
    with open("/proc/self/smaps") as maps:
        if any(line.startswith("VmFlags:") and "sh" in line.split() for line in maps):
            raise RuntimeError("a module maps shared memory, through which forks could reach each other")


def confine(plan: dict[str, int], code: bytes, files: list[int], line: int) -> list[int]:
    """Returns the filter's listener, if it has one."""
    for cgroup in files[: plan["cgroups"]]:
        os.write(cgroup, b"0")
    rules = files[plan["cgroups"] :][: plan["landlock"]]
    for place, namespace in enumerate(files[plan["cgroups"] + len(rules) :]):
        if place != PID:
            call("setns", namespace, 0)
    if plan["drop_groups"]:
        os.setgroups([])
    os.setresgid(*[plan["user"]] * 3)
    os.setresuid(*[plan["user"]] * 3)
    for limit in range(RESOURCE_LIMITS):
        resource.setrlimit(limit, resource.prlimit(GUEST, limit))
    os.sched_setaffinity(0, os.sched_getaffinity(GUEST))
    capability = 0
    while LIBC.prctl(DROP_BOUNDING, ctypes.c_ulong(capability), None, None, None) == 0:
        capability += 1
    call("capset", bytes(ctypes.c_uint32(CAPABILITY_VERSION)) + bytes(4), bytes(24))
    call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    for ruleset in rules:
        call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.closerange(3, line)
    os.closerange(line + 1, max(files) + 1)
    program = Filter(len(code) // 8, code)
    listener = call("syscall", plan["seccomp"], SET_FILTER, plan["filter_flags"], ctypes.byref(program))
    call("prctl", SET_DUMPABLE, 1, 0, 0, 0)
    return [listener] if plan["filter_flags"] else []


def probe_confinement(plan: dict[str, int]) -> None:
    """What only the process itself can find out."""
    if error_of("syscall", plan["probe_call"]) != plan["probe_errno"]:
        raise RuntimeError("the system-call filter is not in force")
    if plan["landlock"]:
        try:
            os.mknod("/probe", stat.S_IFBLK, 1)
        except OSError as error:
            if error.errno == errno.EACCES:
                return
        raise RuntimeError("Landlock is not in force")


def become_child(message: bytes, files: list[int]) -> None:
    line = _socket.socket(fileno=files[0])
    try:
        plan = json.loads(message)
        listener = confine(plan, bytes.fromhex(plan["filter"]), files[1:], files[0])
        # Orphaned inside the sandbox, it becomes the guest's child.
        if os.fork():
            os._exit(0)
        os.setsid()
        probe_confinement(plan)
        job.freshen()
        say(line, "", *listener)
        for file in listener:
            os.close(file)
        say(line, str(os.getpid()))
    except BaseException as error:
        is_full = isinstance(error, BlockingIOError)
        say(line, "it needs a `pids` limit of 2 or more" if is_full else f"{type(error).__name__}: {error}")
        os._exit(1)
    job.serve(line, LIBC)


def main() -> None:
    launcher = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    end_with(launcher)
    del sys.path[0]
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    modules, sys.argv = sys.argv[1:], [""]
    with open("/tmp/complaints", "w+", errors="replace") as complaints:
        os.unlink(complaints.name)
        os.dup2(complaints.fileno(), 2)
        try:
            preload(modules)
        except BaseException as error:
            complaints.seek(0)
            say(launcher, f"{type(error).__name__}: {error} {complaints.read()[-300:]}".strip())
            os.killpg(0, _signal.SIGKILL)
    os.dup2(1, 2)
    # Or a fork's first collection would copy every object.
    gc.freeze()
    # The kernel reaps the forks.
    on_child = _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    call("fcntl", launcher.fileno(), SET_FLAGS, 0)
    say(launcher, "")
    while received := job.receive(launcher):
        message, files = received
        plan = json.loads(message)
        try:
            call("setns", files[1 + plan["cgroups"] + plan["landlock"] + PID], 0)
            is_child = os.fork() == 0
        except OSError:
            # The sandbox has ended, or there is no room for a process. The launcher sees the line close.
            is_child = False
        if is_child:
            launcher.close()
            _signal.signal(_signal.SIGCHLD, on_child or _signal.SIG_DFL)
            become_child(message, files)
        for file in files:
            os.close(file)
    os._exit(0)


if __name__ == "__main__":
    main()
