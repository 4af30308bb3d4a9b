from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache

import pytest

from support.server import standing_server
from support.server_fixtures import *  # noqa: F403


@pytest.fixture(scope="module")
def server_of(binary, public_folder, venv_python) -> Iterator:
    """Its default profile preloads. `plain` has a template with no preload, and `cold` has none."""
    config = f"""
        python = {{ interpreter = "{venv_python}", preload = ["pandas", "numpy.random", "multiprocessing"] }}
        server.template_lifetime = "1h"
        profiles.plain.python.preload = []
        profiles.cold.python = {{ preload = [], warm = false }}
        tenants.both.profiles = ["default", "plain", "cold"]
    """
    with ExitStack() as stack:
        yield cache(lambda user: stack.enter_context(standing_server(binary, user, public_folder, config)))


@pytest.fixture
def api(server):
    return server.client("both")
