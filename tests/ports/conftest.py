import pytest

from support.dev_server import Site, start_dev_server
from support.server_fixtures import *  # noqa: F403


@pytest.fixture
def site(box) -> Site:
    """A dev server in `box`, at its URL."""
    return start_dev_server(box)
