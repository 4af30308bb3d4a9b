"""Gives each of an agent's conversations a sandbox."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import WorkspaceRef

from shutfast._options import Options, check_options, refuse_sources
from shutfast.pydantic_ai._workspace import PROVIDER, ShutfastWorkspace

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ShutfastCapability(AbstractCapability[Any]):
    """A run gets a new sandbox at its first use of `ctx.workspace`, or the one that its history names."""

    id: str | None = PROVIDER

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = check_options(options)
        refuse_sources(self._options)

    @classmethod
    def combine(cls, capabilities: Sequence[AbstractCapability[Any]]) -> AbstractCapability[Any]:
        """The last one holds whole, so that no grant of another carries over."""
        return capabilities[-1]

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> ShutfastWorkspace | None:
        if ref is not None and ref.provider != PROVIDER:
            return None
        return ShutfastWorkspace(ref=ref, **self._options)

    async def destroy(self, ref: WorkspaceRef) -> None:
        """Removes the sandbox of a conversation that is over."""
        await ShutfastWorkspace(ref=ref, **self._options).destroy()
