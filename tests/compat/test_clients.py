"""Runs the suites that use the real clients. Each starts its servers as both users, so it is run once."""

import pytest

from support.environments import environment, run_suite
from support.users import CURRENT


@pytest.mark.parametrize("user", [CURRENT], ids=str)
@pytest.mark.parametrize("client", ["astrbot", "autogen", "mcp"])
def test_the_real_client(client, venv_python, binary, public_folder, scratch):
    python, suite = environment(client, public_folder), f"compat/clients/test_{client}.py"
    assert run_suite(python, suite, binary, public_folder, scratch, CHART_PYTHON=str(venv_python))["passed"]
