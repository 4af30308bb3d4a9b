import pytest

from support.files import Scratch
from support.projects import Project
from support.server_fixtures import own_server  # noqa: F401
from support.users import USERS


@pytest.fixture
def scratch(scratch: Scratch) -> Scratch:
    """Under `landlock`, root's workload cannot write root's folders."""
    return scratch.given_to(USERS[-1])


@pytest.fixture
def project(scratch: Scratch) -> Project:
    return Project.make(scratch)
