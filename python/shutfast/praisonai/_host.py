"""Reads the host file that `execute_file` names."""

from __future__ import annotations

import os
from collections.abc import Iterable

from shutfast._errors import DeniedError
from shutfast._host_paths import is_within, resolve


def read_on_host(path: str, blocked: Iterable[str], withheld: Iterable[str]) -> bytes | None:
    """Returns None if there is no such file, or if the way to it enters a `withheld` path.

    Those are the folders where code could have left a link, and what is hidden from code.
    """
    real, links = resolve(path)
    if _enters([real, *links], blocked):
        raise DeniedError(f"nothing ran: {path} is in `blocked_paths`", "name another file, or unblock it")
    if _enters([real, *links], withheld) or not os.path.isfile(real):
        return None
    with open(real, "rb") as file:
        return file.read()


def _enters(places: list[str], folders: Iterable[str]) -> bool:
    real_folders = [os.path.realpath(folder) for folder in folders]
    return any(is_within(place, *real_folders) for place in places)
