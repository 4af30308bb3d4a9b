"""The page of evidence names real tests, and no other page names any."""

import re

import pytest

from manual.pages import DOCS, PAGES, name_of
from support import REPOSITORY

EVIDENCE = DOCS / "evidence.md"


@pytest.fixture(scope="module")
def defined() -> set[str]:
    """The names of the Python and Rust tests."""
    python = "".join(path.read_text() for path in REPOSITORY.glob("tests/**/*.py"))
    rust = "".join(path.read_text() for path in REPOSITORY.glob("crates/**/*.rs"))
    python_tests = re.findall(r"\bdef (test_\w+)", python)
    rust_tests = re.findall(r"#\[(?:tokio::)?test\b.*?\bfn (\w+)", rust, re.S)
    return {*python_tests, *rust_tests}


def claims() -> dict[str, list[str]]:
    """Each row of the tables of claims, with the tests that it names."""
    tables = re.findall(r"^\| Claim \| Tests \|\n\|.*\n((?:\|.*\n)+)", EVIDENCE.read_text(), re.M)
    rows = "".join(tables).splitlines()
    return {row: re.findall(r"`(\w+)`", row.split("|")[-2]) for row in rows}


def test_every_claim_names_a_test():
    assert claims()
    assert [row for row, tests in claims().items() if not tests] == []


def test_every_test_that_the_docs_name_exists(defined):
    in_tables = {test for tests in claims().values() for test in tests}
    anywhere = set(re.findall(r"`(test_\w+)`", EVIDENCE.read_text()))
    assert anywhere
    assert (in_tables | anywhere) - defined == set()


@pytest.mark.parametrize("page", [page for page in PAGES if page != EVIDENCE], ids=name_of)
def test_no_other_page_names_a_test(page, defined):
    # A file such as `test_links.py` is not a test's name.
    words = set(re.findall(r"\b\w+_\w+\b(?!\.py)", page.read_text()))
    assert {word for word in words if word in defined or word.startswith("test_")} == set()
