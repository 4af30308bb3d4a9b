"""Pydantic AI: a sandbox as an agent's workspace."""

from shutfast._errors import needs_extra

with needs_extra("pydantic_ai"):
    from shutfast.pydantic_ai._capability import ShutfastCapability
    from shutfast.pydantic_ai._workspace import ShutfastWorkspace

__all__ = ["ShutfastCapability", "ShutfastWorkspace"]
