"""Reads the project's Markdown pages."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from support import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")])

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    language: str
    text: str


def name_of(page: Path) -> str:
    return str(page.relative_to(REPOSITORY))


def blocks(page: Path) -> list[Block]:
    return [Block(language, text) for language, text in _FENCED.findall(page.read_text())]


def prose(page: Path) -> str:
    return _FENCED.sub("", page.read_text())


def links(page: Path) -> list[str]:
    """The targets of the page's links and images."""
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"]\(([^)\s]+)\)", without_code)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    repeats = {f"{anchor}-{number}" for anchor, count in counts.items() for number in range(1, count)}
    return set(counts) | repeats
