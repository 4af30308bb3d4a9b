"""The pytest plugin for tests that run in Debian's image on `native`."""

import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pytest

from support import REPOSITORY
from support.command import Shutfast
from support.files import Scratch
from support.needs import need_program
from support.users import User

DEBIAN = "localhost/debian:test"
DEBIAN_FOLDER = REPOSITORY / "target/images"


@pytest.fixture(scope="session")
def debian_tar() -> Path:
    """A root with apt, Python, pip, git and sudo."""
    tar = DEBIAN_FOLDER / "debian.tar"
    if not tar.is_file():
        need_program("mmdebstrap")
        subprocess.run([REPOSITORY / "scripts/debian-image"], check=True)
    return tar


@pytest.fixture(scope="session")
def debian_data_home(
    request: pytest.FixtureRequest, binary: Path, public_folder: Path
) -> Callable[[User], Path]:
    """Gives a user's XDG_DATA_HOME, whose store has DEBIAN. Tests share it, so none may remove that image."""

    @cache
    def imported(user: User) -> Path:
        data_home = Scratch(public_folder, user).folder(f"debian-{user}")
        shutfast = Shutfast(binary, user, cwd=data_home, env={"XDG_DATA_HOME": str(data_home)})
        with (
            request.getfixturevalue("debian_tar").open("rb") as tar,
            shutfast.spawn("image", "import", "-", DEBIAN, stdin=tar) as process,
        ):
            _, errors = process.communicate()
        assert process.returncode == 0, errors
        return data_home

    return imported


@pytest.fixture
def with_debian(shutfast: Shutfast, debian_data_home: Callable[[User], Path]) -> Shutfast:
    """shutfast with a store that has DEBIAN."""
    return shutfast.with_env(XDG_DATA_HOME=debian_data_home(shutfast.user))


@pytest.fixture
def debian(with_debian: Shutfast) -> Shutfast:
    """Each of its runs is in that image."""
    return with_debian.with_options("--backend", "native", "--image", DEBIAN)
