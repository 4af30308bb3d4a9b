"""Every file here runs with both versions of E2B's Python clients, unless it is listed in NEEDS."""

from importlib.util import find_spec

import pytest
from e2b import Sandbox

# The package that a file needs. `connectrpc` comes only with the current client.
NEEDS = {
    "test_current_*.py": "connectrpc",
    "test_openai_agents.py": "agents",
    "test_smolagents.py": "smolagents",
}
collect_ignore_glob = [pattern for pattern, package in NEEDS.items() if not find_spec(package)]


@pytest.fixture(autouse=True)
def pointed_here(e2b_api, monkeypatch):
    for name, value in e2b_api.environment().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sandbox(pointed_here) -> Sandbox:
    return Sandbox.create()
