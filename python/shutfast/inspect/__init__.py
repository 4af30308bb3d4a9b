"""Inspect AI: the sandbox type `shutfast`. Inspect imports this through an entry point."""

from shutfast._errors import needs_extra

with needs_extra("inspect"):
    from shutfast.inspect._config import ShutfastConfig
    from shutfast.inspect._environment import ShutfastSandboxEnvironment

__all__ = ["ShutfastConfig", "ShutfastSandboxEnvironment"]
