"""Runs code once, as the script that it would otherwise be."""

from __future__ import annotations

import builtins
import json
import os
import sys
from importlib.machinery import SourceFileLoader

from . import hooks, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


def main(text: str) -> None:
    request = json.loads(text)
    path = request["path"]
    source = request["source"]
    if not request["is_saved"]:
        with open(path, "wb") as file:
            file.write(source.encode())
    sys.argv[0] = path
    if sys.path[0] == os.path.dirname(os.path.realpath(__spec__.origin or "")):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    loader = SourceFileLoader("__main__", path)
    session.variables.update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    session.is_gated = request["is_gated"]
    adapters = dict(hooks.FONTS)
    if request["rewritten"] is not None or "IPython" in source:
        hooks.add_notebook_names()
        adapters.update(hooks.NOTEBOOK)
    if request["rewritten"] is None:
        hooks.install(adapters)
        run_plain(source, path)
    else:
        hooks.install({**adapters, **hooks.WORKERS})
        run_rewritten(source, request["rewritten"], path)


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
