"""The checks that PraisonAI's subprocess sandbox makes on the text of code and commands before it runs them.

Code can get around any such check. They keep a config's meaning, and the sandbox is what confines.
"""

from __future__ import annotations

import ast
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

from praisonaiagents.sandbox import SandboxConfig, SecurityPolicy

from shutfast._errors import DeniedError
from shutfast._host_paths import is_within
from shutfast._options import check_list
from shutfast.praisonai import _policy

_SHELLS = {"sh", "bash", "dash", "zsh", "csh", "ksh", "cmd", "powershell"}
# The body of a quoted here-document is a file's content. The model's `write_file` tool sends one.
_QUOTED_DOCUMENT = re.compile(r"<<'(?P<end>[^'\n]+)'\n(?:.*?\n)??(?P=end)$", re.DOTALL | re.MULTILINE)


def check_python(config: SandboxConfig, code: str) -> None:
    """Applies `blocked_imports`, whose entries are modules, dotted names and functions."""
    blocked = set(check_list("blocked_imports", config.security_policy.blocked_imports))
    if not blocked or (_is_native(config) and blocked == set(SecurityPolicy().blocked_imports)):
        return
    try:
        # It is parsed as bytes, so that a `coding` line means here what it will mean to the interpreter.
        tree = ast.parse(code.encode(errors="replace"))
    except (SyntaxError, ValueError):
        # The interpreter reports it, with its line.
        return
    except (RecursionError, MemoryError):
        raise _denied("code that is nested too deeply to check", "blocked_imports") from None
    for name in _names_used(tree):
        if name in blocked:
            raise _denied(f"`{name}`", "blocked_imports")


def _names_used(tree: ast.Module) -> Iterator[str]:
    """Each module that is imported, name that is called, and attribute, with aliases spelt out."""
    nodes = list(ast.walk(tree))
    origins: dict[str, set[str]] = {}
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
        for alias in node.names:
            origin = package + alias.name
            origins.setdefault(alias.asname or alias.name, set()).add(origin)
            parts = origin.split(".")
            yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield node.func.id
        elif isinstance(node, ast.Attribute):
            yield from _dotted_names(node, origins)


def _dotted_names(node: ast.expr, origins: dict[str, set[str]]) -> list[str]:
    suffix = ""
    while isinstance(node, ast.Attribute):
        suffix = f".{node.attr}{suffix}"
        node = node.value
    if not isinstance(node, ast.Name):
        return []
    return [start + suffix for start in (node.id, *origins.get(node.id, ()))]


def check_command(config: SandboxConfig, line: str, *, wants_shell: bool) -> None:
    """Applies `allow_subprocess` and `blocked_commands`."""
    policy = config.security_policy
    text = _QUOTED_DOCUMENT.sub("", line)
    words = _words(text)
    starts_shell = bool(words) and posixpath.basename(words[0]) in _SHELLS
    if not policy.allow_subprocess and (wants_shell or starts_shell):
        remedy = "set `allow_subprocess=True`, which a model's shell and file tools need"
        raise DeniedError("nothing ran: the security policy denied a shell", remedy)
    for entry in filter(None, check_list("blocked_commands", policy.blocked_commands)):
        pattern = re.escape(entry)
        if entry in SecurityPolicy().blocked_commands:
            if _is_native(config):
                continue
            # Without word boundaries, the default `dd` would stop `git add`.
            pattern = rf"\b{pattern}" if " " in entry else rf"\b{pattern}\b"
        if re.search(pattern, text) or re.search(pattern, " ".join(words)):
            raise _denied(f"`{entry}`", "blocked_commands")


def check_paths(config: SandboxConfig, line: str, cwd: str, own_folders: list[str]) -> None:
    """Applies `blocked_paths` and `allowed_paths` to the words that are paths. `own_folders` are allowed."""
    if _is_native(config):
        return
    words = _words(_QUOTED_DOCUMENT.sub("", line))
    scripts = [script for flag, script in pairwise(words) if flag == "-c"]
    words += [word for script in scripts for word in _words(script)]
    blocked = [form for path in _policy.blocked(config) for form in (path, os.path.realpath(path))]
    for word in words:
        if not word.startswith(("/", "~", ".")) or "\0" in word:
            continue
        path = "/" + posixpath.normpath(posixpath.join(cwd, os.path.expanduser(word))).lstrip("/")
        if is_within(path, *blocked) or is_within(os.path.realpath(path), *blocked):
            raise _denied(f"the path {word}", "blocked_paths")
        if config.security_policy.allowed_paths and not is_within(path, *own_folders):
            raise _denied(f"the path {word}", "allowed_paths")


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _is_native(config: SandboxConfig) -> bool:
    """The sandbox behind `SandboxConfig.native` checks no text, so the default lists are not its rules."""
    return config.sandbox_type.lower() in ("native", "sandlock") or "writable_paths" in config.metadata


def _denied(what: str, field: str) -> DeniedError:
    message = f"nothing ran: the security policy denied {what}"
    return DeniedError(message, f"do without it, or change `{field}`")
