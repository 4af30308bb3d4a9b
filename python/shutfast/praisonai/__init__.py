"""PraisonAI: the sandbox and the compute provider named `shutfast`. Installing the package registers both."""

from collections.abc import Sequence

from shutfast._errors import needs_extra
from shutfast._options import check_options

with needs_extra("praisonai"):
    from shutfast.praisonai import _policy
    from shutfast.praisonai._compute import ShutfastCompute
    from shutfast.praisonai._sandbox import ShutfastSandbox

__all__ = ["ShutfastCompute", "ShutfastSandbox", "install"]


def install(*, waive: Sequence[str] | None = None) -> None:
    """Also answers for the sandboxes that run on this host: `SandboxConfig.native`, and `sandbox=True`.

    An entry point cannot take a built-in name, so this needs a call. `waive=["privileges"]` applies to every
    sandbox that is made afterwards, including those that PraisonAI makes by name.
    """
    with needs_extra("praisonai"):
        from praisonai_sandbox._registry import SandboxRegistry

    options = check_options({"waive": waive})
    _policy.check_waivers(options)
    _policy.installed_options.clear()
    _policy.installed_options.update(options)
    for name in "sandlock", "subprocess":
        SandboxRegistry.default().register(name, ShutfastSandbox)
