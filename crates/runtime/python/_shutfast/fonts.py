"""Lets matplotlib draw Chinese, Japanese and Korean with whichever of the host's fonts has the characters.

The fonts are added to every search for a font, and not to the settings, which styles and themes reset.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sys
import warnings
from typing import Any

# One character each of simplified and traditional Chinese, Japanese and Korean.
SAMPLES = "这體あ한"
# No font that has thousands of such characters is smaller, so most fonts need not be opened.
MIN_FONT_BYTES = 1 << 20
CJK_FAMILY = re.compile(
    r"hei|song|sim ?sun|kai|ming|mincho|gothic|cjk|pingfang|hiragino|meiryo|nanum|batang|gulim|dotum|ipa"
    r"|wenquanyi|source han|unicode ms|dengxian| (sc|tc|jp|kr)\b|[^\x00-\x7f]",
    re.IGNORECASE,
)
GENERIC_FAMILY = re.compile(r"Font family \['(sans-serif|serif|monospace)'\]")


@functools.lru_cache(maxsize=None)
def fallback_fonts(_known_fonts: int) -> list[Any]:
    """The fewest fonts that cover the samples. The count is a key: code can add a font at any time."""
    module = sys.modules["matplotlib.font_manager"]
    missing = set(map(ord, SAMPLES))
    chosen = []
    for path in dict.fromkeys(font.fname for font in sorted(module.fontManager.ttflist, key=preference)):
        with contextlib.suppress(OSError, RuntimeError):
            if missing and os.path.getsize(path) >= MIN_FONT_BYTES:
                covered = set(filter(module.get_font(path).get_char_index, missing))
                if covered:
                    chosen.append(path)
                    missing -= covered
    return chosen


def preference(font: Any) -> tuple[bool, ...]:
    """Plain sans-serif faces come first, and bitmap-like ones last."""
    name = font.name.lower()
    return "unifont" in name, font.weight not in (400, "normal"), "serif" in name, "mono" in name


def cjk_fonts() -> list[Any]:
    return fallback_fonts(len(sys.modules["matplotlib.font_manager"].fontManager.ttflist))


class MissingFamilyFilter(logging.Filter):
    """matplotlib reports a missing family for each text that it draws."""

    def __init__(self) -> None:
        super().__init__()
        self.reported: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if not message.startswith("findfont:") or record.levelno != logging.WARNING:
            return True
        is_new = message not in self.reported
        self.reported.add(message)
        # The report of a generic family's fallback follows one that names the fonts.
        is_covered = CJK_FAMILY.search(message) or GENERIC_FAMILY.search(message)
        return is_new and not (is_covered and cjk_fonts())


def patch_font_manager(module: Any) -> None:
    # Releases before 3.6 lack this, and cannot draw one text with several fonts.
    find_fonts = module.FontManager._find_fonts_by_props

    def find_with_fallbacks(manager: Any, prop: Any, fontext: str = "ttf", *rest: Any, **options: Any) -> Any:
        found = find_fonts(manager, prop, fontext, *rest, **options)
        if fontext != "ttf":
            return found
        return [*found, *(path for path in cjk_fonts() if path not in found)]

    module.FontManager._find_fonts_by_props = find_with_fallbacks
    logging.getLogger(module.__name__).addFilter(MissingFamilyFilter())


def patch_glyph_warning(module: Any) -> None:
    """Gives one warning for all the CJK characters that no font has, in place of one for each."""
    warn = module.warn_on_missing_glyph
    has_warned = False

    def warn_once(codepoint: int, *rest: object) -> None:
        nonlocal has_warned
        if not is_cjk(codepoint):
            warn(codepoint, *rest)
        elif not has_warned:
            has_warned = True
            message = (
                f"no font here has {chr(codepoint)!r}, so such characters are drawn as boxes; "
                "use Latin labels, or have a font such as Noto Sans CJK installed on the host"
            )
            warnings.warn_explicit(message, UserWarning, "matplotlib", 0)

    module.warn_on_missing_glyph = warn_once


def is_cjk(codepoint: int) -> bool:
    return 0x2E80 <= codepoint < 0xD7B0 or 0xF900 <= codepoint < 0xFB00 or 0xFF00 <= codepoint < 0xFFF0


def patch_mathtext(module: Any) -> None:
    """A label that has a formula in it is drawn by other code, which looks in no fallback font."""

    def with_fallback(get_glyph: Any) -> Any:
        def get_cjk_glyph(fonts: Any, name: str, kind: str, symbol: str, *rest: Any, **options: Any) -> Any:
            if len(symbol) == 1 and is_cjk(ord(symbol)):
                for path in cjk_fonts():
                    font = sys.modules["matplotlib.font_manager"].get_font(path)
                    if font.get_char_index(ord(symbol)):
                        return font, ord(symbol), False
            return get_glyph(fonts, name, kind, symbol, *rest, **options)

        return get_cjk_glyph

    for fonts in module.UnicodeFonts, module.BakomaFonts:
        fonts._get_glyph = with_fallback(fonts._get_glyph)
