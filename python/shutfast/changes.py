"""The changes that `shutfast.run(..., review=True)` has kept.

Each function takes the `id` of a result's `changes`.
Options such as `url` and `token` choose the server, as they do for `run`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from shutfast._modes import BLOCKING, run_blocking
from shutfast._options import Options, check_options
from shutfast._results import Changes
from shutfast._review import Review
from shutfast._server import Server

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["apply", "diff", "discard"]


def diff(changes_id: str, **options: Unpack[Options]) -> str:
    """The changes as a patch for `git apply`."""
    return run_blocking(_review(changes_id, options).diff(BLOCKING))


def apply(changes_id: str, **options: Unpack[Options]) -> Changes:
    """Makes the changes in the host's folder. Raises `ConflictError` if one of its files has changed."""
    return run_blocking(_review(changes_id, options).apply(BLOCKING))


def discard(changes_id: str, **options: Unpack[Options]) -> None:
    run_blocking(_review(changes_id, options).discard(BLOCKING))


def _review(changes_id: str, options: Options) -> Review:
    return Review(Server(check_options(options), is_direct=True), changes_id)
