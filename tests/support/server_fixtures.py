"""Fixtures for suites that call a server. A suite's conftest.py imports them all."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from support.client import Client, Runner, Sandbox
from support.command import Shutfast
from support.files import Scratch
from support.server import Server, standing_server
from support.users import User

__all__ = ["api", "box", "own_server", "runner", "server", "server_of", "stranger"]


@pytest.fixture(scope="session")
def server_of(binary: Path, public_folder: Path) -> Iterator[Callable[[User], Server]]:
    with ExitStack() as stack:
        yield cache(lambda user: stack.enter_context(standing_server(binary, user, public_folder)))


@pytest.fixture
def server(server_of: Callable[[User], Server], user: User) -> Server:
    """The user's shared server, with the default config. A test must leave it running."""
    return server_of(user)


@pytest.fixture
def own_server(shutfast: Shutfast, scratch: Scratch) -> Iterator[Server]:
    """A server for this test alone, not yet started."""
    with Server(shutfast, scratch) as server:
        yield server


def _passing_tenant(server: Server) -> Iterator[Client]:
    client = server.client()
    yield client
    for sandbox_id in client.sandbox_ids():
        client.attach(sandbox_id).call("DELETE")
    for run in client.fresh.in_progress():
        client.cancel(run["id"])


@pytest.fixture
def api(server: Server) -> Iterator[Client]:
    """A new tenant of the shared server."""
    yield from _passing_tenant(server)


@pytest.fixture
def stranger(server: Server) -> Iterator[Client]:
    """Another one."""
    yield from _passing_tenant(server)


@pytest.fixture
def box(api: Client) -> Sandbox:
    return api.sandbox()


@pytest.fixture(params=["fresh", "persistent"])
def runner(request: pytest.FixtureRequest, api: Client) -> Runner:
    return api.fresh if request.param == "fresh" else api.sandbox()
