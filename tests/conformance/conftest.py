"""Every back end that isolates runs this suite, as each user. To add one, name it in BACKENDS.

SHUTFAST_TEST_HOSTS names other stand-ins from support/hosts.py to run it on.
SHUTFAST_TEST_BACKENDS names other back ends to run in their place: `remote`, and under scripts/engines
`docker`, `podman`, `gvisor` and `kubernetes`. With `image`, each test runs there as both users.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from conformance.exemptions import exemption
from support.client import Client
from support.command import Shutfast
from support.debian import DEBIAN
from support.engines import ENGINES, on_engine
from support.files import Scratch
from support.hosts import HOSTS, chosen
from support.projects import Project
from support.server import standing_server
from support.users import CURRENT, USERS

# Each with the host that it is meant for. `warm` is `native`, with each program begun by a template's fork.
# `image` is `native`, in Debian's image.
BACKENDS = {"native": "plain", "warm": "plain", "image": "plain", "landlock": "filtered"}
NATIVE_FORMS = {"warm": "native", "image": "native"}
PLACES = [
    (backend, host)
    for backend, usual in BACKENDS.items()
    for host in chosen(usual)
    # Only a machine that was booted without Landlock on purpose may leave that back end out.
    if backend != "landlock" or os.environ.get("SHUTFAST_TEST_ABI") != "0"
    # The other hosts are containers and virtual machines, which have no disk for an image.
    if backend != "image" or "SHUTFAST_TEST_HOSTS" not in os.environ
]
if others := os.environ.get("SHUTFAST_TEST_BACKENDS"):
    PLACES = [(backend, "plain") for backend in others.split(",")]


@pytest.fixture(params=PLACES, ids="-".join)
def place(request: pytest.FixtureRequest) -> tuple[str, str]:
    return request.param


@pytest.fixture
def backend(place: tuple[str, str]) -> str:
    return ENGINES[place[0]][0] if place[0] in ENGINES else NATIVE_FORMS.get(place[0], place[0])


@pytest.fixture
def in_image(place: tuple[str, str]) -> bool:
    """Code is then root of its user namespace, and its system is writable."""
    return place[0] == "image"


@pytest.fixture
def scratch(scratch: Scratch, backend: str) -> Scratch:
    return scratch.given_to(USERS[-1]) if backend == "landlock" else scratch


@pytest.fixture(scope="session")
def placed(
    binary: Path, public_folder: Path, debian_data_home
) -> Iterator[Callable[[Shutfast, Scratch, tuple[str, str]], Shutfast]]:
    with ExitStack() as stack:

        @cache
        def other_server() -> Client:
            return stack.enter_context(standing_server(binary, CURRENT, public_folder)).client()

        def place(shutfast: Shutfast, scratch: Scratch, place: tuple[str, str]) -> Shutfast:
            backend, host = place
            if backend in ENGINES:
                return on_engine(shutfast, scratch, backend)
            if backend == "warm":
                backend, shutfast = (
                    "native",
                    replace(shutfast, through_python=True).with_options("--preload", "json"),
                )
            if backend == "image":
                shutfast = shutfast.with_env(XDG_DATA_HOME=debian_data_home(shutfast.user))
                backend, shutfast = "native", shutfast.with_options("--image", DEBIAN)
            if backend == "remote":
                shutfast = shutfast.with_env(
                    SHUTFAST_URL=other_server().url, SHUTFAST_TOKEN=other_server().token
                )
            return shutfast.with_options("--backend", backend).under(HOSTS[host])

        yield place


@pytest.fixture
def box(
    request: pytest.FixtureRequest, placed, shutfast: Shutfast, scratch: Scratch, place: tuple[str, str]
) -> Shutfast:
    if reason := exemption(request.node, place[0], shutfast.user):
        pytest.skip(f"{place[0]}: {reason}")
    return placed(shutfast, scratch, place)


@pytest.fixture
def project(scratch: Scratch) -> Project:
    return Project.make(scratch)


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


@pytest.fixture(scope="session")
def long_runs(placed, binary: Path, public_folder: Path) -> Iterator[dict]:
    """For each back end, a 35 s run under the default limits. Other tests go on while it sleeps."""
    shutfast = Shutfast(binary, CURRENT, cwd=public_folder, env={})
    words = ["--", "sh", "-c", "sleep 35; echo woke"]
    with ExitStack() as stack:
        yield {
            place: stack.enter_context(
                placed(shutfast, Scratch(public_folder / place[0], CURRENT), place).start(*words)
            )
            for place in PLACES
        }


@pytest.fixture(scope="session", autouse=True)
def _start_long_runs_early(request: pytest.FixtureRequest) -> None:
    if any(map(_awaits_long_run, request.session.items)):
        request.getfixturevalue("long_runs")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items.sort(key=_awaits_long_run)


def _awaits_long_run(item: pytest.Function) -> bool:
    return "long_runs" in item.fixturenames
