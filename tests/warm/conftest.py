from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache

import pytest

from support.server import standing_server
from support.server_fixtures import *  # noqa: F403


@pytest.fixture(scope="module")
def server_of(binary, public_folder, venv_python) -> Iterator:
    """A shared server whose default profile preloads, and whose profile `cold` does not."""
    config = f"""
        python = {{ interpreter = "{venv_python}", preload = ["pandas", "numpy.random", "multiprocessing"] }}
        profiles.cold.python.preload = []
        tenants.both.profiles = ["default", "cold"]
    """
    with ExitStack() as stack:
        yield cache(lambda user: stack.enter_context(standing_server(binary, user, public_folder, config)))


@pytest.fixture
def api(server):
    return server.client("both")
