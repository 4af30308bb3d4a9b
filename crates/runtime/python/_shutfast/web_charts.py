"""Charts that a browser would draw. Each is sent as its JSON, and as a PNG where its library can make one."""

from __future__ import annotations

import importlib
import importlib.util
import io
import json
import logging
from collections.abc import Callable
from typing import Any

from . import forms, results, session

MAX_REASON_CHARACTERS = 200

# Whether kaleido has ever made an image here, and whether this cell has left its browser running.
has_drawn = False
has_browser = False


def send_chart(label: str, chart: dict[str, Any], renderer: str, draw: Callable[[], bytes]) -> None:
    """`renderer` is the package that `draw` needs. With no image, the text says why."""
    try:
        if importlib.util.find_spec(renderer.replace("-python", "").replace("-", "_")) is None:
            label += f"; install {renderer} to get it as an image"
        else:
            chart["image/png"] = draw()
    except Exception as error:
        message = error.args[0] if error.args and isinstance(error.args[0], str) else str(error)
        reason = " ".join(message.split())[:MAX_REASON_CHARACTERS] or type(error).__name__
        label += f"; {renderer} could not make an image of it: {reason}"
    results.send(forms.as_texts({"text/plain": f"<{label}>", **chart}))


def show_plotly(fig: Any, *_arguments: object, **options: Any) -> None:
    plotly = importlib.import_module("plotly.io")
    text = plotly.to_json(fig, validate=False)
    figure = json.loads(text)
    kinds = sorted({trace.get("type", "scatter") for trace in figure.get("data", [])})
    title = figure.get("layout", {}).get("title") or {}
    title = title.get("text") if isinstance(title, dict) else title
    label = "Plotly chart" + (f" {title!r}" if title else "") + f" ({', '.join(kinds) or 'empty'})"
    size: dict[str, float] = {name: options[name] for name in ("width", "height", "scale") if name in options}
    chart = {"application/vnd.plotly.v1+json": text}
    send_chart(label, chart, "kaleido", lambda: draw_plotly(figure, size))


def draw_plotly(figure: dict[str, Any], size: dict[str, float]) -> bytes:
    global has_drawn, has_browser
    kaleido = importlib.import_module("kaleido")
    if not hasattr(kaleido, "start_sync_server"):
        return bytes(importlib.import_module("plotly.io").to_image(figure, "png", validate=False, **size))
    # The text of the chart reports a failure.
    logging.getLogger("choreographer").setLevel(logging.ERROR)
    # MathJax would be fetched from the internet.
    settings = {"mathjax": False}
    # A browser takes seconds to start, so a cell's later charts share one. That waits for ever if it
    # cannot start, which is why the first chart does not use it.
    if has_drawn and not kaleido._global_server.is_running():
        kaleido.start_sync_server(**settings)
        has_browser = True
    own_browser = {} if kaleido._global_server.is_running() else {"kopts": settings}
    image = kaleido.calc_fig_sync(figure, opts={"format": "png", **size}, **own_browser)
    has_drawn = True
    return bytes(image)


def close_browser(_succeeded: bool) -> None:
    global has_browser
    if has_browser:
        has_browser = False
        importlib.import_module("kaleido").stop_sync_server(silence_warnings=True)


session.after_cell.append(close_browser)


def patch_plotly_show(module: Any) -> None:
    module.show = show_plotly


def patch_plotly_offline(module: Any) -> None:
    def iplot(figure_or_data: Any, *_arguments: object, **_options: object) -> None:
        show_plotly(importlib.import_module("plotly.graph_objects").Figure(figure_or_data))

    module.iplot = iplot
    module.init_notebook_mode = lambda *_arguments, **_options: None


def show_altair(chart: Any, *_arguments: object, **_options: object) -> None:
    def draw() -> bytes:
        image = io.BytesIO()
        chart.save(image, format="png")
        return image.getvalue()

    version = importlib.import_module("altair").SCHEMA_VERSION.partition(".")[0]
    spec = {f"application/vnd.vegalite.{version}+json": chart.to_json(indent=None)}
    page = forms.forms_of(chart).get("text/html")
    send_chart("Altair chart", {**spec, "text/html": page}, "vl-convert-python", draw)


def patch_altair(altair: Any) -> None:
    altair.TopLevelMixin.show = show_altair


def show_bokeh(obj: Any, *_arguments: object, **_options: object) -> None:
    def draw() -> bytes:
        image = io.BytesIO()
        importlib.import_module("bokeh.io.export").get_screenshot_as_png(obj).save(image, format="png")
        return image.getvalue()

    embed = importlib.import_module("bokeh.embed")
    # The page links to Bokeh's scripts, which are over a megabyte.
    page = embed.file_html(obj, importlib.import_module("bokeh.resources").CDN, "Bokeh chart")
    send_chart("Bokeh chart", {"application/json": embed.json_item(obj), "text/html": page}, "selenium", draw)


def patch_bokeh_show(module: Any) -> None:
    def show(obj: Any, *_arguments: object, **_options: object) -> None:
        if importlib.import_module("bokeh.io.state").curstate().file:
            importlib.import_module("bokeh.io.saving").save(obj)
        show_bokeh(obj)

    module.show = show


def patch_bokeh_output(module: Any) -> None:
    module.output_notebook = lambda *_arguments, **_options: None
