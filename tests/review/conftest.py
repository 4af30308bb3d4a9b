import pytest

from review.reviewing import Reviewer
from support.command import Shutfast
from support.files import Scratch
from support.projects import Project
from support.server_fixtures import own_server  # noqa: F401
from support.users import USERS


@pytest.fixture
def project(scratch: Scratch) -> Project:
    """Root works in another user's project, as it must under `landlock`."""
    return Project.make(scratch.given_to(USERS[-1]))


@pytest.fixture
def overlay(shutfast: Shutfast, project: Project) -> Reviewer:
    return Reviewer(shutfast, project, "native")


@pytest.fixture(params=["native", "landlock"], ids=["overlay", "copy"])
def review(request: pytest.FixtureRequest, shutfast: Shutfast, project: Project):
    reviewer = Reviewer(shutfast, project, request.param)
    yield reviewer
    # Root keeps its copies outside the test's folder.
    for kept in reviewer.stored():
        reviewer.changes("discard", kept.name)
