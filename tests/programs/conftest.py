"""The sandbox that the programs run in.

SHUTFAST_TEST_BACKENDS names back ends to use in place of the default one, parted by commas: `landlock`, and
under scripts/engines `docker`, `podman` and `gvisor`.
"""

import os

import pytest

from support.command import Shutfast
from support.engines import ENGINES, on_engine
from support.files import Scratch
from support.users import USERS


@pytest.fixture(params=os.environ.get("SHUTFAST_TEST_BACKENDS", "auto").split(","))
def backend(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def scratch(scratch: Scratch, backend: str) -> Scratch:
    return scratch.given_to(USERS[-1]) if backend == "landlock" else scratch


@pytest.fixture
def box(shutfast: Shutfast, scratch: Scratch, backend: str) -> Shutfast:
    if backend in ENGINES:
        return on_engine(shutfast, scratch, backend)
    return shutfast if backend == "auto" else shutfast.with_options("--backend", backend)
