"""Finds the private server that has a snapshot, and keeps that server running while the snapshot exists."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from shutfast._errors import InvalidRequestError
from shutfast._server import Server, url_of

_private_snapshots: dict[str, Server] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_private_snapshots.clear)


def remember_snapshot(snapshot: str, server: Server) -> None:
    if server.private:
        _private_snapshots[snapshot] = server


def forget_snapshot(snapshot: str) -> None:
    _private_snapshots.pop(snapshot, None)


def server_with_snapshot(options: Mapping[str, Any], *, is_direct: bool) -> Server:
    """Each set of options has its own private server, so what is not given is taken from the snapshot's."""
    origin = _private_snapshots.get(options["snapshot"])
    if origin is None or url_of(options):
        return Server(options, is_direct=is_direct)
    server = Server({**origin.options, **options}, is_direct=is_direct)
    if server.private is not origin.private:
        raise InvalidRequestError(
            "the snapshot is kept by a private server with other options, or by one that has ended",
            "give only `snapshot`, or use a `config_file` with a profile for each policy",
        )
    return server
