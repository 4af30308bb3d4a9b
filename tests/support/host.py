"""The host, seen from outside a sandbox: processes, cgroups and waiting."""

import os
import re
import secrets
import select
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from support.users import User

# The machines of scripts/vm-suite, which sets this variable, are emulated and get only spare CPU time.
WAIT = 100 if "SHUTFAST_TEST_ABI" in os.environ else 20


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def read_until(stream: IO[bytes], ending: bytes) -> bytes:
    """Reads past the stream's buffer, so `communicate` can carry on afterwards."""
    data = b""
    while not data.endswith(ending):
        assert select.select([stream], [], [], WAIT)[0], f"gave up waiting for {ending!r} after {data!r}"
        byte = os.read(stream.fileno(), 1)
        assert byte, f"the stream ended before {ending!r}, after {data!r}"
        data += byte
    return data


def status(pid: int) -> dict[str, str]:
    """The fields of /proc/PID/status, or none if the process has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_alive(pid: int) -> bool:
    return status(pid).get("State", "X")[0] not in "XZ"


def peak_resident_bytes(pid: int) -> int:
    return int(status(pid)["VmHWM"].split()[0]) << 10


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(pid: int) -> list[int]:
    parents = {child: status(child).get("PPid") for child in _pids()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == str(ancestor)]
    return found[1:]


def descriptors_of(pid: int) -> tuple[int, int]:
    """Counts a server's open files, and apart from them what its launchers keep for reuse.

    That is network namespaces, and locks on the copy of /etc, of which a launcher holds one or two.
    """
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    kept = sum(bool(re.match(r"net:|.*/shutfast-\d+/system/", target)) for target in targets)
    return len(targets) - kept, kept


def cgroups_of(pid: int) -> list[str]:
    """The cgroups made by the shutfast process with this id."""
    return [
        os.path.join(folder, name)
        for folder, names, _ in os.walk("/sys/fs/cgroup")
        for name in names
        if name.startswith(f"shutfast-{pid}-")
    ]


class Sleeper:
    """A `sleep` command that can be told from any other, and outlasts every wait but not the day."""

    def __init__(self) -> None:
        self.argv = ["sleep", f"120.{secrets.randbelow(10**9):09}"]

    def __str__(self) -> str:
        return " ".join(self.argv)

    def pids(self) -> list[int]:
        wanted = "".join(f"{word}\0" for word in self.argv).encode()
        found = []
        for pid in _pids():
            with suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes() == wanted:
                    found.append(pid)
        return found

    def wait_for(self, count: int) -> list[int]:
        wait_until(lambda: len(self.pids()) == count, f"there are {count} of `{self}`")
        return self.pids()

    @contextmanager
    def on_host(self, user: User) -> Iterator[subprocess.Popen]:
        with subprocess.Popen(
            self.argv, cwd="/", env={}, start_new_session=True, **user.credentials
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def memory_of(pid):
    parts = []
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for start, end in (line.split()[0].split("-") for line in maps if line.split()[1].startswith("rw")):
            memory.seek(int(start, 16))
            try:
                parts.append(memory.read(int(end, 16) - int(start, 16)))
            except OSError:
                assert f"{start}-{end} " not in Path(maps.name).read_text(), "it is still mapped"
    return b"".join(parts)
