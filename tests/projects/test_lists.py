"""The built-in lists are repeated in the manual and in the DB-GPT adapter, and must not drift apart."""

import re
import runpy

import pytest

from support import REPOSITORY

SOURCE = (REPOSITORY / "crates/protect/src/rules.rs").read_text()


def rules(name):
    [body] = re.findall(rf"const {name}: &\[&str\] = &\[(.*?)\];", SOURCE, re.S)
    return re.findall(r'"([^"]+)"', body)


@pytest.mark.parametrize("name", ["PROTECTED", "SECRETS"])
def test_the_manual_has_every_rule(name):
    manual = (REPOSITORY / "docs/projects.md").read_text()
    assert len(rules(name)) > 30
    assert [rule for rule in rules(name) if f"`{rule}`" not in manual] == []


def test_the_copies_for_dbgpt_leave_out_at_least_as_much(tmp_path):
    adapter = runpy.run_path(str(REPOSITORY / "python/shutfast/_copy_rules.py"))
    covers = adapter["Protection"](tmp_path, [], []).covers
    assert [rule for rule in rules("PROTECTED") if not covers(f"a/{rule.replace('*', 'x')}")] == []
    is_hidden = adapter["is_hidden"]
    assert [
        rule for rule in rules("SECRETS") if not is_hidden(tmp_path, f"a/{rule.replace('*', 'x')}", [])
    ] == []
    assert not covers("a/main.py")
    assert not is_hidden(tmp_path, "a/.env.example", [])
