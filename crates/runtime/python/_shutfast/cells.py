"""Compiles a cell's code, and runs it for the value of its last expression."""

from __future__ import annotations

import ast

from . import session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

IS_COROUTINE = 0x80
FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def lines_of(source: str) -> list[str]:
    return source.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def run(source: str, rewritten: str | None, name: str) -> tuple[object, int]:
    """Returns the cell's value and exit status. `rewritten` is the host's plain Python for `source`."""
    if rewritten is not None:
        note_rewritten_lines(rewritten, name)
    code = dedented(source if rewritten is None else rewritten)
    tree = parse(code, name)
    last_line = tree.body[-1].lineno if tree.body else 0
    session.failed_install = None
    value = evaluate(compile_steps(tree, code, name), session.variables, session.variables)
    return value, status_after(last_line)


def note_rewritten_lines(rewritten: str, name: str) -> None:
    lines = enumerate(rewritten.split("\n"), 1)
    calls = {number for number, line in lines if "__notebook__." in line}
    session.rewritten_lines.setdefault(name, set()).update(calls)


def status_after(last_line: int) -> int:
    """Code that ends by failing to install a package has failed, although a shell line raises nothing.

    A run with detailed results is a notebook's, to which only an exception is a failure.
    """
    line, status = session.failed_install or (0, 0)
    return status if line == last_line and not session.has_details else 0


def dedented(code: str) -> str:
    statements = (line for line in lines_of(code) if line.strip() and not line.lstrip().startswith("#"))
    if not next(statements, "").startswith((" ", "\t")):
        return code
    import textwrap

    return textwrap.dedent(code)


def parse(code: str, name: str) -> ast.Module:
    tree: ast.Module = compile(code, name, "exec", FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
    return tree


def compile_steps(tree: ast.Module, code: str, name: str) -> list[CodeType]:
    """The statements, and then the expression whose value is shown, if there is one."""
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr) or is_followed_by_semicolon(last, code):
        return [compile(tree, name, "exec", FLAGS, dont_inherit=True)]
    tree.body.pop()
    return [
        compile(tree, name, "exec", FLAGS, dont_inherit=True),
        compile(ast.Expression(last.value), name, "eval", FLAGS, dont_inherit=True),
    ]


def is_followed_by_semicolon(statement: ast.stmt, code: str) -> bool:
    line = lines_of(code)[(statement.end_lineno or 1) - 1]
    return line.encode()[statement.end_col_offset :].lstrip().startswith(b";")


def evaluate(steps: list[CodeType], global_names: dict[str, Any], local_names: Any) -> object:
    if any(step.co_flags & IS_COROUTINE for step in steps):
        from . import event_loop

        return event_loop.evaluate(steps, global_names, local_names)
    value = None
    for step in steps:
        value = eval(step, global_names, local_names)
    return value
