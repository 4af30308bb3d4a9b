"""Copies a host folder into a sandbox, and brings back what changed.

The folder is not granted, because DB-GPT writes and reads in it on the host and follows links as it does:
a link left by the code would lead it to any file. Only regular files and folders cross, in either direction.
Secrets stay on the host, and what the host would run unasked does not come back.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from shutfast._copy_rules import Protection, is_hidden
from shutfast._copying import MIN_FILE_BYTES, add_entry, write_entry
from shutfast._errors import NotFoundError, TooLargeError
from shutfast._modes import run_blocking
from shutfast._sandbox import Sandbox


def contents(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            # Another tool may have removed it since the walk.
            with suppress(FileNotFoundError):
                if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFREG, stat.S_IFDIR):
                    yield path


def size_of(path: Path) -> int:
    total = 0
    for each in [path, *contents(path)]:
        # A file that has been removed takes no space.
        with suppress(FileNotFoundError):
            total += max(each.stat().st_size, MIN_FILE_BYTES)
    return total


def make_folder(sandbox: Sandbox, folder: Path) -> None:
    """A folder above a grant is there already, but takes writes only once it has been asked for."""
    run_blocking(sandbox._operations.request("PUT", "folders", folder))


def send(sandbox: Sandbox, folder: Path) -> dict[str, bytes | None]:
    """Returns each name that was sent, with its digest if it is a file."""
    sent: dict[str, bytes | None] = {}
    granted = _grants_in(sandbox, folder)
    with tempfile.TemporaryFile() as packed:
        # Links were left out already. This stores a file with two names twice, as a file.
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for path in contents(folder):
                name = path.relative_to(folder).as_posix()
                if _is_hidden(sandbox, folder, name) or any(map(path.is_relative_to, granted)):
                    continue
                # Another tool may be at work in the folder.
                with suppress(FileNotFoundError):
                    add_entry(archive, path, name)
        packed.seek(0)
        with tarfile.open(fileobj=packed) as archive:
            for member in archive:
                sent[member.name] = _digest(archive.extractfile(member))
        packed.seek(0)
        above_grants = {above for path in granted for above in path.parents if above.is_relative_to(folder)}
        for each in sorted({folder, *above_grants}):
            make_folder(sandbox, each)
        run_blocking(sandbox._operations.request("PUT", "archive", folder, packed))
    return sent


def fetch(
    sandbox: Sandbox,
    folder: Path,
    sent: dict[str, bytes | None],
    max_bytes: int,
    excluded: Sequence[Path],
    protected: Sequence[Path],
) -> list[Path]:
    """Touches only what the code changed, so that two runs in one folder do not undo each other.

    Nothing at or beneath an `excluded` or `protected` path is touched. Returns the files whose changes were
    left out because they are hidden or protected.
    """
    top = folder.resolve()
    real = [path.resolve() for path in [*excluded, *_grants_in(sandbox, folder)]]

    def may_change(name: str) -> bool:
        return not any((top / name).is_relative_to(path) for path in real)

    sent = {name: digest for name, digest in sent.items() if may_change(name)}
    with tempfile.TemporaryFile() as packed:
        try:
            # Sparse files cost the sandbox nothing, so the archive needs a bound of its own.
            run_blocking(_download_archive(sandbox, folder, packed, 2 * max_bytes))
        except NotFoundError:
            return []
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            members = {}
            for member in archive:
                name = _plain_name(member)
                if name and may_change(name):
                    members[name] = member
            if sum(max(member.size, MIN_FILE_BYTES) for member in members.values()) > max_bytes:
                raise _too_large()
            changed = {
                name
                for name, member in members.items()
                if name not in sent or sent[name] != _digest(archive.extractfile(member))
            }
            changed |= sent.keys() - members.keys()
            files = {name for name, member in members.items() if member.isreg()}
            protection = Protection(top, files, protected)
            refused = {
                name for name in changed if protection.covers(name) or _is_hidden(sandbox, folder, name)
            }
            _remove(folder, {name: sent[name] for name in sent.keys() - refused}, members)
            for name in sorted((changed - refused) & members.keys()):
                # The host may have a file that was not sent where the code made a folder.
                with suppress(FileExistsError, NotADirectoryError):
                    write_entry(folder, name, archive.extractfile(members[name]), members[name].mode)
    return [folder / name for name in sorted(refused) if name in files or sent.get(name)]


async def _download_archive(sandbox: Sandbox, folder: Path, file: IO[bytes], max_bytes: int) -> None:
    async with sandbox._operations.stream("GET", "archive", folder) as reply:
        while block := await reply.read_block():
            file.write(block)
            if file.tell() > max_bytes:
                raise _too_large()


def _grants_in(sandbox: Sandbox, folder: Path) -> list[Path]:
    """These are the host's own files already, and need no copy."""
    grants = sandbox.enforcement["grants"]
    return [path for path in map(Path, grants["read"] + grants["write"]) if path.is_relative_to(folder)]


def _is_hidden(sandbox: Sandbox, folder: Path, name: str) -> bool:
    return is_hidden(folder, name, sandbox._lifecycle.options.get("hide", []))


def _plain_name(member: tarfile.TarInfo) -> str | None:
    path = PurePosixPath(member.name)
    is_plain = (member.isreg() or member.isdir()) and not path.is_absolute() and ".." not in path.parts
    return str(path) if is_plain and path.parts else None


def _remove(folder: Path, sent: dict[str, bytes | None], members: dict[str, tarfile.TarInfo]) -> None:
    for name in sorted(sent, reverse=True):
        was_folder = sent[name] is None
        if name not in members or members[name].isdir() != was_folder:
            # A folder that another run has since filled stays.
            with suppress(OSError):
                if was_folder:
                    os.rmdir(folder / name)
                else:
                    os.unlink(folder / name)


def _digest(content: IO[bytes] | None) -> bytes | None:
    if content is None:
        return None
    digest = hashlib.sha256()
    while block := content.read(1 << 20):
        digest.update(block)
    return digest.digest()


def _too_large() -> TooLargeError:
    return TooLargeError("the code ran, but its files are too large to keep", "write less, or raise `disk`")
