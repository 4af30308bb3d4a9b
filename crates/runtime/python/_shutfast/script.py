"""Runs code once, as the script that it would otherwise be."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader

from . import hooks, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


def main(path: str, source: str, rewritten: str | None, is_gated: bool) -> None:
    sys.argv[0] = path
    if sys.path[0] == os.path.dirname(os.path.realpath(__spec__.origin or "")):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = SourceFileLoader("__main__", path)
    session.variables.update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    session.is_gated = is_gated
    if rewritten is not None:
        hooks.add_notebook_names()
        hooks.install({**hooks.FONTS, **hooks.NOTEBOOK, **hooks.WORKERS})
        run_rewritten(source, rewritten, path)
    elif "IPython" in source and "display" in source:
        hooks.add_last_finder()
        hooks.install({**hooks.FONTS, **hooks.NOTEBOOK})
        run_plain(source, path)
    else:
        hooks.install(hooks.FONTS)
        run_plain(source, path)


def run_plain(source: str, path: str) -> None:
    try:
        exec(compile(source.encode(), path, "exec", dont_inherit=True), session.variables)
    except SystemExit:
        raise
    except BaseException as error:
        report = sys.excepthook
        frames = error.__traceback__ and error.__traceback__.tb_next

        def report_without_ours(
            kind: type[BaseException], value: BaseException, _: TracebackType | None
        ) -> None:
            report(kind, value.with_traceback(frames), frames)

        sys.excepthook = report_without_ours
        raise


def run_rewritten(source: str, rewritten: str, path: str) -> None:
    from . import cells

    try:
        _, status = cells.run(source, rewritten, path)
    except Exception as error:
        from . import tracebacks

        tracebacks.report(error)
        status = 1
    sys.exit(status)
