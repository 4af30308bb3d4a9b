"""Most tests use the system's Python, which has no packages. The others use Python 3.14 with libraries."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from support.client import Client, Sandbox
from support.environments import environment
from support.server import standing_server
from support.server_fixtures import *  # noqa: F403
from support.users import USERS


@pytest.fixture(scope="session")
def new_python(public_folder: Path) -> Path:
    return environment("cells", public_folder)


@pytest.fixture(scope="session")
def new_api(binary: Path, public_folder: Path, new_python: Path) -> Iterator[Client]:
    config = f'python.interpreter = "{new_python}"\nlimits = {{ timeout = "5m", memory = "2G" }}'
    with standing_server(binary, USERS[-1], public_folder, config) as server:
        yield server.client()


@pytest.fixture(scope="session")
def notebook(new_api: Client) -> Sandbox:
    """One interpreter for all the tests of libraries, since importing them is most of their time."""
    return new_api.sandbox()
