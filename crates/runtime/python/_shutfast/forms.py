"""Turns a value into its forms: text, HTML, images and so on."""

from __future__ import annotations

import contextlib
import json
import sys
from binascii import b2a_base64

from . import results, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
    "application/pdf": "_repr_pdf_",
}
BINARY_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# These need more than their own methods give. Each is a module, its class, and the function that shows one.
CHARTS = (
    ("matplotlib.figure", "Figure", "charts.show_figure"),
    ("seaborn.axisgrid", "_BaseGrid", "charts.show_grid"),
    ("plotly.basedatatypes", "BaseFigure", "web_charts.show_plotly"),
    ("altair", "TopLevelMixin", "web_charts.show_altair"),
    ("bokeh.models", "LayoutDOM", "web_charts.show_bokeh"),
)


def is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing, since a value's class is always loaded already."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def offers(value: object, method: str) -> bool:
    """A class does not offer its instances' methods, nor a mock those that it invents."""
    return callable(getattr(type(value), method, None))


def show(value: Any) -> None:
    for module, name, shower in CHARTS:
        if is_a(value, module, name):
            home, function = shower.split(".")
            getattr(__import__(f"{__package__}.{home}", fromlist=[function]), function)(value)
            return
    if offers(value, "_ipython_display_"):
        with contextlib.suppress(NotImplementedError, ImportError):
            value._ipython_display_()
            return
    results.send(forms_of(value))


def forms_of(value: Any) -> dict[str, str]:
    forms: dict[str, str] = {}
    # One form that fails must not hide the others.
    if offers(value, "_repr_mimebundle_"):
        with contextlib.suppress(Exception):
            forms.update(as_texts(without_metadata(value._repr_mimebundle_(include=None, exclude=None))))
    for kind, method in METHODS.items():
        is_repeat = kind in forms or (kind == "image/jpeg" and "image/png" in forms)
        if not is_repeat and offers(value, method):
            with contextlib.suppress(Exception):
                forms.update(as_texts({kind: without_metadata(getattr(value, method)())}))
    if "text/plain" not in forms:
        forms["text/plain"] = plain_text(value)
    return as_texts({"text/plain": forms.pop("text/plain"), **details_of(value), **forms})


def details_of(value: Any) -> dict[str, str]:
    """The data behind a value, as JSON, if the run asked for that."""
    if not session.has_details:
        return {}
    if isinstance(value, (list, dict)):
        from .details import describe_collection as describe
    elif is_a(value, "pandas", "DataFrame"):
        from .details import describe_frame as describe
    elif is_a(value, "matplotlib.figure", "Figure"):
        from .details import describe_figure as describe
    else:
        return {}
    # A value that JSON cannot hold still has its other forms.
    with contextlib.suppress(Exception):
        return describe(value)
    return {}


def plain_text(value: Any) -> str:
    if is_a(value, "pandas.io.formats.style", "Styler"):
        return repr(value.data)
    return repr(value)


def without_metadata(form: Any) -> Any:
    return form[0] if isinstance(form, tuple) and len(form) == 2 else form


def as_texts(forms: Any) -> dict[str, str]:
    kept = [(str(kind), form) for kind, form in forms.items() if form is not None]
    return {kind: as_text(kind, form) for kind, form in kept[: results.MAX_FORMS]}


def as_text(kind: str, form: object) -> str:
    if isinstance(form, (bytes, bytearray, memoryview)):
        if kind.startswith("text/") or kind.endswith(("+xml", "json")):
            return bytes(form).decode(errors="replace")
        return b2a_base64(form, newline=False).decode()
    if isinstance(form, str):
        # An image that is a string is in base64 already.
        return "".join(form.split()) if kind in BINARY_TYPES else form
    if kind.endswith("json"):
        return json.dumps(form, ensure_ascii=False, default=str)
    raise TypeError(f"{kind} must be a string or bytes, not {type(form).__name__}")
