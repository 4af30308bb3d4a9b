"""The template: imports the modules that it is given, and then forks into sandboxes. Standard library only.

Standard input starts as a socket to the launcher. It sees no request: a fork gets its job from its own
sandbox's guest, after the launcher has verified it. Nothing here is trusted to have worked; see adopt.rs.
"""

import sys

STARTED_WITH = set(sys.modules)

# ruff: noqa: E402
import _signal  # type: ignore[import-not-found]
import _socket
import gc
import os
import site

import _shutfast_confine as confine
import _shutfast_fork as fork
import _shutfast_job as job

SET_FLAGS, SET_OWNER, SET_SIGNAL = 4, 8, 10
MAX_COMPLAINT_CHARACTERS = 300
# Python rewrites a function's bytecode during its first few calls.
REHEARSALS = 12
# Small programs often import these, which takes several times as long as all else that they do.
COMMON_MODULES = (
    "bisect",
    "collections",
    "functools",
    "heapq",
    "itertools",
    "json",
    "math",
    "re",
    "string",
    "typing",
)


def end_with(launcher: _socket.socket) -> None:
    """While it imports it does not read, so the kernel must end it if the launcher goes."""
    for setting in (SET_OWNER, -os.getpgrp()), (SET_SIGNAL, _signal.SIGKILL), (SET_FLAGS, os.O_ASYNC):
        confine.take([confine.step("fcntl", launcher.fileno(), *setting)])
    # Raises if it has gone already.
    launcher.send(b"")


def forget_own_imports() -> None:
    """A job then imports these afresh, or its own files of the same names, as under a new interpreter."""
    for name in sys.modules.keys() - STARTED_WITH:
        del sys.modules[name]
    sys.path_importer_cache.pop(sys.path.pop(0), None)


def forget_own_tunable() -> None:
    """setup.rs has added one to the end of this variable."""
    operators = os.environ.pop("GLIBC_TUNABLES").rpartition(":")[0]
    if operators:
        os.environ["GLIBC_TUNABLES"] = operators


def add_operators_user_site() -> None:
    """In a sandbox a hook does this, with the same result: it comes before the system's packages."""
    base = os.environ.get("SHUTFAST_USER_BASE")
    if base and site.ENABLE_USER_SITE:
        before = list(sys.path)
        site.addsitedir(site.getusersitepackages().replace(site.getuserbase(), base, 1))
        added = [entry for entry in sys.path if entry not in before]
        at = job.first_package_folder(before)
        sys.path[:] = before[:at] + added + before[at:]


def has_child() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def preload(modules: list[str]) -> None:
    """Refuses what a fork could not have a copy of to itself. The interpreter's own start counts too."""
    add_operators_user_site()
    for name in [*COMMON_MODULES, *modules]:
        __import__(name)
    gc.collect()
    # The standard three, the launcher's socket and the listing itself.
    if len(os.listdir("/proc/self/fd")) != 5:
        raise RuntimeError("a module keeps a file or socket open, which forks would share")
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        raise RuntimeError("a module starts a thread, which forks would not have")
    if has_child():
        raise RuntimeError("a module starts a process, which would run outside every sandbox")
    with open("/proc/self/smaps") as maps:
        if any(line.startswith("VmFlags:") and "sh" in line.split() for line in maps):
            raise RuntimeError("a module maps shared memory, through which forks could reach each other")


def preload_or_end(launcher: _socket.socket, modules: list[str]) -> None:
    complaints = os.open("/tmp", os.O_TMPFILE | os.O_RDWR)
    os.dup2(complaints, 2)
    os.close(complaints)
    try:
        preload(modules)
    except BaseException as error:
        start = max(0, os.fstat(2).st_size - MAX_COMPLAINT_CHARACTERS)
        said = os.pread(2, MAX_COMPLAINT_CHARACTERS, start).decode(errors="replace")
        fork.say(launcher, f"{type(error).__name__}: {error} {said}".strip())
        os.killpg(0, _signal.SIGKILL)
    job.flushed(sys.stdout, sys.stderr)
    os.dup2(1, 2)


def main() -> None:
    launcher = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    end_with(launcher)
    forget_own_imports()
    forget_own_tunable()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    modules, sys.argv = sys.argv[1:], [""]
    job.open_streams_as_pipes()
    preload_or_end(launcher, modules)
    runner = job.JobRunner()
    forker = fork.Forker(launcher, runner)
    # Or a fork's first collection would copy every object.
    gc.collect()
    gc.freeze()
    for _ in range(REHEARSALS):
        forker.rehearse()
        runner.rehearse()
    gc.freeze()
    confine.take([confine.step("fcntl", launcher.fileno(), SET_FLAGS, 0)])
    fork.say(launcher, "")
    # The launcher replaces the template when one of these changes.
    fork.say(launcher, "\n".join([sys.executable, *sys.path]))
    forker.serve()


if __name__ == "__main__":
    main()
