"""The calls that the host rewrites shell lines and magics into, and what `get_ipython()` returns."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import cells, session, shell, values
from .session import UsageError

if TYPE_CHECKING:
    from .values import Parts

PIP_INSTALL = re.compile(r"\bpip[\d.]* +install\b")
# The host turns these into shell code.
SHELL_MAGICS = [
    "cat",
    "conda",
    "cp",
    "ll",
    "ls",
    "mamba",
    "micromamba",
    "mkdir",
    "mv",
    "pip",
    "rm",
    "rmdir",
    "uv",
]
CODE_MAGICS = ("capture", "prun", "time", "timeit")


def script_of(parts: Parts, frame: FrameType) -> tuple[str, dict[str, str]]:
    if session.is_gated:
        return values.as_judged(parts, frame)
    return values.as_text(parts, frame), {}


def run_line(code: str, variables: dict[str, str], frame: FrameType) -> None:
    status = shell.run("bash", code, variables, sys.stdout, sys.stderr)
    if PIP_INSTALL.search(code):
        session.failed_install = (frame.f_lineno, status & 0xFF) if status else None


def system(parts: Parts) -> None:
    """`!command`"""
    frame = sys._getframe(1)
    code, variables = script_of(parts, frame)
    if code.startswith(("pip ", "pip3 ")) and shell.is_own_python_first():
        code = shell.with_own_pip(code, variables)
    run_line(code, variables, frame)


def pip(parts: Parts) -> None:
    """`%pip`"""
    frame = sys._getframe(1)
    code, variables = script_of(parts, frame)
    run_line(shell.with_own_pip(code, variables), variables, frame)


def output_of(parts: Parts) -> shell.OutputLines:
    """`lines = !command`"""
    output = io.StringIO()
    shell.run("bash", *script_of(parts, sys._getframe(1)), output, output)
    return shell.OutputLines(output.getvalue().splitlines())


def script(language: str, parts: Parts, options: str) -> None:
    """`%%bash` and the like."""
    code, variables = script_of(parts, sys._getframe(1))
    if "--bg" in options:
        shell.start(language, code, variables)
        return
    names = dict(re.findall(r"--(out|err)[= ](\w+)", options))
    streams: dict[str, Any] = {"out": sys.stdout, "err": sys.stderr}
    streams.update({stream: io.StringIO() for stream in names})
    status = shell.run(language, code, variables, streams["out"], streams["err"])
    for stream, name in names.items():
        session.variables[name] = streams[stream].getvalue()
    if status and "--no-raise-error" not in options:
        raise sys.modules["subprocess"].CalledProcessError(status, language)


def magic(name: str, parts: Parts, body: str | None) -> object:
    """Any magic that runs neither shell code nor Python code of the cell's."""
    from . import magics

    frame = sys._getframe(1)
    return magics.run(name, values.as_text(parts, frame), body, frame)


def code_magic(name: str, options: str, setup: str, code: str) -> object:
    """`%time` and the like. The first line of `code` is the magic's own line."""
    from . import timing

    frame = sys._getframe(1)
    place = frame.f_code.co_filename
    padding = "\n" * (frame.f_lineno - 1)
    code = padding + cells.dedented(code)
    cells.note_rewritten_lines(code, place)
    session.rewritten_lines[place].add(frame.f_lineno)
    return getattr(timing, name)(options, padding + setup, code, frame)


class IPythonShell:
    """Has the methods that exported notebooks call. The host has not read their arguments."""

    def __init__(self) -> None:
        self.user_ns = session.variables
        self.user_global_ns = session.variables
        self.config: dict[str, object] = {}

    def system(self, cmd: str) -> None:
        system(self.unjudged(cmd, f"!{cmd}"))

    def getoutput(self, cmd: str, split: bool = True) -> object:
        lines = output_of(self.unjudged(cmd, f"lines = !{cmd}"))
        return lines if split else lines.n

    def run_line_magic(self, magic_name: str, line: str = "") -> object:
        if magic_name in ("sx", "system"):
            return self.getoutput(line)
        if magic_name in SHELL_MAGICS:
            program = "ls -l" if magic_name == "ll" else magic_name
            run = pip if program == "pip" else system
            run(self.unjudged(f"{program} {line}", f"%{magic_name} {line}"))
            return None
        return self.run_magic(magic_name, line, None)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> object:
        if magic_name in ("bash", "sh"):
            self.refuse_if_gated(f"%%{magic_name}")
            script(magic_name, [cell], line)
            return None
        return self.run_magic(magic_name, line, cell)

    def magic(self, arg_s: str) -> object:
        name, _, line = arg_s.lstrip("%").partition(" ")
        return self.run_line_magic(name, line)

    def run_cell(self, raw_cell: str, **_options: object) -> None:
        cells.run(raw_cell, None, "<string>")

    def register_magic_function(
        self, func: Callable[..., object], magic_kind: str = "line", magic_name: str | None = None
    ) -> None:
        from . import magics

        magics.register(func, magic_kind, magic_name or func.__name__)

    def run_magic(self, name: str, line: str, body: str | None) -> object:
        from . import magics, timing

        frame = user_frame()
        if name not in CODE_MAGICS:
            return magics.run(name, line, body, frame)
        if body is not None:
            return getattr(timing, name)(line, "", body, frame)
        options = re.match(r"(-[nrpls] *\w+ +|-[oq]+ +)*", line)
        end = options.end() if options else 0
        return getattr(timing, name)(line[:end], "", line[end:], frame)

    def unjudged(self, command: str, spelling: str) -> Parts:
        """A command that the gate has not seen, with Python's values in it."""
        self.refuse_if_gated(spelling)
        pieces = enumerate(re.split(r"((?<![${])\{[^{}]+\}|\$[^\W\d]\w*)", command))
        parts: Parts = [(piece, "", "") if at % 2 else piece for at, piece in pieces]
        return [values.as_text(parts, user_frame())]

    def refuse_if_gated(self, spelling: str) -> None:
        if session.is_gated:
            raise UsageError(
                f"the gate must read shell code before the cell runs, so write it as `{spelling}`"
            )


def user_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame


ipython_shell = IPythonShell()
