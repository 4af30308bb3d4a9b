"""The magics that run no shell code. Each takes its line, and a cell magic its body too."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import re
import runpy
import shlex
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType

from . import packages, results, session
from .session import UsageError

# The host or `timing` handles these.
OTHER_LINE_MAGICS = "cat conda cp ls mkdir mv pip prun rm rmdir sx time timeit uv"
OTHER_CELL_MAGICS = "bash capture prun python script sh time timeit"
MAX_SUMMARY_CHARACTERS = 60

previous_folder: str | None = None


def run(name: str, line: str, body: str | None, frame: FrameType) -> object:
    if body is None and name in ("pinfo", "pinfo2", "pdoc", "psource"):
        describe(line, name in ("pinfo2", "psource"), frame)
        return None
    if body is None and name in LINE_MAGICS:
        return LINE_MAGICS[name](line)
    if body is not None and name in CELL_MAGICS:
        return CELL_MAGICS[name](line, body)
    if body is None and name in [*CELL_MAGICS, *OTHER_CELL_MAGICS.split()]:
        raise UsageError(f"`%{name}` is not a line magic; write `%%{name}`, with its text on the lines below")
    mark = "%" if body is None else "%%"
    raise UsageError(f"there is no magic `{mark}{name}` here. {listing()}")


def listing() -> str:
    line = " ".join(f"%{name}" for name in sorted([*LINE_MAGICS, *OTHER_LINE_MAGICS.split()]))
    cell = " ".join(f"%%{name}" for name in sorted([*CELL_MAGICS, *OTHER_CELL_MAGICS.split()]))
    return f"The magics are {line} {cell}, and `!command` runs any shell command."


def register(function: Callable[..., object], kind: str, name: str) -> None:
    if "line" in kind:
        LINE_MAGICS[name] = function
    if "cell" in kind:
        CELL_MAGICS[name] = function


def words_of(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"(^|\s)#[^'\"]*$", "", line))
    except ValueError as error:
        raise UsageError(f"cannot split `{line}` into words: {error}") from None


def path_in(words: list[str]) -> str:
    """Spaces in a path need no quotes."""
    return os.path.expanduser(" ".join(words))


def ignore(_line: str) -> None:
    """For settings of a notebook's front end, which have no meaning here."""


def cd(line: str) -> None:
    global previous_folder
    words = words_of(line)
    target = path_in([word for word in words if word != "-q"] or ["~"])
    here = None
    # The working folder may have been removed.
    with contextlib.suppress(FileNotFoundError):
        here = os.getcwd()
    os.chdir((previous_folder or ".") if target == "-" else target)
    previous_folder = here
    if "-q" not in words:
        print(os.getcwd())


def env(line: str) -> object:
    if not line:
        return dict(os.environ)
    # The gate ends the name at these same characters, and at no other white space.
    name, *value = re.split(r"[ \t]*=[ \t]*|[ \t]+", line, maxsplit=1)
    if not value:
        if name not in os.environ:
            raise UsageError(f"the environment has no variable `{name}`")
        return os.environ[name]
    os.environ[name] = value[0]
    print(f"env: {name}={value[0]}")
    return None


def writefile(line: str, body: str) -> None:
    words = words_of(line)
    path = path_in([word for word in words if word not in ("-a", "--append")])
    if not path:
        raise UsageError("`%%writefile` needs the file's name")
    appends = "-a" in words or "--append" in words
    action = "Writing"
    if os.path.exists(path):
        action = "Appending to" if appends else "Overwriting"
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "a" if appends else "w", encoding="utf-8") as file:
        file.write(body if body.endswith("\n") else body + "\n")
    print(action, path)
    packages.refresh()


def run_file(line: str) -> None:
    """Runs a file or a module as a script, and then keeps its variables."""
    words = words_of(line)
    flags = []
    while words and words[0] in ("-i", "-m", "-n", "-e", "-t"):
        flags.append(words.pop(0))
    if not words:
        raise UsageError("`%run` needs a Python file's name")
    path = os.path.expanduser(words[0])
    if path.endswith((".ipynb", ".ipy")):
        raise UsageError("`%run` takes only plain Python; send the notebook's cells as runs of their own")
    if not os.path.exists(path) and os.path.exists(f"{path}.py"):
        path += ".py"
    script = ModuleType(os.path.basename(path).partition(".")[0] if "-n" in flags else "__main__")
    names = session.variables if "-i" in flags else vars(script)
    with as_script(script if "-i" not in flags else sys.modules["__main__"], [path, *words[1:]]):
        try:
            if "-m" in flags:
                names = runpy.run_module(words[0], run_name="__main__", alter_sys=True)
            else:
                with open(path, "rb") as file:
                    code = compile(file.read(), path, "exec", dont_inherit=True)
                exec(code, names)
        except SystemExit as leaving:
            if leaving.code:
                raise
        finally:
            session.variables.update({key: value for key, value in names.items() if not key.startswith("__")})


