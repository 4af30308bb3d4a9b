import pytest

from support.command import Shutfast
from support.files import Scratch
from support.server_fixtures import own_server  # noqa: F401
from support.users import USERS


@pytest.fixture
def scratch(scratch: Scratch) -> Scratch:
    return scratch.given_to(USERS[-1])


@pytest.fixture
def box(shutfast: Shutfast) -> Shutfast:
    return shutfast.with_options("--backend", "landlock")
