"""Finds the private server that has a sandbox or a snapshot, and keeps it running while that exists."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from shutfast._errors import InvalidRequestError, NotFoundError
from shutfast._server import Server, url_of

_servers: dict[str, Server] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_servers.clear)


def remember_id(id: str, server: Server) -> None:
    if server.private:
        _servers.setdefault(id, server)


def forget_id(id: str) -> None:
    _servers.pop(id, None)


def server_with_snapshot(options: Mapping[str, Any], *, is_direct: bool) -> Server:
    """Each set of options has its own private server, so what is not given is taken from the snapshot's."""
    origin = _servers.get(options["snapshot"])
    if origin is None or url_of(options):
        return Server(options, is_direct=is_direct)
    server = Server({**origin.options, **options}, is_direct=is_direct)
    if server.private is not origin.private:
        raise InvalidRequestError(
            "the snapshot is kept by a private server with other options, or by one that has ended",
            "give only `snapshot`, or use a `config_file` with a profile for each policy",
        )
    return server


def server_with_sandbox(id: str, options: Mapping[str, Any]) -> Server:
    """A private server's gate travels in each request, so the options of the sandbox's maker still apply."""
    origin = _servers.get(id)
    if origin and not options.get("url"):
        return origin.with_options(options)
    if not url_of(options):
        remedy = "for one on a shared server, give `url` and `token`; a private one ends with its program"
        raise NotFoundError(f"this program has no sandbox {id}", remedy)
    return Server(options, is_direct=True)
