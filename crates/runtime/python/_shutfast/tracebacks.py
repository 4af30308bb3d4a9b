"""Prints an error with only the user's code and the libraries that it called."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback

from . import session

NO_INPUT = "No one can type into a cell. Put the value in the code, or send it as the run's `stdin`.\n"
# A command's name, followed by nothing or by what Python would not put there.
SHELL_COMMAND = re.compile(
    r"(cd|pwd|ls|ll|cat|cp|mv|rm|mkdir|rmdir|touch|echo|head|tail|grep|find|wc|which|curl|wget|git|unzip|tar"
    r"|python3?|npm|uv|conda|apt|apt-get)($| +(?![-+*/]?=|[(,+*] )[^ (])"
)


def report(error: BaseException) -> None:
    summary = traceback.TracebackException.from_exception(error)
    clean(summary)
    files = [frame.filename for frame in summary.stack]
    first = next((at for at, file in enumerate(files) if not session.is_library(file)), 0)
    del summary.stack[:first]
    if isinstance(error, session.UsageError):
        place = f"line {summary.stack[-1].lineno}: " if summary.stack else ""
        text = f"UsageError: {place}{error}\n"
    else:
        text = "".join(summary.format())
    if isinstance(error, EOFError) and error.args == ("EOF when reading a line",):
        text += NO_INPUT
    text += shell_advice(error, summary)
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    if session.has_details:
        from . import details

        details.send_error(error, text)
        return
    os.write(2, text.encode(errors="backslashreplace"))


def shell_advice(error: BaseException, summary: traceback.TracebackException) -> str:
    """IPython runs a bare `ls` or `cd`, so people and models write them."""
    if isinstance(error, SyntaxError):
        line = (error.text or "").strip()
    elif isinstance(error, NameError) and summary.stack:
        line = summary.stack[-1].line or ""
    else:
        return ""
    command = SHELL_COMMAND.match(line)
    if command is None or (isinstance(error, NameError) and f"'{command[1]}'" not in str(error)):
        return ""
    mark = "%" if command[1] in ("cd", "ll") else "!"
    return f"This is Python. To run the command, write `{mark}{line}`.\n"


def clean(first: traceback.TracebackException) -> None:
    """Removes this package's frames, from the error and from those that led to it."""
    start_file = __spec__.origin
    pending = [first]
    while pending:
        summary = pending.pop()
        frames: list[traceback.FrameSummary] = []
        for frame in summary.stack:
            if frame.filename.startswith("<_shutfast") or frame.filename == start_file:
                continue
            is_rewritten = frame.lineno in session.rewritten_lines.get(frame.filename, ())
            if is_rewritten and sys.version_info >= (3, 11):
                frame.colno = frame.end_colno = None
            # `%time f()` has a frame for the magic, and another on the same line for its code.
            if not is_rewritten or frames[-1:] != [frame]:
                frames.append(frame)
        summary.stack[:] = frames
        causes = [summary.__cause__, summary.__context__, *(getattr(summary, "exceptions", None) or ())]
        pending.extend(cause for cause in causes if cause is not None)
