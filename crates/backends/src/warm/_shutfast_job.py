"""A confined fork of the template: waits for a job, and does it as a new interpreter would.

From here on it is as untrusted as any workload. A job is its three streams, and words parted by NUL: the tag,
whether to leave a successor, the folder, the program, the count of arguments, those, and the environment.
"""

from __future__ import annotations

import _io
import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import _weakref
import builtins
import ctypes
import gc
import io
import os
import site
import stat
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from os import _exit, getpid, kill
from types import FunctionType, ModuleType

from _shutfast_depth import CallDepth
from _shutfast_pages import TemplatePages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

# Graders disable built-in functions and those of `os`, which this module needs after the job.
__builtins__ = dict(vars(builtins))  # type: ignore[assignment]

ATTACHMENT_BYTES = _socket.CMSG_SPACE(4 * 32)
TAG_LIMIT = 10
FLUSH_FAILED = 120
REHEARSAL = "rehearsal.py"
MAIN_HAS_ANNOTATIONS = sys.version_info < (3, 14)
LAST_ERROR_NAMES = ("last_type", "last_value", "last_traceback", "last_exc")
DEPTH = CallDepth()


def receive(line: _socket.socket) -> tuple[bytes, list[int]] | None:
    header, attached, _, _ = line.recvmsg(4, ATTACHMENT_BYTES, _socket.MSG_CMSG_CLOEXEC)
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


def open_streams_as_pipes() -> None:
    """A job's streams are pipes, so objects that were made for any pipes serve it as they are."""
    nothing = os.dup(1)
    reading, writing = os.pipe()
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(writing if number else reading, number)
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
        os.dup2(nothing, number)
    for file in nothing, reading, writing:
        os.close(file)


def first_package_folder(path: list[str]) -> int:
    return next((at for at, entry in enumerate(path) if entry.endswith("-packages")), len(path))


def leave_successor(line: _socket.socket) -> bool:
    """Forks a copy to wait for the sandbox's next job. True in that copy. With no room there is none."""
    try:
        if parent := os.fork():
            os.waitpid(parent, 0)
            return False
    except OSError:
        return False
    try:
        if os.fork() == 0:
            os.setsid()
            freshen()
            line.sendall(bytes(ctypes.c_int(os.getpid())))
            return True
    except OSError:
        pass
    os._exit(0)


