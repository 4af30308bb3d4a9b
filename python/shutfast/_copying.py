"""Copies a folder between the host and a sandbox, as a tar archive.

An archive from a sandbox is hostile. `tarfile` only parses it, and it is checked whole before any write.
"""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import stat
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO

from shutfast._copy_rules import Protection, is_hidden, without_passwords
from shutfast._errors import DeniedError, InvalidRequestError, TooLargeError
from shutfast._host_paths import is_within, resolve
from shutfast._import_guard import WritableImportError, folders_to_protect

# What a file costs at least, so that a limit on size bounds their number too.
MIN_FILE_BYTES = 4096
_MAX_DEPTH = 128
# Windows reads these as separators, drives, short names, or another spelling of a name.
_SPECIAL_ON_WINDOWS = re.compile(r"[\\:]|~\d|[. ](/|$)")

Members = Mapping[str, tarfile.TarInfo]


def pack(local: str, packed: IO[bytes], hide: Sequence[str], writable: Sequence[str]) -> list[str]:
    """Writes the folder's contents to `packed`, with links as links. Returns the names that were left out."""
    top, granted = _outside_grants(local, writable)
    left_out = []
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for parent, folders, files in os.walk(top, onerror=_raise):
            for child in sorted(folders + files):
                path = Path(parent, child)
                name = path.relative_to(top).as_posix()
                is_wanted = not is_hidden(top, name, hide) and not is_within(str(path), *granted)
                if is_wanted and add_entry(archive, path, name):
                    continue
                left_out.append(name)
                if child in folders:
                    folders.remove(child)
    packed.seek(0)
    return sorted(left_out)


def _raise(error: OSError) -> None:
    raise error


def add_entry(archive: tarfile.TarFile, path: Path, name: str) -> bool:
    """Returns False for a socket, a named pipe or a device."""
    if stat.S_IFMT(path.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        return False
    member = archive.gettarinfo(path, name)
    if not member.isreg():
        archive.addfile(member)
        return True
    with without_passwords(path) as content:
        member.size = content.seek(0, os.SEEK_END)
        content.seek(0)
        archive.addfile(member, content)
    return True


def unpack(
    packed: IO[bytes], local: str, max_bytes: int, hide: Sequence[str] | None, writable: Sequence[str]
) -> list[str]:
    """Writes the archive's entries beneath `local`, and returns the names that were left out.

    Unless `hide` is None, it leaves out secrets and whatever the host would run without asking.
    """
    top, granted = _outside_grants(local, writable)
    packed.seek(0)
    with _parsing():
        archive = tarfile.open(fileobj=packed, mode="r:")  # noqa: SIM115
        members = _checked_members(archive, max_bytes)
    with archive:
        refused = {name for name in members if is_within(str(top / name), *granted)}
        refused |= {name for name, member in members.items() if not _stays_inside(name, member)}
        if hide is None:
            top.mkdir(parents=True, exist_ok=True)
        else:
            refused |= _protected_names(top, members, hide, _make_top(top))
        # Links come last, so that none of them can be on the way to another entry.
        for name in sorted(members.keys() - refused, key=lambda name: (members[name].issym(), name)):
            if posixpath.dirname(name) in refused or not _write_member(archive, top, name, members[name]):
                refused.add(name)
    return sorted(name for name in refused if posixpath.dirname(name) not in refused)


def _outside_grants(local: str, writable: Sequence[str]) -> tuple[Path, list[str]]:
    """The real paths of the folder and of the grants. In a grant, code could swap any name for a link."""
    if sys.platform != "linux":
        return Path(local).resolve(), []
    granted = [os.path.realpath(folder) for folder in writable]
    real, links = resolve(local)
    if any(is_within(path, *granted) for path in [real, *links]):
        remedy = "the sandbox has that folder already, so copy within the sandbox, or choose another"
        raise DeniedError(f"{local} is in a folder that sandboxed code can write", remedy)
    return Path(real), granted


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, RecursionError, ValueError, OverflowError) as error:
        raise _bad_archive(f"cannot be read ({error})") from None


