"""Sends rich values to the host, as one line of JSON each."""

from __future__ import annotations

import _thread
import os

from . import session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

# It is closed between cells. Code that is not a cell has none, and prints its values.
pipe: BinaryIO | None = None
# Where `%%capture` is collecting values.
captured: list[dict[str, str]] | None = None
writing = _thread.allocate_lock()
# The host drops a value that has more.
MAX_FORMS = 16
MAIN_MARK = "application/vnd.shutfast.main"
# The thread that is showing the value of a cell's last expression, if that is to be marked.
main_value_thread: int | None = None


def send(forms: dict[str, str]) -> None:
    """`forms` has a text for each media type."""
    if captured is not None:
        captured.append(forms)
    elif pipe is None:
        print(forms.get("text/markdown") or forms.get("text/plain", ""))
    elif not pipe.closed:
        import json

        if main_value_thread == _thread.get_ident():
            forms = dict([(MAIN_MARK, "true"), *forms.items()][:MAX_FORMS])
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


def display_main(value: object) -> None:
    """Shows the value of a cell's last expression."""
    global main_value_thread
    main_value_thread = _thread.get_ident() if session.has_details else None
    try:
        display(value)
    finally:
        main_value_thread = None
