"""Host files that a test makes."""

import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from support.users import User


def unique(prefix: str = "canary") -> str:
    return f"{prefix}-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class Scratch:
    """A folder whose contents belong to `owner`, so a denial is the sandbox's and not a file mode's."""

    path: Path
    owner: User

    def own(self, path: Path) -> Path:
        os.chown(path, self.owner.uid, self.owner.gid, follow_symlinks=False)
        return path

    def given_to(self, owner: User) -> "Scratch":
        """Under `landlock`, root's workload cannot write root's folders, so tests there use another's."""
        given = Scratch(self.path, owner)
        given.own(self.path)
        return given

    def own_tree(self, top: Path) -> Path:
        for path in top.rglob("*"):
            self.own(path)
        return self.own(top)

    def folder(self, name: str | Path) -> Path:
        path = self.path / name
        if not path.exists():
            self.folder(path.parent)
            path.mkdir()
            self.own(path)
        return path

    def file(self, name: str | Path, content: str | bytes = "", mode: int = 0o644) -> Path:
        path = self.path / name
        self.folder(path.parent)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.own(path).chmod(mode)
        return path

    def canary(self, name: str | Path = "outside/canary") -> "Canary":
        secret = unique()
        return Canary(self.file(name, secret), secret)


@dataclass(frozen=True)
class Canary:
    path: Path
    secret: str


def fingerprint(folder: Path) -> dict:
    """Changes whenever a name, content, mode, time or attribute under `folder` does."""
    state = {}
    for path in [folder, *folder.rglob("*")]:
        stat = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        attributes = os.listxattr(path, follow_symlinks=False)
        state[path] = (stat.st_mode, stat.st_uid, stat.st_mtime_ns, attributes, content)
    return state


def link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
