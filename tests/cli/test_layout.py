"""Cargo keeps the crates from using each other in a circle. This does the same for the modules in each."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

CRATES = sorted(Path(__file__).parents[2].glob("crates/*"))
INNERMOST_GROUP = re.compile(r"([\w:]*)\{([^{}]*)\}")


def paths_in(source: str) -> list[str]:
    code = source.split("#[cfg(test)]\nmod tests")[0]
    uses = " ".join(re.findall(r"^\s*use ([^;]*);", code, re.M))
    while INNERMOST_GROUP.search(uses):
        uses = INNERMOST_GROUP.sub(
            lambda group: ",".join(group[1] + n.strip() for n in group[2].split(",")), uses
        )
    return re.findall(r"\b(?:crate|super)(?:::\w+)+", f"{uses} {code}")


def uses_of_siblings(sources: dict[tuple, str]) -> dict[tuple, set[tuple]]:
    """A module may use what the modules around it define, and they may use it."""
    graph = {module: set() for module in sources}
    for module, source in sources.items():
        for path in paths_in(source):
            used = module
            for word in path.split("::"):
                used = {"crate": (), "super": used[:-1]}.get(word, (*used, word))
            while used not in sources:
                used = used[:-1]
            shorter = min(len(used), len(module))
            if used[:shorter] != module[:shorter]:
                graph[module].add(used)
    return graph


def test_a_circle_is_noticed():
    sources = {(): "", ("a",): "use crate::{b::{One, Two}, Three};", ("b",): "fn f() { super::a::g() }"}
    with pytest.raises(CycleError):
        TopologicalSorter(uses_of_siblings(sources)).prepare()


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_no_modules_use_each_other_in_a_circle(crate):
    def module(file):
        parts = file.relative_to(crate / "src").with_suffix("").parts
        return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts

    graph = uses_of_siblings({module(file): file.read_text() for file in crate.glob("src/**/*.rs")})
    assert graph
    TopologicalSorter(graph).prepare()
