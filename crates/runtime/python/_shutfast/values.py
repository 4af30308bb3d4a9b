"""Puts Python's values into a shell line or a magic's arguments.

The host has split the line into parts. A part is text, or a tuple for `{expression}` or `$name`: what was
written, a shell variable for the value, and the shell code that expands that variable.
"""

from __future__ import annotations

import re
from types import FrameType

from .session import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    Parts = list[str | tuple[str, str, str]]


def as_text(parts: Parts, frame: FrameType) -> str:
    """The line with each value written into it, as in a notebook."""
    text = ""
    for part in parts:
        if isinstance(part, str):
            text += part
        else:
            value = value_of(part[0], frame)
            text += part[0] if value is None else value
    return text


def as_judged(parts: Parts, frame: FrameType) -> tuple[str, dict[str, str]]:
    """The script that the gate judged, and the variables that carry the values to it."""
    script = ""
    variables = {}
    for part in parts:
        if isinstance(part, str):
            script += part
            continue
        written, variable, reference = part
        script += reference
        value = value_of(written, frame)
        if value is not None:
            variables[variable] = value
        elif written.startswith("{"):
            variables[variable] = written
    refuse_hidden_commands([part for part in parts if isinstance(part, str)], list(variables.values()))
    return script, variables


def refuse_hidden_commands(texts: list[str], values: list[str]) -> None:
    """Bash expands a value again in a subscript, as in `$(( a[...] ))`, and in a declared array."""
    pieces = texts + values
    has_subscript = any("[" in piece for piece in pieces)
    declares = any(re.search(r"\b(declare|typeset|local|export|readonly|compgen)\b", text) for text in texts)
    has_substitution = any(re.search(r"`|\$[({\[]", value) for value in values)
    has_array = declares and any(re.search(r"[<>]\(", value) for value in values)
    # One piece may have the dollar, and another the parenthesis.
    dollars = {piece for piece in pieces if piece.rstrip("'\"").endswith("$")}
    openings = {piece for piece in pieces if piece.lstrip("'\"\\").startswith(("(", "{"))}
    has_halves = dollars and openings and not (dollars | openings).isdisjoint(values)
    if has_array or ((has_subscript or declares) and (has_substitution or has_halves)):
        raise UsageError(
            "a Python value in this shell line holds a substitution, such as `$(...)`, that bash could run "
            "where the gate cannot read it; pass the text in a file"
        )


def value_of(written: str, frame: FrameType) -> str | None:
    """Returns `None` if Python has no such value, so that the text is the shell's own."""
    names = {**frame.f_globals, **frame.f_locals}
    if written.startswith("$"):
        return value_of_name(written[1:].split("."), names)
    expression = written[1:-1].strip()
    formatted = f"f'''{{{expression}}}'''"
    for code in f"format(({expression}))", formatted:
        try:
            return str(eval(code, names))
        except SyntaxError:
            # It may have a conversion or a format, as `{x!r}` and `{x:.2f}` do.
            continue
        except Exception:
            return None
    return None


def value_of_name(words: list[str], names: dict[str, object]) -> str | None:
    """What follows a dot is an attribute in `$args.path`, and text in `$name.csv`."""
    if words[0] not in names:
        return None
    value = names[words.pop(0)]
    while words and not callable(getattr(value, words[0], str)):
        value = getattr(value, words.pop(0))
    return ".".join([str(value), *words])
