import pytest

from support.distributions import MadeUpHost
from support.needs import need
from support.users import CURRENT


@pytest.fixture
def host(scratch):
    need(CURRENT.is_root, "root, to install packages in a made-up host")
    return MadeUpHost.make(scratch.path / "host")


@pytest.fixture
def on_host(shutfast, host):
    return shutfast.with_options("--backend", "native").under(host.enter)
