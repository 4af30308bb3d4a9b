"""Lends one sandbox's /workspace to another."""

from __future__ import annotations

import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from shutfast._errors import NotFoundError
from shutfast._sandbox import Sandbox

# Each name's type, and its target if it is a link.
_Kinds = dict[PurePosixPath, tuple[bytes, str]]


@contextmanager
def lent_workspace(owner: Sandbox, borrower: Sandbox) -> Iterator[None]:
    lent = _copy(owner, borrower, {})
    yield
    _copy(borrower, owner, lent)


def _copy(source: Sandbox, target: Sandbox, before: _Kinds) -> _Kinds:
    """Unpacking only adds, so whatever of `before` is gone, or is now of another kind, is deleted first."""
    with tempfile.TemporaryFile() as packed:
        with source._files("GET", "archive", ".") as reply:
            packed.writelines(source._capped(reply, "/workspace"))
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            kinds = {PurePosixPath(each.name): (each.type, each.linkname) for each in archive}
        gone = {name for name, kind in before.items() if kinds.get(name) != kind}
        for name in gone:
            if gone.isdisjoint(name.parents):
                with suppress(NotFoundError):
                    target.delete_file(name, recursive=True)
        packed.seek(0)
        target._file_call("PUT", "archive", ".", packed)
    return kinds
