"""PraisonAI: the sandbox and the compute provider named `shutfast`. Installing the package registers both."""

from shutfast._errors import needs_extra

with needs_extra("praisonai"):
    from shutfast.praisonai._compute import ShutfastCompute
    from shutfast.praisonai._sandbox import ShutfastSandbox

__all__ = ["ShutfastCompute", "ShutfastSandbox", "install"]


def install() -> None:
    """Also answers for the sandboxes that run on this host: `SandboxConfig.native`, and `sandbox=True`.

    An entry point cannot take a built-in name, so this needs a call.
    """
    with needs_extra("praisonai"):
        from praisonai_sandbox._registry import SandboxRegistry

    for name in "sandlock", "subprocess":
        SandboxRegistry.default().register(name, ShutfastSandbox)
