"""Copies one sandbox's /workspace to another."""

from __future__ import annotations

import tarfile
import tempfile
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO

from shutfast._errors import NotFoundError
from shutfast._operations import Operations

# Each name's type, and its target if it is a link.
Listing = dict[PurePosixPath, tuple[bytes, str]]


async def copy_workspace(source: Operations, target: Operations, before: Listing) -> Listing:
    """Returns what was copied. `before` is what the target had when it was copied to the source.

    Unpacking only adds, so whatever of `before` is gone, or is now of another kind, is deleted first.
    """
    with tempfile.TemporaryFile() as packed:
        async with source.stream("GET", "archive", ".") as reply:
            await source.save(reply, "/workspace", packed)
        listing = await source.mode.file_io(lambda: _list_archive(packed))
        gone = {name for name, kind in before.items() if listing.get(name) != kind}
        for name in gone:
            if gone.isdisjoint(name.parents):
                # The target's own code may have deleted it too.
                with suppress(NotFoundError):
                    await target.delete_file(name, recursive=True)
        packed.seek(0)
        await target.request("PUT", "archive", ".", packed)
    return listing


def _list_archive(packed: IO[bytes]) -> Listing:
    packed.seek(0)
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        return {PurePosixPath(member.name): (member.type, member.linkname) for member in archive}
