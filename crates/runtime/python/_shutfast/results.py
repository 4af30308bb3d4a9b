"""Sends rich values to the host, as one line of JSON each."""

from __future__ import annotations

import _thread
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

# It is closed between cells. Code that is not a cell has none, and prints its values.
pipe: BinaryIO | None = None
# Where `%%capture` is collecting values.
captured: list[dict[str, str]] | None = None
writing = _thread.allocate_lock()


def send(forms: dict[str, str]) -> None:
    """`forms` has a text for each media type."""
    if captured is not None:
        captured.append(forms)
    elif pipe is None:
        print(forms.get("text/markdown") or forms.get("text/plain", ""))
    elif not pipe.closed:
        import json

        line = json.dumps(forms, ensure_ascii=False).encode(errors="replace") + b"\n"
        with writing:
            pipe.write(line)
            pipe.flush()


class DisplayHandle:
    """What has been sent cannot be changed, so an update is one more value."""

    def __init__(self, display_id: object = None) -> None:
        self.display_id = display_id if isinstance(display_id, str) else os.urandom(16).hex()

    def display(self, value: object, **options: Any) -> None:
        display(value, **options)

    update = display


def display(*values: Any, raw: bool = False, display_id: object = None, **_options: object) -> Any:
    """Adds each value to the run's results, in every form that it offers."""
    from . import forms

    for value in values:
        if raw:
            send(forms.as_texts(value))
        else:
            forms.show(value)
    return DisplayHandle(display_id) if display_id else None