@contextlib.contextmanager
def as_script(module: ModuleType, argv: list[str]) -> Iterator[None]:
    """Makes `module` the main one for a while, since `pickle` and `unittest` look there."""
    folder = os.path.dirname(os.path.abspath(argv[0]))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, sys, "argv", sys.argv)
        stack.callback(setattr, sys, "path", sys.path)
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        if module is sys.modules["__main__"]:
            stack.callback(vars(module).pop, "__file__", None)
        sys.argv = argv
        sys.path = [folder, *sys.path]
        sys.modules["__main__"] = module
        module.__file__ = argv[0]
        yield


def user_variables(line: str = "") -> list[str]:
    """The names of the variables, or of those whose types `line` lists."""
    kinds = words_of(line)
    named = (name for name in session.variables if not name.startswith("_") and name != "get_ipython")
    return sorted(name for name in named if not kinds or type(session.variables[name]).__name__ in kinds)


def who(line: str) -> None:
    print("\t".join(user_variables(line)) or "Interactive namespace is empty.")


def whos(line: str) -> None:
    rows = [("Variable", "Type", "Data/Info")]
    for name in user_variables(line):
        value = session.variables[name]
        is_array = hasattr(type(value), "shape")
        summary = (
            f"shape {value.shape}" if is_array else " ".join(str(value)[:MAX_SUMMARY_CHARACTERS].split())
        )
        rows.append((name, type(value).__name__, summary))
    name_width = max(len(row[0]) for row in rows)
    type_width = max(len(row[1]) for row in rows)
    for name, kind, summary in rows:
        print(f"{name:{name_width}}   {kind:{type_width}}   {summary}")


def reset(line: str) -> None:
    if any(not word.startswith("-") for word in words_of(line)):
        raise UsageError("`%reset` removes all variables here; use `del` or `%reset_selective` for some")
    reset_selective("")


def reset_selective(line: str) -> None:
    pattern = " ".join(word for word in words_of(line) if word != "-f")
    for name in list(session.variables):
        if not name.startswith("__") and name != "get_ipython" and re.search(pattern, name):
            del session.variables[name]
    vars(sys.modules["builtins"]).pop("_", None)
    gc.collect()


def load_ext(line: str) -> None:
    for name in words_of(line):
        if name != "autoreload":
            raise UsageError(f"the extension `{name}` needs IPython's own shell; import it as a library")


def autoreload(line: str) -> None:
    from . import autoreload

    autoreload.set_mode(" ".join(words_of(line)))


def describe(name: str, with_source: bool, frame: FrameType) -> None:
    try:
        value = eval(name, frame.f_globals, frame.f_locals)
    except (NameError, AttributeError):
        print(f"Object `{name}` not found.")
        return
    facts: dict[str, Callable[[], object]] = {
        "Signature": lambda: f"{name}{inspect.signature(value)}",
        "Type": lambda: type(value).__name__,
        "String form": lambda: None if callable(value) else str(value)[:200],
        "File": lambda: inspect.getfile(value),
        "Docstring": lambda: inspect.getdoc(value),
        "Source": lambda: "\n" + inspect.getsource(value) if with_source else None,
    }
    for label, find in facts.items():
        # Few values have all of these.
        with contextlib.suppress(OSError, TypeError, ValueError):
            if fact := find():
                print(f"{label}: {fact}")


def shown_as(media_type: str) -> Callable[[str, str], None]:
    return lambda _line, body: results.send({"text/plain": body, media_type: body})


LINE_MAGICS: dict[str, Callable[..., object]] = {
    "aimport": ignore,
    "autoreload": autoreload,
    "cd": cd,
    "config": ignore,
    "env": env,
    "load_ext": load_ext,
    "lsmagic": lambda _line: print(listing()),
    "matplotlib": ignore,
    "pwd": lambda _line: os.getcwd(),
    "reload_ext": load_ext,
    "reset": reset,
    "reset_selective": reset_selective,
    "run": run_file,
    "set_env": env,
    "who": who,
    "who_ls": user_variables,
    "whos": whos,
    "xmode": ignore,
}
CELL_MAGICS: dict[str, Callable[..., object]] = {
    "file": writefile,
    "html": shown_as("text/html"),
    "HTML": shown_as("text/html"),
    "javascript": shown_as("application/javascript"),
    "js": shown_as("application/javascript"),
    "latex": shown_as("text/latex"),
    "markdown": shown_as("text/markdown"),
    "svg": shown_as("image/svg+xml"),
    "writefile": writefile,
}
