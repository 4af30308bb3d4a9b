"""Fixtures for suites that import the Python package. A suite's conftest.py imports them all."""

import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from support import REPOSITORY
from support.command import PATIENCE
from support.files import Scratch
from support.server import Server, standing_server
from support.users import CURRENT, User

__all__ = ["_private_by_default", "either", "program", "serving", "shared", "shared_server", "user"]

PACKAGE = REPOSITORY / "python"
sys.path.insert(0, str(PACKAGE))

SHARED_CONFIG = f"""
python = {{ interpreter = "{sys.executable}" }}
gate = {{ sources = ["coder", "peer"] }}
[profiles.small]
limits = {{ timeout = "2s", memory = "256M" }}
[profiles.open]
waive = ["network"]
[tenants.acme]
profiles = ["default", "small", "open"]
"""


@pytest.fixture
def user() -> User:
    """A process is one user. The whole suite is run again as the other."""
    return CURRENT


@pytest.fixture(autouse=True)
def _private_by_default(binary: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SHUTFAST_BIN", str(binary))
    for name in "URL", "TOKEN", "APPROVER_TOKEN":
        monkeypatch.delenv(f"SHUTFAST_{name}", raising=False)


@pytest.fixture(scope="session")
def shared_server(binary: Path, public_folder: Path) -> Iterator[tuple[Server, str]]:
    with standing_server(binary, CURRENT, public_folder, SHARED_CONFIG) as server:
        yield server, server.client("acme").token


@pytest.fixture
def shared(shared_server: tuple[Server, str], monkeypatch: pytest.MonkeyPatch) -> Server:
    """Points the package at a server, as the tenant `acme`."""
    server, token = shared_server
    monkeypatch.setenv("SHUTFAST_URL", server.url)
    monkeypatch.setenv("SHUTFAST_TOKEN", token)
    return server


@pytest.fixture(params=["private", "shared"])
def either(request: pytest.FixtureRequest) -> None:
    if request.param == "shared":
        request.getfixturevalue("shared")


@pytest.fixture
def serving(shutfast, scratch: Scratch, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., Server]]:
    """Starts a server for this test alone, and points the package at it."""
    with Server(shutfast, scratch) as server:

        def start(config: str = "", *options: object) -> Server:
            server.start(config, *options)
            monkeypatch.setenv("SHUTFAST_URL", server.url)
            monkeypatch.setenv("SHUTFAST_TOKEN", server.client("acme").token)
            return server

        yield start


@pytest.fixture
def program(scratch: Scratch, monkeypatch: pytest.MonkeyPatch) -> Callable[..., str]:
    """Runs Python source, or a file, in a new process that can import the package. Returns its output."""
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE))

    def run(source: str | Path, under: Callable[[], None] | None = None) -> str:
        words = [source] if isinstance(source, Path) else ["-c", textwrap.dedent(source)]
        done = subprocess.run(
            [sys.executable, *words],
            cwd=scratch.path,
            preexec_fn=under,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
