"""Sends as a PNG what matplotlib, Pillow and OpenCV would show in a window."""

from __future__ import annotations

import functools
import io
import sys
import weakref
from typing import Any

from . import forms, results, session

# The hash of each figure's last image, so that a figure that is still open is not sent twice.
sent: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def show_figure(figure: Any, unless_sent: bool = False) -> None:
    if unless_sent and figure in sent and not figure.stale:
        return
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    figure.stale = False
    image = file.getvalue()
    if not unless_sent or sent.get(figure) != hash(image):
        sent[figure] = hash(image)
        shown = {"image/png": image, "text/plain": repr(figure), **forms.details_of(figure)}
        results.send(forms.as_texts(shown))


def show_grid(grid: Any) -> None:
    show_figure(grid.figure)


def flush_figures(are_wanted: bool = True) -> None:
    """Closes the open figures, and sends them first if they are wanted. An empty one is not sent."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None or not hasattr(pyplot, "get_fignums"):
        return
    try:
        for number in pyplot.get_fignums() if are_wanted else ():
            figure = pyplot.figure(number)
            # Every figure has its background.
            if len(figure.get_children()) > 1:
                show_figure(figure, unless_sent=True)
    finally:
        if pyplot.get_fignums():
            pyplot.close("all")


def patch_pyplot(pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_arguments: object, **_options: object) -> None:
        flush_figures()

    pyplot.show = show
    if "pylab" in sys.modules:
        vars(sys.modules["pylab"])["show"] = show
    session.after_cell.append(flush_figures)


def patch_figure(module: Any) -> None:
    def show(figure: Any, *_arguments: object, **_options: object) -> None:
        show_figure(figure)

    module.Figure.show = show


def patch_pillow(module: Any) -> None:
    def show(image: Any, *_arguments: object, **_options: object) -> bool:
        has_png = image.mode not in ("CMYK", "F", "HSV", "LAB", "YCbCr")
        results.display(image if has_png else image.convert("RGB"))
        return True

    module.show = show


def patch_opencv(cv2: Any) -> None:
    def imshow(winname: str, mat: Any) -> None:
        _, image = cv2.imencode(".png", mat)
        results.send(forms.as_texts({"image/png": image.tobytes(), "text/plain": f"<Image {winname!r}>"}))

    cv2.imshow = imshow
    cv2.waitKey = lambda *_arguments, **_options: -1
    for name in "namedWindow", "destroyWindow", "destroyAllWindows":
        setattr(cv2, name, lambda *_arguments, **_options: None)
