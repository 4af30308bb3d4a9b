"""Runs each adapter's suite with its real framework, once for each user.

To run one alone: target/environments/autogen/bin/python -m pytest tests/adapters/suites/test_autogen.py
"""

import pytest

from support.debian import DEBIAN
from support.server import one_user
from support.users import CURRENT, USERS


def suite_of(framework):
    return f"adapters/suites/test_{framework}.py"


@pytest.mark.parametrize(
    ("name", "suite"),
    [pytest.param(name, suite_of(name), id=name) for name in ("dbgpt", "praisonai", "autogen")],
)
def test_the_adapter_with_its_framework(outcomes):
    assert outcomes.result()["passed"]
    assert not outcomes.result()["xfailed"]


@pytest.mark.parametrize(
    ("name", "suite", "passed", "lagging"),
    [("deepagents-0.6", suite_of("deepagents"), 86, 0), ("deepagents", suite_of("deepagents"), 79, 7)],
    ids=["0.6", "0.7"],
)
def test_deepagents_passes_langchains_suite(outcomes, passed, lagging):
    counts = outcomes.result()
    assert (counts["TestLangChainsSuite", "passed"], counts["xfailed"]) == (passed, lagging)


with_inspect = pytest.mark.parametrize(
    ("name", "suite", "host"), [("inspect", suite_of("inspect"), "offline")], ids=["inspect"]
)


@one_user
@with_inspect
def test_inspects_own_checks_pass_on_the_hosts_root(outcomes, host):
    counts = outcomes.result()
    assert (counts["test_inspect", "passed"], counts["xfailed"]) == (47, 3)


@one_user
@with_inspect
@pytest.mark.parametrize("image", [DEBIAN], ids=["debian"])
def test_inspects_own_checks_pass_in_an_image(outcomes, host, image):
    counts = outcomes.result()
    assert (counts["test_inspect", "passed"], counts["xfailed"]) == (44, 6)


@one_user
@pytest.mark.parametrize(("name", "suite"), [("pydantic_ai", suite_of("pydantic_ai"))], ids=["pydantic_ai"])
def test_pydantic_ais_conformance_suite_passes(outcomes):
    counts = outcomes.result()
    assert (counts["TestPrivateServer", "passed"], counts["TestSharedServer", "passed"]) == (48, 48)


@one_user
@pytest.mark.parametrize(("host", "selection"), [("filtered", "the_example_runs or TestLangChainsSuite")])
@pytest.mark.parametrize(
    ("name", "suite"),
    [
        pytest.param(name, suite_of(name.removesuffix("-0.6")), id=name)
        for name in ("dbgpt", "praisonai", "autogen", "deepagents-0.6", "pydantic_ai")
    ],
)
def test_the_example_runs_where_namespaces_are_denied(outcomes, name, host, selection):
    assert outcomes.result()["passed"] == (1 + 86 if name == "deepagents-0.6" else 1)


@pytest.mark.parametrize("user", [user for user in USERS if user != CURRENT], ids=str)
@pytest.mark.parametrize(("name", "suite"), [("", "python")], ids=["client"])
def test_the_client_as_another_user(outcomes):
    assert outcomes.result()["passed"]
