"""Holds `max_open_files` and `allow_file_write=False`, for which a policy has no key.

The code starts by lowering its own hard limits, which nothing in a sandbox has the right to raise again.
"""

from __future__ import annotations

import ast

from praisonaiagents.sandbox import ResourceLimits

from shutfast.praisonai._policy import cannot_hold

_PYTHON = ("python", "python3", "py")
_SHELLS = ("bash", "sh", "shell")


def limited(code: str, language: str, open_files: int, may_write: bool) -> str:
    if language in _SHELLS:
        return f"ulimit -n {open_files:d}; {'' if may_write else 'ulimit -f 0; '}{code}"
    if language in _PYTHON:
        limits = {"NOFILE": open_files} if may_write else {"NOFILE": open_files, "FSIZE": 0}
        calls = [f"_r.setrlimit(_r.RLIMIT_{name}, ({most:d}, {most:d}))" for name, most in limits.items()]
        return _before_the_first_statement(code, "; ".join(["import resource as _r", *calls, "del _r"]))
    if open_files != ResourceLimits().max_open_files or not may_write:
        field = "max_open_files" if may_write else "allow_file_write=False"
        raise cannot_hold(field, f"it is held for Python and shell code, not {language}: leave it unset")
    return code


def _before_the_first_statement(code: str, line: str) -> str:
    """Python wants a docstring and `__future__` imports first."""
    code = code.removeprefix("\ufeff")
    try:
        module = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return f"{line}\n{code}"
    body = module.body[1:] if ast.get_docstring(module) is not None else module.body
    futures = [
        node for node in module.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    ]
    leading = futures or module.body[: len(module.body) - len(body)]
    if not leading:
        return f"{line}\n{code}"
    # By position, not by line: another statement may follow on the same one.
    last, lines = leading[-1], code.encode().splitlines(keepends=True)
    assert last.end_lineno is not None
    assert last.end_col_offset is not None
    at = sum(map(len, lines[: last.end_lineno - 1])) + last.end_col_offset
    return f"{code.encode()[:at].decode()}; {line}{code.encode()[at:].decode()}"
