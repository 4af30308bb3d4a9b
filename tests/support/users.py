"""The users that start shutfast."""

import grp
import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class User:
    uid: int
    gid: int

    @property
    def is_root(self) -> bool:
        return self.uid == 0

    def __str__(self) -> str:
        return "root" if self.is_root else "ordinary"

    @property
    def credentials(self) -> dict:
        """The arguments that make `subprocess` start a program as this user."""
        if self.uid == os.geteuid():
            return {}
        return {"user": self.uid, "group": self.gid, "extra_groups": []}

    def can_run(self, program: Path) -> bool:
        return subprocess.run(["test", "-x", program], **self.credentials).returncode == 0


def _unused_user() -> User:
    # scripts/engines gives the user a name, after which it is no longer unused.
    if named := os.environ.get("SHUTFAST_RIG_UID"):
        return User(int(named), int(named))
    taken = {entry.pw_uid for entry in pwd.getpwall()} | {entry.gr_gid for entry in grp.getgrall()}
    number = next(number for number in range(54321, 60000) if number not in taken)
    return User(number, number)


CURRENT = User(os.geteuid(), os.getegid())
USERS = [CURRENT, _unused_user()] if CURRENT.is_root else [CURRENT]
