"""The classes of `IPython.display`, for where IPython is not installed."""

from __future__ import annotations

import base64
import html
import json
import mimetypes
import os
from typing import Any

from .results import DisplayHandle, display

__all__ = [
    "HTML",
    "JSON",
    "SVG",
    "Audio",
    "Code",
    "DisplayHandle",
    "DisplayObject",
    "FileLink",
    "IFrame",
    "Image",
    "Javascript",
    "Latex",
    "Markdown",
    "Math",
    "Pretty",
    "Video",
    "display_html",
    "display_json",
    "display_latex",
    "display_markdown",
    "display_png",
    "display_svg",
]

IMAGE_SIGNATURES = {b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}


class DisplayObject:
    """`data` is the content, or else a file's path or a URL."""

    media_type = "text/plain"
    is_binary = False

    def __init__(self, data: Any = None, url: Any = None, filename: Any = None, **_options: object) -> None:
        if isinstance(data, os.PathLike):
            data = os.fspath(data)
        if isinstance(data, str) and data.startswith(("http://", "https://")) and len(data.split()) == 1:
            data, url = None, data
        elif isinstance(data, str) and os.path.isfile(data):
            data, filename = None, data
        if filename is not None:
            with open(filename, "rb") as file:
                data = file.read() if self.is_binary else file.read().decode()
        self.data = data
        self.url = url
        self.filename = filename

    def __repr__(self) -> str:
        return f"<IPython.core.display.{type(self).__name__} object>"

    def forms(self) -> dict[str, Any]:
        return {self.media_type: self.data}

    def _repr_mimebundle_(self, **_options: object) -> dict[str, Any]:
        if self.data is None and self.url is not None:
            return {"text/html": self.link(html.escape(self.url))}
        return self.forms()

    def link(self, url: str) -> str:
        return f'<a href="{url}">{url}</a>'


class Pretty(DisplayObject):
    pass


class Code(DisplayObject):
    pass


class HTML(DisplayObject):
    media_type = "text/html"


class Markdown(DisplayObject):
    media_type = "text/markdown"


class Latex(DisplayObject):
    media_type = "text/latex"


class Math(DisplayObject):
    def forms(self) -> dict[str, Any]:
        return {"text/latex": f"$\\displaystyle {self.data.strip('$')}$"}


class SVG(DisplayObject):
    media_type = "image/svg+xml"


class Javascript(DisplayObject):
    media_type = "application/javascript"


class JSON(DisplayObject):
    def forms(self) -> dict[str, Any]:
        return {"application/json": json.loads(self.data) if isinstance(self.data, str) else self.data}


class Image(DisplayObject):
    is_binary = True

    def __init__(self, data: Any = None, url: Any = None, filename: Any = None, **options: object) -> None:
        super().__init__(data, url, filename, **options)
        if isinstance(self.data, str):
            try:
                self.data = base64.b64decode("".join(self.data.split()), validate=True)
            except ValueError:
                raise FileNotFoundError(f"No such file or directory: {self.data[:200]!r}") from None

    def forms(self) -> dict[str, Any]:
        image = bytes(self.data)
        kinds = (kind for signature, kind in IMAGE_SIGNATURES.items() if image.startswith(signature))
        return {next(kinds, "image/png"): image}

    def link(self, url: str) -> str:
        return f'<img src="{url}"/>'


class Audio(DisplayObject):
    is_binary = True

    def forms(self) -> dict[str, Any]:
        kind = mimetypes.guess_type(self.filename or "")[0] or "application/octet-stream"
        return {"text/html": self.link(f"data:{kind};base64,{base64.b64encode(self.data).decode()}")}

    def link(self, url: str) -> str:
        return f'<audio controls src="{url}"></audio>'


class Video(Audio):
    def forms(self) -> dict[str, Any]:
        return {"text/html": self.link(html.escape(self.filename))} if self.filename else super().forms()

    def link(self, url: str) -> str:
        return f'<video controls src="{url}"></video>'


class FileLink(DisplayObject):
    def __init__(self, path: Any, *_arguments: object, **_options: object) -> None:
        super().__init__(url=os.fspath(path))

    def __repr__(self) -> str:
        return str(os.path.abspath(self.url))


class IFrame(DisplayObject):
    def __init__(self, src: str, width: object, height: object, **_options: object) -> None:
        super().__init__(url=src)
        self.size = f'width="{width}" height="{height}"'

    def link(self, url: str) -> str:
        return f'<iframe {self.size} src="{url}"></iframe>'


def displayer(media_type: str) -> Any:
    def display_as(*values: object, raw: bool = False, **_options: object) -> None:
        for value in values:
            display({media_type: value} if raw else value, raw=raw)

    return display_as


display_html = displayer("text/html")
display_json = displayer("application/json")
display_latex = displayer("text/latex")
display_markdown = displayer("text/markdown")
display_png = displayer("image/png")
display_svg = displayer("image/svg+xml")
