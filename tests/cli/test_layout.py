"""Cargo keeps the crates from using each other in a circle. This does the same for the files in each."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

CRATES = sorted(Path(__file__).parents[2].glob("crates/*"))
INNERMOST_GROUP = re.compile(r"([\w:]*)\{([^{}]*)\}")
USE = re.compile(r"^\s*(?:pub(?:\(\w+\))? )?use ([^;]*);", re.M)
TESTS = re.compile(r"^#\[(?:cfg\(test\)\]\nmod tests \{|test\])", re.M)
MAX_TRUSTED_LINES = 4500


def without_tests(source):
    return TESTS.split(source)[0]


def paths_in(source):
    # A path that limits an item's visibility is no use of that module.
    code = re.sub(r"//.*|pub\(in [\w:]+\)", "", without_tests(source))
    uses = " ".join(USE.findall(code))
    while INNERMOST_GROUP.search(uses):
        uses = INNERMOST_GROUP.sub(
            lambda group: ",".join(group[1] + name.strip() for name in group[2].split(",")), uses
        )
    return re.findall(r"(?<![\w:$])\w+(?:::\w+)+", f"{uses} {USE.sub('', code)}")


def uses_of_files(sources):
    """A re-export counts as a use, and an item that is taken from a re-export as a use of that file."""
    graph = {module: set() for module in sources}
    for module, source in sources.items():
        for path in paths_in(source):
            words = path.split("::")
            if words[0] not in ("crate", "super", "self") and (*module, words[0]) not in sources:
                continue
            used = module
            for word in words:
                used = {"crate": (), "super": used[:-1], "self": used}.get(word, (*used, word))
            while used not in sources:
                used = used[:-1]
            if used != module:
                graph[module].add(used)
    return graph


def sources_of(crate):
    def module(file):
        parts = file.relative_to(crate / "src").with_suffix("").parts
        return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts

    return {module(file): file.read_text() for file in crate.glob("src/**/*.rs")}


@pytest.mark.parametrize(
    "sources",
    [
        {(): "", ("a",): "use crate::{b::{One, Two}, c};", ("b",): "fn f() { super::a::g() }"},
        {(): "pub use a::One;", ("a",): "use crate::Two;"},
        {(): "", ("a",): "fn f() { b::g() }", ("a", "b"): "use super::f;"},
    ],
    ids=["siblings", "re-export", "parent and child"],
)
def test_a_circle_is_noticed(sources):
    with pytest.raises(CycleError):
        TopologicalSorter(uses_of_files(sources)).prepare()


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_no_files_use_each_other_in_a_circle(crate):
    graph = uses_of_files(sources_of(crate))
    assert any(graph.values())
    TopologicalSorter(graph).prepare()


def test_no_type_name_is_declared_twice():
    places = {}
    for crate in CRATES:
        for module, source in sources_of(crate).items():
            declaration = r"^(?:pub(?:\(\w+\))? )?(?:struct|enum|trait|type) (\w+)"
            for name in re.findall(declaration, without_tests(source), re.M):
                places.setdefault(name, []).append("::".join((crate.name, *module)))
    assert len(places) > 100
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_the_trusted_core_can_be_read_in_one_sitting():
    (launcher,) = (crate for crate in CRATES if crate.name == "launcher")
    sources = [source for module, source in sources_of(launcher).items() if module[-1:] != ("tests",)]
    assert 0 < sum(without_tests(source).count("\n") for source in sources) <= MAX_TRUSTED_LINES


def test_only_sys_may_use_unsafe():
    """The workspace's lints forbid it."""
    exempt = [
        crate.name
        for crate in CRATES
        if "[lints]\nworkspace = true" not in (crate / "Cargo.toml").read_text()
    ]
    assert exempt == ["sys"]


def test_the_architecture_page_names_real_files_and_functions():
    root = Path(__file__).parents[2]
    page = (root / "docs/architecture.md").read_text()
    for path in re.findall(r"`(?:crates/)?(\w+/src/[\w/.]+)`", page):
        assert (root / "crates" / path).exists()
    steps = re.findall(r"^\| \d+ \| `(?:\w+::)?(\w+)` \| `([^`]+)` \|", page, re.M)
    assert 0 < len(steps) <= 12
    for function, path in steps:
        assert re.search(rf"\bfn {function}\b", (root / "crates" / path).read_text()), function


def test_each_crate_uses_only_those_listed_above_it():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \|", page, re.M)
    assert sorted(listed) == [crate.name for crate in CRATES]
    for crate in CRATES:
        used = re.findall(r"^shutfast-(\w+)\.workspace", (crate / "Cargo.toml").read_text(), re.M)
        assert set(used) <= set(listed[: listed.index(crate.name)]), crate.name


def test_the_gate_and_the_interpreter_list_the_same_magics():
    def names(path, constant):
        source = (CRATES[0].parent / path).read_text()
        listing = re.search(rf"{constant}\b[^=]*=(.*?)[\])];?\n", source, re.S)
        return set(re.findall(r'"(\w+)"', listing[1]))

    gate, interpreter = "gate/src/notebook/rewrite.rs", "runtime/python/_shutfast/notebook.py"
    assert names(gate, "PROGRAMS") | {"ll", "pip"} == names(interpreter, "SHELL_MAGICS")
    assert names(gate, "TAKE_CODE") == names(interpreter, "CODE_MAGICS") != set()
