"""Every relative link leads to a file and a heading that exist."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest

from manual.pages import DOCS, PAGES, anchors, links, name_of


def broken_links(page: Path) -> list[str]:
    return [link for link in links(page) if not resolves(page, link)]


def resolves(page: Path, link: str) -> bool:
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / parts.path if parts.path else page
    if not target.exists():
        return False
    return not parts.fragment or parts.fragment in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top`\n"
        "```sh\n# comment\n```\n"
        "[a](#the-top) [b](page.md#the-top) [c](gone.md) [d](#comment) [e](page.md#gone)\n"
    )
    assert broken_links(page) == ["gone.md", "#comment", "page.md#gone"]


def test_the_first_page_links_to_every_other():
    first = DOCS / "README.md"
    linked = {DOCS / urlsplit(link).path for link in links(first)}
    assert set(DOCS.rglob("*.md")) - linked == {first}
