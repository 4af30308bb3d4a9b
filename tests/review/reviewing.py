"""Runs under review, and compares trees."""

import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from support.command import REFUSED, Done, Shutfast, printed
from support.projects import Project


@dataclass(frozen=True)
class Reviewer:
    shutfast: Shutfast
    project: Project
    backend: str

    @property
    def options(self) -> tuple:
        return "--review", "--workspace", self.project.path, "--backend", self.backend

    def sh(self, script: str, *options: object) -> dict:
        """The result of a script that must succeed."""
        result = self.shutfast.sh(script, *self.options, *options)
        printed(result)
        return result

    def keep(self, script: str, *options: object) -> str:
        """The id of the changes that a script makes."""
        return self.sh(script, *options)["changes"]["id"]

    def changes(self, *words: object) -> Done:
        return self.shutfast.call("changes", *words)

    def apply(self, changes_id: str) -> str:
        done = self.changes("apply", changes_id)
        assert done.status == 0, done
        return done.stderr

    def refused_apply(self, changes_id: str) -> str:
        done = self.changes("apply", changes_id)
        assert done.status == REFUSED, done
        return done.stderr

    def listed(self) -> list[dict]:
        return [json.loads(line) for line in self.changes("list", "--json").output.splitlines()]

    def stored(self) -> list[Path]:
        return list(Path(self.shutfast.env["HOME"]).glob(".local/state/shutfast-changes/*"))


def paths(changes: dict) -> tuple[list[str], list[str], list[str]]:
    return changes["added"], changes["modified"], changes["deleted"]


def tree(top: Path) -> dict:
    """Each path's kind, mode, owner and content, and the first name of each hard link."""
    found = {}
    first_names = {}
    for path in sorted(top.rglob("*")):
        status = path.lstat()
        content = None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            content = path.read_bytes()
        name = str(path.relative_to(top))
        first_name = first_names.setdefault(status.st_ino, name)
        found[name] = (stat.filemode(status.st_mode), status.st_uid, status.st_gid, content, first_name)
    return found
