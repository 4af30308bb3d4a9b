"""DB-GPT's ways to start code, and the check that each still has the shape that its hook relies on.

DB-GPT has no setting for this. The check reads its source: importing the app would configure it too soon.
"""

from __future__ import annotations

import ast
import asyncio
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from shutfast.dbgpt import _charts, _code_agent, _reports, _scripts, _skill_names
from shutfast.dbgpt._after_import import after_import

_TOOLS = "dbgpt_app.openapi.api_v1.tools"
_SUBAGENT = "dbgpt_app.openapi.api_v1.subagent.react_tools"
_LOCAL_RUNTIME = "dbgpt_sandbox.sandbox.execution_layer.local_runtime"
_STARTS_A_PROCESS = re.compile(
    r".*\b(create_subprocess_\w+|Popen)|subprocess\.\w+|os\.(system|popen|exec\w+|spawn\w+)"
)


class _UnsupportedVersionError(Exception):
    """This DB-GPT is not as the hook expects."""


def redirect_all() -> list[str]:
    """Returns the paths that are left on the host, each with the reason."""
    paths: dict[str, Callable[[], None]] = {
        "the shell tool": _redirect_shell,
        "the Python tool": _redirect_python,
        "skill scripts": _redirect_skills,
        "the code agent": _redirect_code_agent,
        "the HTML tool": _redirect_html,
    }
    failures = []
    for name, redirect in paths.items():
        try:
            redirect()
        except (_UnsupportedVersionError, ImportError, AttributeError, OSError, SyntaxError) as error:
            failures.append(f"{name} ({error})")
    return failures


def _redirect_shell() -> None:
    from shutfast.dbgpt._runtime import ShutfastRuntime

    _replace(_LOCAL_RUNTIME, "LocalRuntime", ShutfastRuntime)
    for module in f"{_TOOLS}.shell_interpreter", _SUBAGENT:
        _expect(module, "shell_interpreter", "LocalRuntime")
        if repr(_charts.SHELL_TRIGGER) not in ast.unparse(_source(module)):
            raise _UnsupportedVersionError(f"{module} has another way to choose the images that it publishes")


def _redirect_python() -> None:
    _hook_asyncio()
    _expect(f"{_TOOLS}.code_interpreter", "_run_python_file", "asyncio.create_subprocess_exec")
    _expect(f"{_TOOLS}.code_interpreter", "code_interpreter", "_run_python_file")
    _expect(f"{_TOOLS}.execute_analysis", "_run_analysis", "_run_python_file")
    _expect(_SUBAGENT, "code_interpreter", "asyncio.create_subprocess_exec")


def _redirect_skills() -> None:
    _hook_asyncio()
    after_import(_skill_names.MODULE, _skill_names.guard)
    _expect(*_scripts.SKILL_RUNNER, "asyncio.create_subprocess_exec")


def _redirect_code_agent() -> None:
    _replace("dbgpt.util.code_utils", "execute_code", _code_agent.execute_code)
    _expect("dbgpt.agent.expand.actions.code_action", "execute_code_blocks", "execute_code")


def _redirect_html() -> None:
    for module in f"{_TOOLS}.{_reports.TOOL}", _SUBAGENT:
        after_import(module, _reports.guard)
        _expect(module, _reports.TOOL, "open")


def _hook_asyncio() -> None:
    # One of the callers is a closure that imports asyncio itself, so there is no nearer name to replace.
    if not isinstance(asyncio.create_subprocess_exec, _scripts.Hook):
        asyncio.create_subprocess_exec = _scripts.Hook(asyncio.create_subprocess_exec)


def _replace(module: str, name: str, replacement: object) -> None:
    """Replaces the name in `module`, and in the DB-GPT modules that have imported it already."""
    original = getattr(importlib.import_module(module), name)
    for loaded_name, loaded in list(sys.modules.items()):
        if loaded_name.startswith("dbgpt") and getattr(loaded, "__dict__", {}).get(name) is original:
            setattr(loaded, name, replacement)


def _expect(module: str, function: str, callee: str) -> None:
    """`function` must call `callee`, and nothing in its module may start a process past the hook."""
    calls = set(_calls(_source(module), ""))
    if (function, callee) not in calls:
        raise _UnsupportedVersionError(f"{module}.{function} no longer calls {callee}")
    for caller, called in sorted(calls):
        hooked = called == "asyncio.create_subprocess_exec" and (module, caller) in _scripts.RUNNERS
        if _STARTS_A_PROCESS.fullmatch(called) and not hooked:
            raise _UnsupportedVersionError(f"{module}.{caller} calls {called}")


def _source(module: str) -> ast.Module:
    package, *rest = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise _UnsupportedVersionError(f"{package} is not installed")
    return ast.parse(Path(spec.submodule_search_locations[0], *rest).with_suffix(".py").read_bytes())


def _calls(node: ast.AST, function: str) -> Iterator[tuple[str, str]]:
    """Each call by name, with the innermost function that makes it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and isinstance(child.func, ast.Name | ast.Attribute):
            yield function, ast.unparse(child.func)
        is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)
        yield from _calls(child, getattr(child, "name", function) if is_function else function)
