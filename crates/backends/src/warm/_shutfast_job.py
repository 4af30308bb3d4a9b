"""A confined fork of the template: waits for a job, and does it as a new interpreter would.

From here on it is as untrusted as any workload. A job is its three streams, and words parted by NUL: the tag,
whether to leave a successor, the folder, the program, the count of arguments, those, and the environment.
"""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _socket
import _weakref
import atexit
import builtins
import ctypes
import gc
import io
import os
import site
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

MOST_FILES = 32
TAG_LIMIT = 10
FLUSH_FAILED = 120


def receive(line: _socket.socket) -> tuple[bytes, list[int]] | None:
    header, attached, _, _ = line.recvmsg(4, _socket.CMSG_SPACE(4 * MOST_FILES), _socket.MSG_CMSG_CLOEXEC)
    if not header:
        return None
    length = int.from_bytes(header, "little")
    return line.recv(length, _socket.MSG_WAITALL), memoryview(attached[0][2]).cast("i").tolist()


def freshen() -> None:
    """Gives this fork random state of its own. `random` does that by itself."""
    loaded: Any = sys.modules
    if "numpy.random" in loaded:
        loaded["numpy.random"].seed()
    if "torch" in loaded:
        loaded["torch"].seed()
    if "_ssl" in loaded:
        loaded["_ssl"].RAND_add(os.urandom(32), 32)
    if "tempfile" in loaded:
        loaded["tempfile"]._name_sequence = loaded["tempfile"].tempdir = None
    if "multiprocessing.process" in loaded:
        loaded["multiprocessing.process"].current_process().authkey = os.urandom(32)


def leave_successor(line: _socket.socket) -> bool:
    """Forks a copy to wait for the sandbox's next job. True in that copy. With no room there is none."""
    with suppress(OSError):
        if parent := os.fork():
            os.waitpid(parent, 0)
            return False
        with suppress(OSError):
            if os.fork() == 0:
                os.setsid()
                freshen()
                line.sendall(bytes(ctypes.c_int(os.getpid())))
                return True
        os._exit(0)
    return False


def serve(line: _socket.socket, libc: ctypes.CDLL) -> NoReturn:
    preloaded = set(sys.modules)
    while True:
        message, streams = receive(line) or os._exit(0)
        tag, has_successor, folder, program, count, *words = os.fsdecode(message).split("\0")
        if not (has_successor and leave_successor(line)):
            break
        for stream in streams:
            os.close(stream)
    # Releases of Python disagree on how `resource` takes a number this large.
    if libc.setrlimit(TAG_LIMIT, (ctypes.c_ulong * 2)(int(tag), int(tag))) != 0:
        raise OSError(ctypes.get_errno(), "could not set the run's tag")
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    argv, env = words[: int(count)], dict(word.split("=", 1) for word in words[int(count) :])
    os.chdir(folder)
    if not settle_in(program, argv, env):
        # So that the report does not call the run warm.
        line.sendall(bytes(ctypes.c_int(-os.getpid())))
        os.execve(program, argv, env)
    line.close()
    leave(run(argv), preloaded, libc)


def settle_in(program: str, argv: list[str], env: dict[str, str]) -> bool:
    """Makes what Python makes as it starts. False if only a real start would give the right result."""
    is_beside = os.path.dirname(program) == os.path.dirname(sys.executable) or (
        argv[0] == "python" and sys.prefix == sys.base_prefix
    )
    is_code = argv[1] == "-c"
    is_source = is_code or (
        argv[1].endswith(".py") and os.path.isfile(argv[1]) and os.access(argv[1], os.R_OK)
    )
    if not (is_beside and is_source and os.path.samefile(program, sys.executable)):
        return False
    search = [os.path.abspath(entry) for entry in env.get("PYTHONPATH", "").split(":") if "PYTHONPATH" in env]
    if "SHUTFAST_READ_ONLY_VENV" not in env:
        # The hook then only adds the operator's user site, which the template has already.
        search = [entry for entry in search if entry != env.get("SHUTFAST_USER_SITE_HOOK")]
    first = ["" if is_code else os.path.dirname(os.path.realpath(argv[1])), *search]
    user_site = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    new_site = [folder for folder in user_site if os.path.isdir(folder) and folder not in sys.path]
    has_own_settings = "matplotlib" in sys.modules and os.path.exists("matplotlibrc")
    if has_own_settings or any(map(hides_a_module, first + new_site)):
        return False
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())
    rest = [entry for entry in sys.path if entry not in first]
    at = next((at for at, entry in enumerate(rest) if entry.endswith("-packages")), len(rest))
    sys.path[:] = first + rest[:at] + new_site + rest[at:]
    for entry in first + user_site:
        sys.path_importer_cache.pop(entry, None)
    for folder in new_site:
        site.addsitedir(folder)
    sys.argv, sys.orig_argv = ["-c", *argv[3:]] if is_code else argv[1:], argv
    reopen_streams()
    return True


