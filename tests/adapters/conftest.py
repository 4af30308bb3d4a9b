"""Each suite is a pytest run of its own, in its framework's environment. Two go at a time."""

import shlex
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

from support.environments import environment, public_checkout, run_suite
from support.files import Scratch, unique
from support.hosts import HOSTS

collect_ignore = ["suites"]


@pytest.fixture(scope="session")
def suites(request: pytest.FixtureRequest, binary: Path, public_folder: Path) -> Iterator[dict[str, Future]]:
    """Starts the suite of every chosen test that takes `outcomes`."""
    public_checkout(public_folder)
    chosen = {
        item.nodeid: item.callspec.params for item in request.session.items if "outcomes" in item.fixturenames
    }
    started = {}
    with ThreadPoolExecutor(2) as pool:
        # Root goes first, and leaves bytecode that the other user could not write.
        for test, given in sorted(chosen.items(), key=lambda each: each[1]["user"].uid):
            name, user = given["name"], given["user"]
            python = environment(name, public_folder) if name else request.getfixturevalue("venv_python")
            scratch = Scratch(Scratch(public_folder, user).folder(unique("suite")), user)
            host = HOSTS[given.get("host", "plain")]
            variables = {"PYTEST_ADDOPTS": shlex.join(["-k", given.get("selection", "")])}
            if given.get("image"):
                data_home = request.getfixturevalue("debian_data_home")(user)
                variables |= {"SHUTFAST_TEST_IMAGE": given["image"], "XDG_DATA_HOME": str(data_home)}
            started[test] = pool.submit(
                run_suite,
                python,
                given["suite"],
                binary,
                public_folder,
                scratch,
                host,
                **variables,
            )
        yield started
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def outcomes(
    request: pytest.FixtureRequest, suites: dict[str, Future], name: str, suite: str, user
) -> Future:
    """The run of tests/SUITE in the environment NAME; with no name, in this one."""
    return suites[request.node.nodeid]
