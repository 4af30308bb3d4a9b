from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.package_fixtures import *  # noqa: F403


@pytest.fixture
def box() -> Iterator:
    from shutfast import Sandbox

    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def meanwhile() -> Iterator:
    """Calls a function in another thread, and returns its future."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
