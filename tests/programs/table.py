"""Reads the tables of programs. To add a program, give one of them an entry with the fields of `Program`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

TABLES = Path(__file__).parent / "tables"
# Every workspace starts as a copy of this folder.
INPUTS = Path(__file__).parent / "inputs"


@dataclass(frozen=True)
class Program:
    """A piece of work. What it prints, and the files that it writes to `out/`, must not vary between runs."""

    name: str
    # Text that its standard output must hold, which shows that the work was done.
    prints: str
    # One of these two. A script stops at its first error. Python has tests/environments/programs.txt.
    bash: str = ""
    python: str = ""
    # The commands that it needs. .ci/run must install them.
    needs: list[str] = field(default_factory=list)
    # More files for the workspace, each with its text.
    files: dict[str, str] = field(default_factory=dict)
    # Its standard error holds times or process ids, so it is not compared.
    logs: bool = False
    # It names other users. They exist in the run outside only if root starts the suite.
    names_users: bool = False
    # The address of a public report that this work fails in another sandbox.
    report: str = ""
    # Flags for work that the defaults stop on purpose. A run without them must get a note that names them.
    flags: list[str] = field(default_factory=list)
    # Why it cannot work under `landlock`. docs/programs.md lists these.
    needs_namespaces: str = ""

    def __post_init__(self) -> None:
        if bool(self.bash) == bool(self.python) or not self.prints:
            raise ValueError(f"{self.name} needs `prints`, and either `bash` or `python`")


def load(table: Path) -> list[Program]:
    entries = tomllib.loads(table.read_text())
    return [Program(f"{table.stem}/{name}", **entry) for name, entry in entries.items()]
