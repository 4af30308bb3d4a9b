"""The data behind a cell's values and its exception, as JSON, for a run that has `detailed_results`."""

from __future__ import annotations

import json
from typing import Any

from . import results

COLUMNS = "application/vnd.shutfast.columns+json"
CHART = "application/vnd.shutfast.chart+json"
ERROR = "application/vnd.shutfast.error+json"
# Past these, a value has only its ordinary forms, so that its data does not crowd them out.
MAX_FRAME_VALUES = 1_000_000
MAX_JSON_LENGTH = 4 << 20


def describe_collection(value: Any) -> dict[str, str]:
    return as_form("application/json", value, plain)


def describe_frame(value: Any) -> dict[str, str]:
    if value.size > MAX_FRAME_VALUES:
        return {}
    columns = {str(name): column.tolist() for name, column in value.items()}
    return as_form(COLUMNS, columns, plain_or_text)


def describe_figure(value: Any) -> dict[str, str]:
    """Needs the package e2b-charts."""
    return as_form(CHART, __import__("e2b_charts").chart_figure_to_dict(value), plain_or_text)


def as_form(kind: str, data: object, convert: Any) -> dict[str, str]:
    text = json.dumps(data, ensure_ascii=False, default=convert)
    if len(text) > MAX_JSON_LENGTH:
        return {}
    if "NaN" in text or "Infinity" in text:
        # JSON has no such numbers.
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return {kind: text}


def plain(value: Any) -> object:
    """Converts numpy's arrays and numbers, times, and the missing values of pandas."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    for method in "isoformat", "tolist":
        if hasattr(type(value), method):
            return getattr(value, method)()
    raise TypeError


def plain_or_text(value: Any) -> object:
    try:
        return plain(value)
    except TypeError:
        return str(value)


def send_error(error: BaseException, traceback: str) -> None:
    try:
        value = str(error)
    except Exception:
        value = "<exception str() failed>"
    described = {"name": type(error).__name__, "value": value, "traceback": traceback}
    results.send({ERROR: json.dumps(described, ensure_ascii=False)})