def hides_a_module(folder: str) -> bool:
    """Whether a new interpreter would find something here in place of what the template has loaded."""
    try:
        names = {name.partition(".")[0] for name in os.listdir(folder or ".") if is_module(folder, name)}
    except OSError:
        return False
    elsewhere = (name for name in names & sys.modules.keys() if not is_from(folder, sys.modules[name]))
    return any(elsewhere) or not names.isdisjoint(("sitecustomize", "usercustomize"))


def is_module(folder: str, name: str) -> bool:
    is_package = name in sys.modules and os.path.exists(os.path.join(folder, name, "__init__.py"))
    return is_package or name.endswith((".py", ".pyc", ".so"))


def is_from(folder: str, module: ModuleType) -> bool:
    return bool(folder) and str(getattr(module, "__file__", "")).startswith(f"{folder}/")


def reopen_streams() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, f"__{name}__")
        buffering = 0 if old.write_through and number else -1
        binary = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        raw: Any = getattr(binary, "raw", binary)
        raw.name = f"<{name}>"
        new: Any = io.TextIOWrapper(
            binary, old.encoding, old.errors, "\n", old.line_buffering, old.write_through
        )
        new.mode = old.mode
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(argv: list[str]) -> int:
    """The exit status, or minus the signal to end by."""
    sys.modules["__main__"] = ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    names.update(__builtins__=builtins, __loader__=BuiltinImporter, __annotations__={})
    try:
        source: str | bytes
        if argv[1] == "-c":
            source, path = argv[2], "<string>"
        else:
            path = os.path.abspath(argv[1])
            names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), names)
    except SystemExit as leaving:
        return status_of(leaving)
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        try:
            sys.excepthook(type(error), error.with_traceback(frames), frames)
        except SystemExit as leaving:
            return status_of(leaving)
        except BaseException:
            sys.__excepthook__(type(error), error, frames)
        return -_signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        code = leaving.code or 0
        return code & 0xFF if ctypes.c_long(code).value == code else 0xFF
    with suppress(Exception):
        print(leaving.code, file=sys.stderr)
    return 1


class Names:
    """Kept among a module's names, so that it lasts as long as they do."""

    def __init__(self, module: ModuleType) -> None:
        self.all = vars(module)
        self.all["__names__"] = self


def leave(status: int, preloaded: set[str], libc: ctypes.CDLL) -> NoReturn:
    """An interpreter's end, for the job's own objects only. Undoing the preloaded ones is slow."""
    try:
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        if not flushed(sys.stdout, sys.stderr):
            status = FLUSH_FAILED
        # A collection could close a file before the buffer that wraps it.
        flushed(*(each for each in gc.get_objects() if isinstance(each, _io._IOBase)))
        main = _weakref.ref(Names(sys.modules.pop("__main__")))
        for name in sys.modules.keys() - preloaded:
            del sys.modules[name]
        gc.collect()
        # Something that was preloaded still holds them.
        if survivor := main():
            for name in reversed([name for name in survivor.all if not name.startswith("__")]):
                survivor.all.pop(name, None)
            gc.collect()
        flushed(sys.stdout, sys.stderr)
    finally:
        libc.fflush(None)
        if status < 0:
            _signal.signal(-status, _signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status & 0xFF)


def flushed(*files: Any) -> bool:
    succeeded = True
    for file in files:
        try:
            if file is not None and not getattr(file, "closed", False):
                file.flush()
        except Exception:
            succeeded = False
    return succeeded
