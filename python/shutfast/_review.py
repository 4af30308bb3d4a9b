"""The calls on one set of changes."""

from __future__ import annotations

import re
from typing import cast

from shutfast._errors import InvalidRequestError
from shutfast._modes import Mode
from shutfast._results import Changes
from shutfast._server import Server


class Review:
    def __init__(self, server: Server, changes_id: object) -> None:
        if not isinstance(changes_id, str) or not re.fullmatch(r"\w+", changes_id, re.ASCII):
            remedy = "give the `id` of a result's `changes`, which is None if nothing has changed"
            raise InvalidRequestError(f"{changes_id!r} is not the id of a set of changes", remedy)
        self._server = server
        self._route = f"/v1/changes/{changes_id}"
        self._seen: str | None = None

    def forget_seen(self) -> None:
        """Call when the caller adds to the changes, and so expects an apply to make more than it has seen."""
        self._seen = None

    async def changes(self, mode: Mode) -> Changes:
        changes = cast(Changes, await self._server.endpoint.request(mode, "GET", self._route))
        self._seen = changes["digest"]
        return changes

    async def diff(self, mode: Mode) -> str:
        answer = await self._server.endpoint.request(mode, "GET", f"{self._route}/diff")
        self._seen = answer["changes"]["digest"]
        return str(answer["patch"])

    async def apply(self, mode: Mode) -> Changes:
        request = {"digest": self._seen} if self._seen else {}
        applied = await self._server.endpoint.request(mode, "POST", f"{self._route}/apply", request)
        self._seen = None
        return cast(Changes, applied)

    async def discard(self, mode: Mode) -> None:
        await self._server.endpoint.request(mode, "DELETE", self._route)
        self._seen = None
