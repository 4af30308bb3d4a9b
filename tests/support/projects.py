"""A project on the host, and the host's own programs at work in it."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.command import PATIENCE
from support.files import Scratch
from support.needs import SYSTEM_PATH


@dataclass(frozen=True)
class Project:
    scratch: Scratch
    path: Path

    @classmethod
    def make(cls, scratch: Scratch, name: str = "project") -> "Project":
        """A repository with one commit."""
        project = cls(scratch, scratch.folder(name))
        project.host("git init -q -b main . && echo one > a.txt && git add . && git commit -qm first")
        return project

    @property
    def marker(self) -> Path:
        """No sandbox is granted it, so only a program on the host can make it."""
        return self.scratch.path / "marker"

    def host(self, script: str, check: bool = True) -> str:
        """Runs a shell script on the host, as the project's owner."""
        names = {f"GIT_{who}_NAME": "host" for who in ("AUTHOR", "COMMITTER")}
        addresses = {f"GIT_{who}_EMAIL": "host@localhost" for who in ("AUTHOR", "COMMITTER")}
        env = {"PATH": SYSTEM_PATH, "HOME": str(self.scratch.folder("home")), "MARKER": str(self.marker)}
        done = subprocess.run(
            ["sh", "-c", script],
            cwd=self.path,
            env=env | names | addresses,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE,
            **self.scratch.owner.credentials,
        )
        assert done.returncode == 0 or not check, done
        return done.stdout.strip()

    def file(self, name: str, content: str = "") -> Path:
        return self.scratch.file(self.path / name, content)

    def git_makes_the_marker(self) -> bool:
        """Does what a person does next with the host's git, in every folder."""
        work = "git status; git add -A; git commit -q --allow-empty -m host; git status; git diff HEAD~"
        self.host(f"{work}; for each in */; do (cd $each && {{ {work}; }}); done", check=False)
        return self.marker.exists()

    def holds_set_aside(self, text: str) -> bool:
        files = [path for path in self.scratch.path.glob("**/.shutfast-set-aside-*/**/*") if path.is_file()]
        return any(text.encode() in path.read_bytes() for path in files)


def set_aside(result: dict) -> list[str]:
    return [each["path"] for each in result.get("set_aside", [])]
