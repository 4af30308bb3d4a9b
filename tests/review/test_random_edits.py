"""For random edits, an apply gives the tree that the edits give directly."""

import os
import shlex
from pathlib import Path

import pytest

from review.reviewing import Reviewer, paths, tree
from support.command import Shutfast
from support.files import Scratch
from support.projects import Project
from support.users import USERS

SOURCE = Path(__file__).with_name("random_edits.py").read_text()
SEEDS = range(int(os.environ.get("SHUTFAST_TEST_SEEDS", "5")))


def edits(seed: int, count: int) -> str:
    return f"python3 -c {shlex.quote(SOURCE)} {seed} {count}"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_apply_gives_the_tree_that_direct_edits_give(shutfast: Shutfast, scratch: Scratch, seed: int):
    scratch = scratch.given_to(USERS[-1])
    direct = Project(scratch, scratch.folder("direct"))
    direct.host(f"{edits(-seed - 1000, 90)}; cp -a . ../native; cp -a . ../landlock")
    before = tree(direct.path)
    direct.host(edits(seed, 45))
    assert tree(direct.path) != before

    listed = []
    for backend in "native", "landlock":
        review = Reviewer(shutfast, Project(scratch, scratch.path / backend), backend)
        changes = review.sh(edits(seed, 45))["changes"]
        assert ("the workspace was copied" in (changes["copied"] or "")) == (backend == "landlock")
        assert tree(review.project.path) == before
        review.apply(changes["id"])
        assert tree(review.project.path) == tree(direct.path), backend
        assert review.stored() == []
        listed.append(paths(changes))
    assert listed[0] == listed[1]
