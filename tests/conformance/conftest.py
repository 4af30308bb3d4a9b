"""Every back end that isolates runs this suite, as each user. To add one, name it in BACKENDS."""

from collections.abc import Callable

import pytest

from support.command import Shutfast

BACKENDS = ["native"]


@pytest.fixture(params=BACKENDS)
def backend(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def box(shutfast: Shutfast, backend: str) -> Shutfast:
    return shutfast.with_options("--backend", backend)


@pytest.fixture
def unconfined(shutfast: Shutfast) -> Shutfast:
    """The control for what no grant can allow: the same user and command with no sandbox."""
    return shutfast.with_options("--backend", "host", "--unsafe-host")


@pytest.fixture
def uses(box: Shutfast, backend: str) -> Callable[..., None]:
    """Skips a test of features that the back end does not claim. tests/native holds `native` to all."""

    def check(*features: str) -> None:
        if lacking := set(features) - set(box.enforcement()["features"]):
            pytest.skip(f"{backend} does not offer {', '.join(sorted(lacking))}")

    return check
