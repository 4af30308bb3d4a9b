import pytest

from gate.desk import GATE, Desk
from support.server import Server
from support.server_fixtures import *  # noqa: F403


@pytest.fixture
def desk(own_server: Server) -> Desk:
    return Desk(own_server, GATE)
