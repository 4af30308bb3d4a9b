"""Runs each adapter's suite with its real framework, once for each user.

To run one by itself: target/environments/autogen/bin/python -m pytest tests/adapters/suites/test_autogen.py
"""

import pytest

from support.environments import environment, run_suite
from support.users import CURRENT, USERS

LANGCHAINS = "TestLangChainsSuite"


@pytest.mark.parametrize("framework", ["autogen", "praisonai", "dbgpt"])
def test_the_adapter_with_its_framework(framework, binary, public_folder, scratch):
    python = environment(framework, public_folder)
    outcomes = run_suite(python, f"adapters/suites/test_{framework}.py", binary, public_folder, scratch)
    assert outcomes["passed"]
    assert not outcomes["xfailed"]


@pytest.mark.parametrize(("name", "passed", "lagging"), [("deepagents-0.6", 86, 0), ("deepagents", 79, 7)])
def test_deepagents_passes_langchains_suite(name, passed, lagging, binary, public_folder, scratch):
    python = environment(name, public_folder)
    outcomes = run_suite(python, "adapters/suites/test_deepagents.py", binary, public_folder, scratch)
    assert (outcomes[LANGCHAINS, "passed"], outcomes["xfailed"]) == (passed, lagging)


@pytest.mark.parametrize("user", [user for user in USERS if user != CURRENT], ids=str)
def test_the_client_as_another_user(venv_python, binary, public_folder, scratch):
    assert run_suite(venv_python, "python", binary, public_folder, scratch)["passed"]
