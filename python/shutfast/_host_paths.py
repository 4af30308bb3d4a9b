"""Paths on the host that sandboxed code can write, where any name may be a link that it left."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable
from typing import IO, Literal

from shutfast._errors import DeniedError

# The kernel follows no more links than this.
_MAX_LINKS = 40


def is_within(path: str, *folders: str) -> bool:
    """Compares absolute, normalised paths as text. A folder is within itself."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def resolve(path: str) -> tuple[str, list[str]]:
    """The real path, and the real place of each link on the way to it. The path need not exist."""
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)
    current = "/"
    remaining = path.split("/")
    links: list[str] = []
    while remaining:
        step = os.path.normpath(os.path.join(current, remaining.pop(0)))
        if len(links) > _MAX_LINKS or not os.path.islink(step):
            current = step
            continue
        links.append(step)
        target = os.readlink(step)
        remaining[:0] = target.split("/")
        if os.path.isabs(target):
            current = "/"
    return current, links


def open_on_host(path: str, mode: Literal["rb", "wb"], writable: Iterable[str]) -> IO[bytes]:
    """`open`, except that in the `writable` folders it follows no link and opens only a regular file."""
    if sys.platform != "linux":
        return open(path, mode)
    folders = [os.path.realpath(folder) for folder in writable]
    real, links = resolve(path)
    for link in links:
        if is_within(link, *folders):
            message = f"{link} is a link in a folder that sandboxed code can write"
            raise DeniedError(message, "remove the link, or give the path that it leads to")
    if not is_within(real, *folders):
        return open(path, mode)
    if os.path.exists(real) and not os.path.isfile(real):
        raise _not_regular(real)
    return open(real, mode, opener=_open_without_links)


def _open_without_links(path: str, flags: int) -> int:
    """Opens one name at a time, because code that is still running can swap any of them for a link."""
    *parents, name = path.split("/")[1:]
    folder_flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open("/", folder_flags)
    try:
        for parent in parents:
            inner = os.open(parent, folder_flags, dir_fd=folder)
            os.close(folder)
            folder = inner
        # Without O_NONBLOCK, opening a named pipe waits for its other end.
        file = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(folder)
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise _not_regular(path)
    return file


def _not_regular(path: str) -> DeniedError:
    return DeniedError(f"{path} is not a regular file", "remove it, or give another path")
