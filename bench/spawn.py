"""Starts commands with as little of Python's own cost as possible."""

import os
import shlex
import signal
from collections.abc import Sequence

from bench.errors import BenchError

ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
if engines := os.environ.get("SHUTFAST_RIG"):
    ENVIRONMENT |= {"PATH": f"{engines}/bin:/usr/bin:/bin", "KUBECONFIG": f"{engines}/cluster/config"}


def spawn(command: Sequence[str], stdout: int) -> int:
    """Returns the pid. The command has no input and shares our stderr, so a failure explains itself."""
    streams = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)]
    try:
        return os.posix_spawn(
            command[0], list(command), ENVIRONMENT, file_actions=streams, setsigdef=[signal.SIGPIPE]
        )
    except OSError as error:
        raise BenchError(f"could not start {command[0]}: {error.strerror}") from error


def wait_for_success(pid: int, command: Sequence[str]) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status != 0:
        raise BenchError(f"exit status {status} from {shlex.join(command)}")
