"""Reads a process tree from /proc."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    peak_resident_bytes: int


def tree(pid: int) -> Iterator[Process]:
    """The process and its descendants, less any that exit meanwhile."""
    folder = Path(f"/proc/{pid}")
    try:
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        children = [
            child for task in (folder / "task").iterdir() for child in (task / "children").read_text().split()
        ]
    except (FileNotFoundError, ProcessLookupError):
        return
    if "VmHWM" in status:  # A zombie has none.
        yield Process(pid, status["Name"].strip(), int(status["VmHWM"].split()[0]) * 1024)
    for child in children:
        yield from tree(int(child))
