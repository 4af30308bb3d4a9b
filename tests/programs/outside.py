"""Runs a program with no sandbox. Namespaces keep it off the network, and end what it leaves running."""

import socket
import subprocess
from pathlib import Path

from support.command import PATIENCE, Done
from support.files import Scratch
from support.hosts import is_filtered
from support.needs import SYSTEM_PATH, need_program
from support.users import CURRENT

NAMESPACES = ["--net", "--ipc", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]

# The program is not the last command of these scripts, so that it does not become process 1.
# Many programs refuse a user who has no name, and the suite's ordinary user has none on the host.
STARTED_BY_ROOT = """
ip link set lo up
mount --no-mtab --bind "$1" /etc/passwd
mount --no-mtab --types tmpfs tmpfs /run
uid=$2 gid=$3
shift 3
setpriv --reuid "$uid" --regid "$gid" --clear-groups -- "$@"
exit
"""
STARTED_BY_USER = """
ip link set lo up
setpriv --inh-caps -all --ambient-caps -all -- "$@"
exit
"""


def run_outside(command: list[str], workspace: Path, scratch: Scratch, path: str) -> Done:
    """Runs `command` as the owner of `scratch`, with a new home folder and no inherited variable."""
    user, home = scratch.owner, scratch.folder("outside-home")
    if CURRENT.is_root:
        entry = f"tester:x:{user.uid}:{user.gid}::{home}:/bin/sh\n"
        passwd = scratch.file("passwd", Path("/etc/passwd").read_text() + entry)
        start = ["sh", "-ec", STARTED_BY_ROOT, "sh", str(passwd), str(user.uid), str(user.gid)]
    else:
        start = ["--map-current-user", "--keep-caps", "sh", "-ec", STARTED_BY_USER, "sh"]
    start = ["unshare", *NAMESPACES, *start]
    if is_filtered():
        # A container denies namespaces. scripts/in-docker gives it no network, and names the user.
        assert socket.if_nameindex() == [(1, "lo")]
        start = ["setpriv", f"--reuid={user.uid}", f"--regid={user.gid}", "--clear-groups", "--"]
    else:
        need_program("ip", f"{SYSTEM_PATH}:/usr/sbin")
    variables = [f"PATH={path}", f"HOME={home}", f"TMPDIR={scratch.folder('tmp')}"]
    variables += ["LANG=C.UTF-8", "SHELL=/bin/sh"]
    # A pipe belongs to whoever made it, and only they can open it again as /dev/stdout.
    stdout, stderr = scratch.file("stdout"), scratch.file("stderr")
    with stdout.open("ab") as stdout_file, stderr.open("ab") as stderr_file:
        done = subprocess.run(
            [*start, "env", "--ignore-environment", *variables, *command],
            cwd=workspace,
            env={"PATH": f"{SYSTEM_PATH}:/usr/sbin"},
            stdin=subprocess.DEVNULL,
            stdout=stdout_file,
            stderr=stderr_file,
            timeout=PATIENCE,
            start_new_session=True,
        )
    return Done(command, done.returncode, stdout.read_bytes(), stderr.read_bytes())
