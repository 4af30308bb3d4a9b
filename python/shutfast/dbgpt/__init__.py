"""DB-GPT: moves every path by which its agents start code on the host into a sandbox."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shutfast._errors import InvalidRequestError, IsolationUnavailableError
from shutfast._options import Options, check_options, refuse_sources
from shutfast._results import Enforcement, require_features

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["install"]


def install(**options: Unpack[Options]) -> Enforcement:
    """Redirects the shell tool, the Python tools, skill scripts and the code agent; returns the enforcement.

    Raises `IsolationUnavailableError` and names the path, if one cannot be redirected. The others stay
    redirected, as they all do when no sandbox can be proved. A later call replaces the options.
    """
    from shutfast.dbgpt import _job, _paths

    given = check_options(options)
    refuse_sources(given)
    if "workspace" in given:
        raise InvalidRequestError("DB-GPT gives each conversation its own folder", "remove `workspace`")
    _job.options = given
    if failures := _paths.redirect_all():
        remedy = "install shutfast[dbgpt] at a DB-GPT version that it supports, and do not start this one"
        raise IsolationUnavailableError(f"could not redirect {'; nor '.join(failures)}", remedy)
    with _job.sandbox_for_model(given) as sandbox:
        require_features(sandbox.enforcement, "DB-GPT", "private_tmp")
        return sandbox.enforcement
