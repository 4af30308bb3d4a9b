"""What the other modules share: the user's variables, and facts about the run in progress."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

variables: dict[str, Any] = vars(sys.modules["__main__"])
# False in a plain script, which only gets `IPython.display`.
is_notebook = False
# Whether a gate restricts shell code. Only the scripts that it judged may then run.
is_gated = True
# Whether this cell's results are to have what the module `details` adds.
has_details = False
# The line and exit status of this cell's last `pip` line, if that failed.
failed_install: tuple[int, int] | None = None
# For each file name, the lines that the host rewrote. Their columns are not those of the user's text.
rewritten_lines: dict[str, set[int]] = {}
before_cell: list[Callable[[], None]] = []
# Each is told whether the cell succeeded.
after_cell: list[Callable[[bool], None]] = []


class UsageError(Exception):
    """A magic or a shell line cannot be used that way."""


def is_library(path: str) -> bool:
    """Whether a file is part of Python or of an installed package, and so not the user's own."""
    standard_library = sys.modules["os"].__file__ or "<"
    return "-packages/" in path or path.startswith((standard_library.rpartition("/")[0], "<_", "<frozen"))
