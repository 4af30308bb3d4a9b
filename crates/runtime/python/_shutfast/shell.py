"""Runs a cell's shell code."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, List

from . import packages, session

# Linux takes 128 KiB in one argument, and a character may have four bytes.
MAX_ARGUMENT_CHARACTERS = 32_000


class OutputLines(List[str]):
    """What `lines = !command` gives, with the attributes that IPython's has."""

    @property
    def s(self) -> str:
        return " ".join(self)

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def l(self) -> list[str]:  # noqa: E743
        return list(self)

    @property
    def p(self) -> list[Path]:
        return [Path(line) for line in self if os.path.exists(line)]

    def grep(self, pattern: str, prune: bool = False) -> OutputLines:
        return OutputLines(line for line in self if bool(re.search(pattern, line, re.IGNORECASE)) != prune)

    def fields(self, *numbers: int) -> list[Any]:
        rows = [line.split() for line in self]
        if not numbers:
            return rows
        return OutputLines(" ".join(row[at] for at in numbers if -len(row) <= at < len(row)) for row in rows)


def command_for(shell: str, script: str) -> list[str]:
    program = shutil.which(shell, path=os.environ.get("PATH", "") + ":/usr/bin:/bin")
    if program is None:
        # The gate read the script as bash would, and another shell may read it differently.
        if session.is_gated or shell != "bash":
            raise session.UsageError(f"{shell} is not installed; put the shell code in a `%%sh` cell")
        return command_for("sh", script)
    if len(script) <= MAX_ARGUMENT_CHARACTERS:
        return [program, "-c", "--", script, shell]
    starts = range(0, len(script), MAX_ARGUMENT_CHARACTERS)
    pieces = [script[start : start + MAX_ARGUMENT_CHARACTERS] for start in starts]
    joined = "".join(f"${{{number + 1}}}" for number in range(len(pieces)))
    return [program, "-c", f'eval "set --; {joined}"', shell, *pieces]


@contextlib.contextmanager
def descriptor_for(stream: Any) -> Iterator[int | IO[bytes]]:
    """Somewhere for a program to write that leads to `stream`, which may be in memory."""
    try:
        stream.flush()
        descriptor = stream.fileno()
    except (AttributeError, OSError, ValueError):
        descriptor = None
    if descriptor is not None:
        yield descriptor
        return
    with tempfile.TemporaryFile() as file:
        try:
            yield file
        finally:
            file.seek(0)
            for text in codecs.iterdecode(file, "utf-8", errors="replace"):
                stream.write(text)


def run(shell: str, script: str, variables: dict[str, str], output: Any, errors: Any) -> int:
    """Returns the exit status."""
    command = command_for(shell, script)
    env = {**os.environ, **variables}
    with descriptor_for(output) as stdout, descriptor_for(errors) as stderr:
        merged = subprocess.STDOUT if errors is output else stderr
        status = subprocess.call(command, env=env, stdout=stdout, stderr=merged)
    packages.refresh()
    if "install" in script:
        packages.read_path_files()
    session.variables["_exit_code"] = status
    return status


def start(shell: str, script: str, variables: dict[str, str]) -> None:
    """Leaves a script running, with its output dropped."""
    nowhere = subprocess.DEVNULL
    env = {**os.environ, **variables}
    subprocess.Popen(command_for(shell, script), env=env, stdin=nowhere, stdout=nowhere, stderr=nowhere)


def is_own_python_first() -> bool:
    """False once the code has put another environment on the PATH."""
    return os.path.dirname(shutil.which("python3") or "") == os.path.dirname(sys.executable)


def with_own_pip(script: str, variables: dict[str, str]) -> str:
    """Makes `pip` install for this Python, whichever comes first on the PATH."""
    if importlib.util.find_spec("pip") is None:
        variables["PIP_PYTHON"] = sys.executable
        return script
    variables["_python"] = sys.executable
    return f'pip() {{ "$_python" -m pip "$@"; }}; pip3() {{ pip "$@"; }}; {script}'