class JobRunner:
    """Made in the template, once it has done its imports."""

    def __init__(self) -> None:
        self.preloaded = set(sys.modules)
        # Those that most jobs have, in the same order.
        self.variables = [f"{name}={value}" for name, value in sorted(os.environ.items())]
        self.search = search_path()
        given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":")]
        self.rest_of_path = [entry for entry in sys.path if entry not in given]
        self.user_site = site.getusersitepackages() if site.ENABLE_USER_SITE else None
        self.libc = ctypes.CDLL(None, use_errno=True)
        self.set_limit = self.libc.setrlimit
        self.flush_c_streams = self.libc.fflush
        self.tag = (ctypes.c_ulong * 2)()
        self.pages = TemplatePages()

    def rehearse(self) -> None:
        """Does a job of no consequence and undoes it, so that forks find Python's caches filled."""
        main, path = sys.modules["__main__"], list(sys.path)
        argv = [sys.executable, f"{os.path.dirname(__file__)}/{REHEARSAL}"]
        source = self.settle_in(argv[0], argv, list(self.variables))
        if source is not None:
            run(argv, source)
            self.release_objects()
        sys.modules["__main__"], sys.path[:], sys.argv = main, path, [""]

    def serve(self, line: _socket.socket, spare_bytes: int) -> NoReturn:
        self.pages.copy_while_idle(line.fileno(), spare_bytes)
        while True:
            message, streams = receive(line) or os._exit(0)
            tag, has_successor, folder, program, count, *words = os.fsdecode(message).split("\0")
            if not (has_successor and leave_successor(line)):
                break
            for stream in streams:
                os.close(stream)
        # Releases of Python disagree on how `resource` takes a number this large.
        self.tag[0] = self.tag[1] = int(tag)
        if self.set_limit(TAG_LIMIT, self.tag) != 0:
            raise OSError(ctypes.get_errno(), "could not set the run's tag")
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        argv, variables = words[: int(count)], words[int(count) :]
        os.chdir(folder)
        source = self.settle_in(program, argv, variables)
        if source is None:
            # So that the report does not call the run warm.
            line.sendall(bytes(ctypes.c_int(-os.getpid())))
            os.execve(program, argv, dict(word.split("=", 1) for word in variables))
        line.close()
        self.leave(run(argv, source))

    def settle_in(self, program: str, argv: list[str], variables: list[str]) -> str | bytes | None:
        """Makes what Python makes as it starts, and returns the source. None if only a real start will do."""
        if program != sys.executable and not is_this_python(program, argv[0]):
            return None
        is_code = argv[1] == "-c"
        script = read_code(argv[2]) if is_code else read_script(argv[1])
        if script is None:
            return None
        source, script_folder = script
        search = self.search
        if variables != self.variables:
            set_environment(dict(word.split("=", 1) for word in variables))
            search = search_path()
        first = [script_folder, *search]
        sys.path[:] = [entry for entry in self.rest_of_path if entry not in search]
        new_site = []
        if self.user_site and self.user_site not in sys.path and os.access(self.user_site, os.X_OK):
            new_site.append(self.user_site)
        if "matplotlib" in sys.modules and os.path.exists("matplotlibrc"):
            return None
        for folder in first + new_site:
            if hides_a_module(folder):
                return None
            sys.path_importer_cache.pop(folder, None)
        if new_site:
            sys.path.insert(first_package_folder(sys.path), new_site[0])
            site.addsitedir(new_site[0])
        sys.path[:0] = first
        sys.argv, sys.orig_argv = ["-c", *argv[3:]] if is_code else argv[1:], argv
        return source

    def release_objects(self) -> None:
        # A collection could close a file before the buffer that wraps it.
        # `isinstance` would run a proxy's code.
        flushed(*[each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)])
        main = _weakref.ref(Names(sys.modules.pop("__main__")))
        while (newest := next(reversed(sys.modules), "sys")) not in self.preloaded:
            del sys.modules[newest]
        gc.collect()
        # Something that was preloaded still holds them, unless a daemon thread does, which may yet use them.
        if (survivor := main()) and not _thread._count():
            for name in reversed([name for name in survivor.all if not name.startswith("__")]):
                survivor.all.pop(name, None)
            gc.collect()
        flushed(sys.stdout, sys.stderr)

    def leave(self, status: int) -> NoReturn:
        """An interpreter's end, for the job's own objects only. Undoing the preloaded ones is slow."""
        try:
            if "threading" in sys.modules:
                sys.modules["threading"]._shutdown()
            if "atexit" in sys.modules:
                sys.modules["atexit"]._run_exitfuncs()
            if not flushed(sys.stdout, sys.stderr):
                status = FLUSH_FAILED
            if status:
                for name in LAST_ERROR_NAMES:
                    vars(sys).pop(name, None)
            self.release_objects()
        finally:
            self.flush_c_streams(None)
            if status < 0:
                _signal.signal(-status, _signal.SIG_DFL)
                kill(getpid(), -status)
            self.pages.free_after_exit()
            _exit(status & 0xFF)


def set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def is_this_python(program: str, name: str) -> bool:
    is_beside = os.path.dirname(program) == os.path.dirname(sys.executable) or (
        name == "python" and sys.prefix == sys.base_prefix
    )
    return is_beside and os.path.samefile(program, sys.executable)


def read_code(code: str) -> tuple[str, str] | None:
    """As `read_script`, for `-c`. Whether its code may be indented depends on the release of Python."""
    return None if code.lstrip("\r\n").startswith((" ", "\t")) else (code, "")


