"""Every server here is the test's own, on loopback. Names under .localhost and .invalid need no DNS."""

import pytest

from support import web
from support.certificates import certify
from support.server_fixtures import *  # noqa: F403


@pytest.fixture
def site():
    with web.site() as site:
        yield site


@pytest.fixture
def other_site():
    with web.site() as site:
        yield site


@pytest.fixture
def certificate(scratch):
    return certify(scratch, "site")


@pytest.fixture
def tls_site(certificate):
    with web.site(certificate) as site:
        yield site
