from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from compat.mcp_stdio import Stdio
from support.server import Server, standing_server
from support.server_fixtures import *  # noqa: F403
from support.users import User

# Each needs its client installed, so test_clients.py runs it in that environment.
collect_ignore = ["clients"]


@pytest.fixture(scope="module")
def serving(binary: Path, public_folder: Path) -> Iterator[Callable[[User, str], Server]]:
    """Starts a server that lasts for the module, whose `server_of` can then have a config."""
    with ExitStack() as stack:
        yield lambda user, config: stack.enter_context(standing_server(binary, user, public_folder, config))


@pytest.fixture
def passing(scratch):
    """Where `shutfast mcp` keeps its state."""
    return scratch.folder("t")


@pytest.fixture
def stdio(shutfast, passing):
    @contextmanager
    def start(*flags):
        with shutfast.with_env(TMPDIR=passing).spawn("mcp", *flags) as process:
            yield Stdio(process)

    return start