def read_script(path: str) -> tuple[bytes, str] | None:
    """The source, and the folder that the file really is in. None unless it is a plain source file."""
    try:
        if not (path.endswith(".py") and stat.S_ISREG(os.stat(path).st_mode)):
            return None
        with _io.FileIO(path) as file:
            real = os.readlink(f"/proc/self/fd/{file.fileno()}")
            source = file.readall()
        # `compile` and a real start treat other encodings and NUL differently.
        if "\0" in source.decode():
            return None
    except (OSError, UnicodeDecodeError):
        return None
    return source, real.rpartition("/")[0] or "/"


def search_path() -> list[str]:
    entries = os.environ.get("PYTHONPATH")
    if not entries:
        return []
    search = list(dict.fromkeys(os.path.abspath(entry) for entry in entries.split(":")))
    hook = os.environ.get("SHUTFAST_USER_SITE_HOOK")
    if hook in search and "SHUTFAST_READ_ONLY_VENV" not in os.environ:
        # The hook then only adds the operator's user site, which the template has already.
        search.remove(hook)
    return search


def hides_a_module(folder: str) -> bool:
    """Whether a new interpreter would find something here in place of what the template has loaded."""
    try:
        entries = os.listdir(folder or ".")
    except OSError:
        return False
    for entry in entries:
        name = entry.partition(".")[0]
        is_hook = name in ("sitecustomize", "usercustomize")
        is_elsewhere = name in sys.modules and not is_from(folder, sys.modules[name])
        if (is_hook or is_elsewhere) and is_module(folder, entry):
            return True
    return False


def is_module(folder: str, entry: str) -> bool:
    return entry.endswith((".py", ".pyc", ".so")) or os.path.exists(
        os.path.join(folder, entry, "__init__.py")
    )


def is_from(folder: str, module: ModuleType) -> bool:
    return bool(folder) and str(getattr(module, "__file__", "")).startswith(f"{folder}/")


def run(argv: list[str], source: str | bytes) -> int:
    """The exit status, or minus the signal to end by."""
    sys.modules["__main__"] = ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    if MAIN_HAS_ANNOTATIONS:
        names["__annotations__"] = {}
    names.update(__builtins__=builtins, __loader__=BuiltinImporter)
    path = "<string>"
    if argv[1] != "-c":
        path = argv[1] if argv[1].startswith("/") else os.path.abspath(argv[1])
        names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    counter = DEPTH.counter
    # The template's frames lie beneath the job's, and must not count toward its recursion limit.
    own_depth = counter.value - DEPTH.value_with_no_call()
    try:
        counter.value -= own_depth
        # Unlike `exec`, a function adds no call of its own.
        FunctionType(compile(source, path, "exec", dont_inherit=True), names)()
        return 0
    except SystemExit as leaving:
        return status_of(leaving)
    except BaseException as error:
        uncaught = without_own_frame(error)
    finally:
        counter.value += own_depth
    return report(uncaught)


def without_own_frame(error: BaseException) -> BaseException:
    return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)


def report(error: BaseException) -> int:
    """Does what Python does with an uncaught exception. Returns as `run` does."""
    details = type(error), error, error.__traceback__
    vars(sys).update(zip(LAST_ERROR_NAMES, (*details, error)))  # noqa: B905
    try:
        sys.excepthook(*details)
    except SystemExit as leaving:
        return status_of(leaving)
    except BaseException as failure:
        complain("Error in sys.excepthook:")
        sys.__excepthook__(type(failure), without_own_frame(failure), failure.__traceback__)
        complain("\nOriginal exception was:")
        sys.__excepthook__(*details)
    return -_signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def complain(message: object) -> None:
    try:  # noqa: SIM105
        print(message, file=sys.stderr or sys.__stderr__)
    except Exception:
        pass


def status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        code = leaving.code or 0
        return code & 0xFF if ctypes.c_long(code).value == code else 0xFF
    complain(leaving.code)
    return 1


class Names:
    """Kept among a module's names, so that it lasts as long as they do."""

    def __init__(self, module: ModuleType) -> None:
        self.all = vars(module)
        self.all["__names__"] = self


def flushed(*files: Any) -> bool:
    succeeded = True
    for file in files:
        try:
            if file is not None and not getattr(file, "closed", False):
                file.flush()
        except Exception:
            succeeded = False
    return succeeded
