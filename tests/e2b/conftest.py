"""This folder has no __init__.py, because it would then hide E2B's own package `e2b`."""

import pytest

from support.e2b import E2bApi, E2bBox
from support.server_fixtures import *  # noqa: F403

# These need E2B's clients installed, so test_e2b_clients.py runs them in those environments.
collect_ignore = ["clients"]


@pytest.fixture
def e2b_api(api) -> E2bApi:
    """A new tenant of the shared server."""
    return E2bApi(api)


@pytest.fixture
def e2b_box(e2b_api) -> E2bBox:
    return e2b_api.create()
