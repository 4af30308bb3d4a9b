"""Runs the tests that use E2B's real Python clients, on a host with no route out.

To run some alone: unshare -n sh -c 'ip link set lo up && target/environments/e2b/bin/python -m pytest FILE'
"""

import pytest

from support import REPOSITORY
from support.environments import environment, run_suite
from support.hosts import offline
from support.users import CURRENT


@pytest.mark.parametrize("user", [CURRENT], ids=str)
@pytest.mark.parametrize("client", ["e2b", "e2b-2.31"])
def test_the_real_python_client(client, venv_python, binary, public_folder, scratch):
    python = environment(client, public_folder)
    # Each test inside starts its server as one of the two users.
    variables = {"CHART_PYTHON": str(venv_python), "SHUTFAST_TEST_QUICK": "1"}
    variables["JAVASCRIPT_ENVIRONMENT"] = str(REPOSITORY / "target/environments/javascript")
    assert run_suite(python, "e2b/clients", binary, public_folder, scratch, offline, **variables)["passed"]
