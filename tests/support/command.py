"""Drives the shutfast binary as a user would."""

import json
import subprocess
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from support.users import User

# Only a guard against a hang: no test depends on how long a run takes.
PATIENCE = 90
REFUSED = 125

_BECOME = """\
import os, signal, sys
for ignored in signal.SIGPIPE, signal.SIGXFSZ: signal.signal(ignored, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ATTEMPT = """\
import ctypes, errno, fcntl, os, resource, signal, socket, stat
try:
{}
except OSError as error:
    print(errno.errorcode[error.errno])
else:
    print("ok")
"""


@dataclass(frozen=True)
class Done:
    """A finished shutfast command."""

    argv: list[str]
    status: int
    raw_stdout: bytes
    raw_stderr: bytes

    def __repr__(self) -> str:
        return f"<exit {self.status}, stdout {self.stdout[:1500]!r}, stderr {self.stderr[:1500]!r}>"

    @property
    def stdout(self) -> str:
        return self.raw_stdout.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.raw_stderr.decode(errors="replace")

    @cached_property
    def json(self) -> dict:
        assert self.raw_stdout.lstrip().startswith(b"{"), f"no JSON object: {self!r}"
        return json.loads(self.raw_stdout)

    @property
    def result(self) -> dict:
        """The result of a run with --json. A refusal never passes for a workload's failure."""
        assert "error" not in self.json, f"refused: {self!r}"
        assert self.status == self.json["exit_code"], repr(self)
        return self.json

    @property
    def output(self) -> str:
        """What a command that must have succeeded printed."""
        assert self.status == 0, repr(self)
        return self.stdout

    def refusal(self, code: str) -> str:
        """The message and remedy of a refusal with --json, which must have this code."""
        assert self.status == REFUSED, repr(self)
        assert list(self.json) == ["error"], repr(self)
        error = self.json["error"]
        assert error["code"] == code, error
        assert error["message"], error
        assert error["remedy"], error
        return f"{error['message']}; {error['remedy']}"


@dataclass(frozen=True)
class Shutfast:
    """The binary, with who starts it and how. `options` go to every `run`."""

    binary: Path
    user: User
    cwd: Path
    env: dict[str, str] = field(repr=False)
    options: tuple = ()
    before_exec: Callable[[], None] | None = None
    # Python starts every program, so that a fork of the template does.
    through_python: bool = False

    def with_options(self, *options: object) -> "Shutfast":
        return replace(self, options=self.options + options)

    def with_env(self, **variables: object) -> "Shutfast":
        return replace(self, env=self.env | {name: str(value) for name, value in variables.items()})

    def under(self, before_exec: Callable[[], None]) -> "Shutfast":
        """Calls `before_exec` in the new process, after it has become the user."""
        return replace(self, before_exec=before_exec)

    @contextmanager
    def spawn(self, *words: object, **popen: object) -> Iterator[subprocess.Popen]:
        """Any command, left running with piped streams and killed at the end of the block."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(
            [self.binary, *map(str, words)],
            cwd=self.cwd,
            env=self.env,
            preexec_fn=self.before_exec,
            start_new_session=True,
            **self.user.credentials,
            **(pipes | popen),
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def _run_words(self, words: tuple) -> list:
        every = ["run", *self.options, *words]
        is_program = "--" in every and "--code" not in every
        if self.through_python and is_program and every[(at := every.index("--") + 1)] != "python3":
            every[at:at] = ["python3", "-c", _BECOME]
        return every

    def start(self, *words: object, **popen: object):
        """`shutfast run`, left running."""
        return self.spawn(*self._run_words(words), **popen)

    def call(self, *words: object, stdin: bytes | str = b"", **popen: object) -> Done:
        with self.spawn(*words, **popen) as process:
            return finish(process, stdin)

    def run(self, *words: object, **call: object) -> Done:
        return self.call(*self._run_words(words), **call)

    def result(self, *words: object, **call: object) -> dict:
        return self.run("--json", *words, **call).result

    def refusal(self, *words: object, code: str = "invalid_request") -> str:
        return self.run("--json", *words).refusal(code)

    def sh(self, script: str, *options: object) -> dict:
        return self.result(*options, "--", "sh", "-c", script)

    def python(self, source: str, *options: object) -> dict:
        return self.result(*options, "--", "python3", "-c", textwrap.dedent(source))

    def attempt(self, statements: str, *options: object) -> str:
        """Runs Python statements inside: "ok", or the name of the errno that stopped them."""
        body = textwrap.indent(textwrap.dedent(statements), "    ")
        return printed(self.python(_ATTEMPT.format(body), *options))

    def enforcement(self, *options: object) -> dict:
        return self.result(*options, "--", "true")["enforcement"]


def finish(process: subprocess.Popen, stdin: bytes | str = b"") -> Done:
    data = stdin.encode() if isinstance(stdin, str) else stdin
    stdout, stderr = process.communicate(data if process.stdin else None, timeout=PATIENCE)
    return Done(process.args, process.returncode, stdout or b"", stderr or b"")


def ending(result: dict) -> tuple[str, int]:
    return result["outcome"], result["exit_code"]


def printed(result: dict) -> str:
    """The stripped stdout of a workload that must have succeeded."""
    assert ending(result) == ("exited", 0), (ending(result), result["stderr"][-2000:], result["notes"])
    return result["stdout"].strip()


def notes(result: dict) -> str:
    return "\n".join(result["notes"])
