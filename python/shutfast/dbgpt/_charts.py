"""DB-GPT publishes the host file at each image path in a script's JSON output.

Such a path means a file in the sandbox. So each one is replaced by the path of a copy of that file.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shutfast._errors import DeniedError, InvalidRequestError, NotFoundError, TooLargeError
from shutfast._results import Result
from shutfast._sandbox import Sandbox

# The shell tool looks for images only in the output of a command with this text in it.
SHELL_TRIGGER = "generate_charts"

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_NO_IMAGE = "shutfast: an image was left out: the sandbox has no such file, or it could not be kept"
# What a file costs at least, so that the limit bounds their number too.
_MIN_FILE_BYTES = 4096


class Charts:
    """Copies images into `folder`, up to `max_bytes`. With zero, it accepts only what is there."""

    def __init__(self, sandbox: Sandbox, folder: Path, max_bytes: int) -> None:
        self._sandbox = sandbox
        self._folder = folder
        self._bytes_left = max_bytes

    def with_host_paths(self, result: Result, rewrite: Rewrite) -> Result:
        stdout = self._rewritten(result.stdout_bytes, rewrite)
        # The shell tool reads this in place of an empty standard output.
        stderr = self._rewritten(result.stderr_bytes, rewrite)
        return replace(
            result,
            stdout=stdout.decode(errors="replace"),
            stdout_bytes=stdout,
            stderr=stderr.decode(errors="replace"),
            stderr_bytes=stderr,
        )

    def _rewritten(self, output: bytes, rewrite: Rewrite) -> bytes:
        try:
            document = json.loads(output.decode(errors="replace").strip())
            original = json.dumps(document)
        except ValueError:
            return output
        except RecursionError:
            return b"shutfast: the output was left out: its JSON is nested too deeply to check\n"
        if isinstance(document, dict):
            rewrite(document, self)
        if json.dumps(document) == original:
            return output
        return json.dumps(document, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def host_copy(self, name: str) -> str | None:
        """The path of a host file that holds what the sandbox has at `name`."""
        path = self._folder / name
        try:
            content = self._sandbox.read_file(path)
        except (DeniedError, InvalidRequestError, NotFoundError, TooLargeError, UnicodeError):
            return None
        real = Path(os.path.realpath(path))
        is_in_folder = real.is_relative_to(self._folder.resolve()) and os.path.isfile(real)
        if is_in_folder and real.stat().st_size == len(content) and real.read_bytes() == content:
            return name if os.path.isabs(name) else str(path)
        self._bytes_left -= max(len(content), _MIN_FILE_BYTES)
        if self._bytes_left < 0:
            return None
        copy = Path(tempfile.mkdtemp(prefix="chart-", dir=self._folder), path.name)
        copy.write_bytes(content)
        return str(copy)


Rewrite = Callable[[dict[str, Any], Charts], None]


def in_skill_output(document: dict[str, Any], charts: Charts) -> None:
    """`{"chunks": [{"output_type": "image", "content": PATH}]}`. Content that is no path is a URL."""
    chunks = document.get("chunks")
    for chunk in chunks if isinstance(chunks, list) else []:
        if not isinstance(chunk, dict) or chunk.get("output_type") != "image":
            continue
        name = chunk.get("content")
        if isinstance(name, str) and os.path.isabs(name):
            copy = charts.host_copy(name) if _is_image(name) else None
            chunk.update({"content": copy} if copy else {"output_type": "text", "content": _NO_IMAGE})


def in_shell_output(document: dict[str, Any], charts: Charts) -> None:
    """`{"charts": {NAME: PATH}}`, or the inner object alone."""
    paths = document.get("charts", document)
    if not isinstance(paths, dict):
        return
    for key, name in paths.items():
        if isinstance(name, str) and _is_image(name):
            paths[key] = charts.host_copy(name) or _NO_IMAGE


def _is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)
