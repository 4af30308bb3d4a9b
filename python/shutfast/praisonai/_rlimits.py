"""Enforces `max_open_files` and `allow_file_write=False`, for which a policy has no key.

The hard limits are lowered before the code starts, and nothing in a sandbox has the right to raise them.
The request keeps the code's language, so that the gate judges it as it would the code.
"""

from __future__ import annotations

from collections.abc import Mapping

from praisonaiagents.sandbox import ResourceLimits

from shutfast._options import PYTHON_NAMES
from shutfast.praisonai._policy import cannot_enforce

_SHELLS = ("bash", "sh", "shell")

# Without these, a module that earlier code left, such as sitecustomize.py, would run before the limits.
_CLEAN_START = {"PYTHONPATH": "", "PYTHONNOUSERSITE": "1"}
# The code is only data until the limits are set. It then takes this file's place, and starts afresh.
_LAUNCHER = """\
code = {code!r}
import sys
del sys.path[0]
import os, resource
with open(__file__, "wb") as file:
    file.write(code.encode())
for name, limit in {limits!r}.items():
    kind = getattr(resource, name)
    limit = min(limit, resource.getrlimit(kind)[1] % (1 << 64))
    resource.setrlimit(kind, (limit, limit))
del os.environ["PYTHONNOUSERSITE"]
os.execve(sys.executable, [sys.executable, *sys.argv], dict(os.environ, **{restored!r}))
"""


def with_rlimits(
    code: str, language: str, env: Mapping[str, str], open_files: int, may_write: bool
) -> tuple[str, dict[str, str]]:
    """Returns the code and the variables to send in place of the given ones."""
    if open_files < 0:
        raise cannot_enforce("max_open_files", "give a positive number")
    if language in _SHELLS:
        # A shell has no header that could run first, and on one line this moves no line numbers.
        prefix = f"ulimit -n {open_files:d}; "
        if not may_write:
            prefix += "ulimit -f 0; "
        return prefix + code, dict(env)
    if language in PYTHON_NAMES:
        limits = {"RLIMIT_NOFILE": open_files}
        if not may_write:
            limits["RLIMIT_FSIZE"] = 0
        restored = {"PYTHONPATH": "/workspace"} | {name: env[name] for name in _CLEAN_START if name in env}
        return _LAUNCHER.format(code=code, limits=limits, restored=restored), {**env, **_CLEAN_START}
    if open_files != ResourceLimits().max_open_files or not may_write:
        field = "max_open_files" if may_write else "allow_file_write=False"
        raise cannot_enforce(field, f"it is held for Python and shell code, not {language}: leave it unset")
    return code, dict(env)
