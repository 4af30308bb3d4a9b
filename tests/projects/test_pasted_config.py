"""A config file that was pasted from a web page may hold spaces that only look plain."""

import pytest

LINES = ["{}limits.pids = 99", "limits.pids{}= 99", "limits.pids ={}99", "limits.pids = 99{}", "[limits]{}"]


@pytest.mark.parametrize("line", LINES)
def test_a_no_break_space_is_shown(shutfast, scratch, line):
    plain = scratch.file("plain.toml", "\n" + line.format(" "))
    assert shutfast.result("--config", plain, "--", "true")["exit_code"] == 0
    pasted = scratch.file("pasted.toml", "\n" + line.format("\u00a0"))
    refusal = shutfast.refusal("--config", pasted, "--", "true")
    assert "line 2" in refusal
    assert r"invisible character `\u{a0}`; replace that with a plain space" in refusal


def test_the_value_beside_it_is_not_shown(shutfast, scratch):
    pasted = scratch.file("pasted.toml", 'env.KEY =\u00a0"a-private-value"')
    refusal = shutfast.refusal("--config", pasted, "--", "true")
    assert r"\u{a0}" in refusal
    assert "a-private-value" not in refusal