def _checked_members(archive: tarfile.TarFile, max_bytes: int) -> Members:
    """Each name with its entry. A hard link gets its file's entry, and so becomes a copy."""
    members: dict[str, tarfile.TarInfo] = {}
    counted: set[PurePosixPath] = {PurePosixPath()}
    total = 0
    for member in archive:
        path = PurePosixPath(member.name)
        is_plain = path.parts and not path.is_absolute() and ".." not in path.parts
        if not is_plain or "\0" in member.name + member.linkname or member.size < 0:
            raise _bad_archive(f"has the entry {member.name!r}")
        if len(path.parts) > _MAX_DEPTH:
            raise TooLargeError(f"the folder is nested more than {_MAX_DEPTH} deep", "copy a subfolder")
        if member.islnk():
            first = members.get(member.linkname)
            if first is None or not first.isreg():
                raise _bad_archive(f"has a hard link to {member.linkname!r}, which is no file in it")
            member = first
        # The size of a sparse entry is that of the whole file.
        total += max(member.size, MIN_FILE_BYTES)
        # The folders on the way to an entry are made too, even if the archive does not list them.
        for folder in takewhile(lambda folder: folder not in counted, path.parents):
            counted.add(folder)
            total += MIN_FILE_BYTES
        if member.isdir():
            counted.add(path)
        if total > max_bytes:
            message = f"the folder is larger than {max_bytes} bytes, with each entry as at least 4 KiB"
            raise TooLargeError(message, "raise `download_limit`")
        members[str(path)] = member
    return members


def _bad_archive(fault: str) -> DeniedError:
    return DeniedError(f"nothing was written: the sandbox's archive {fault}", "do not trust this sandbox")


def _stays_inside(name: str, member: tarfile.TarInfo) -> bool:
    if sys.platform == "win32" and (member.issym() or _SPECIAL_ON_WINDOWS.search(name)):
        return False
    if not member.issym():
        return member.isreg() or member.isdir()
    steps = [step for step in member.linkname.split("/") if step not in ("", ".")]
    ups = steps.count("..")
    # With `..` only at its start, a target means what it says, whichever of its names are links.
    is_plain = ".." not in steps[ups:] and member.linkname[:1] not in ("", "/")
    return is_plain and ups <= name.count("/")


def _make_top(top: Path) -> list[Path]:
    """Makes the folder, and returns the parts of it that this program imports from."""
    is_new = not top.exists()
    # The check looks only at folders that exist.
    top.mkdir(parents=True, exist_ok=True)
    try:
        return [Path(path) for path in folders_to_protect([str(top)])]
    except WritableImportError:
        if is_new:
            top.rmdir()
        message = (
            f"nothing was written: a module in {top} could run on the host at this program's next import"
        )
        remedy = "choose a subfolder with a name that no module has, or give `protect=False`"
        raise InvalidRequestError(message, remedy) from None


def _protected_names(top: Path, members: Members, hide: Sequence[str], imported: list[Path]) -> set[str]:
    protection = Protection(top, {name for name, each in members.items() if not each.isdir()}, imported)

    def is_protected(name: str) -> bool:
        return protection.covers(name) or is_hidden(top, name, hide)

    protected = set()
    for name, member in members.items():
        # What is in a protected folder needs no check of its own, and a venv has thousands of files.
        if posixpath.dirname(name) in protected or is_protected(name):
            protected.add(name)
        elif member.issym():
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname))
            if protection.is_on_the_way(name) or is_hidden(top, target, hide):
                protected.add(name)
    return protected


def _write_member(archive: tarfile.TarFile, top: Path, name: str, member: tarfile.TarInfo) -> bool:
    # The host may have a file where the sandbox has a folder.
    with suppress(FileExistsError, NotADirectoryError), _parsing():
        if member.issym():
            return _write_link(top, name, member.linkname)
        return write_entry(top, name, archive.extractfile(member), member.mode)
    return False


def _write_link(top: Path, name: str, target: str) -> bool:
    path = top / name
    # The target may lead out through one of the host's own links.
    is_inside = Path(os.path.realpath(path.parent / target)).is_relative_to(top)
    if not is_inside or _passes_a_link(top, posixpath.dirname(name)):
        return False
    if path.is_symlink():
        return os.readlink(path) == target
    path.symlink_to(target)
    return True


def write_entry(folder: Path, name: str, content: IO[bytes] | None, mode: int) -> bool:
    """Writes a file, or a folder if `content` is None. Returns False if a link or folder is in the way."""
    path = folder / name
    if _passes_a_link(folder, name):
        return False
    if content is None:
        path.mkdir(parents=True, exist_ok=True)
        return True
    if path.is_dir():
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    # Writing in place would also change any other name of the file, or wait on a named pipe.
    with tempfile.TemporaryDirectory(prefix=".shutfast-", dir=path.parent) as staging:
        copy = Path(staging, "copy")
        with open(copy, "wb") as file:
            shutil.copyfileobj(content, file)
        copy.chmod(mode & 0o755 | 0o600)
        copy.replace(path)
    return True


def _passes_a_link(folder: Path, name: str) -> bool:
    path = PurePosixPath(name)
    return any(folder.joinpath(each).is_symlink() for each in [path, *path.parents] if each.parts)
