"""The pytest plugin. A test that takes `shutfast` runs once for each user."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from support import REPOSITORY
from support.command import Shutfast
from support.files import Scratch, link_or_copy
from support.host import Sleeper
from support.needs import SYSTEM_PATH, need
from support.users import USERS, User


def pytest_sessionstart() -> None:
    # A suite started in the background inherits these as ignored, and would pass that on to shutfast.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def public_folder() -> Iterator[Path]:
    """A folder that every user can enter, which the checkout and pytest's own folders may not be."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="shutfast-tests-") as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()
    os.umask(umask)


@pytest.fixture(scope="session")
def binary(public_folder: Path) -> Path:
    """A copy of the release build, or of $SHUTFAST_BIN."""
    target = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
    built = Path(os.environ.get("SHUTFAST_BIN") or target / "release/shutfast")
    if not built.is_file():
        pytest.exit(f"there is no binary at {built}: run scripts/test, or set SHUTFAST_BIN", returncode=2)
    copy = public_folder / "bin/shutfast"
    copy.parent.mkdir()
    shutil.copyfile(built, copy)
    copy.chmod(0o755)
    return copy


@pytest.fixture(scope="session")
def venv_python(public_folder: Path) -> Path:
    """The suite's own interpreter, with pandas and matplotlib, where every user can run it."""
    need(sys.prefix != sys.base_prefix, "the virtual environment that scripts/test makes")
    python = Path(sys.prefix, "bin/python")
    if not all(user.can_run(python) for user in USERS):
        copy = shutil.copytree(sys.prefix, public_folder / "venv", symlinks=True, copy_function=link_or_copy)
        python = copy / "bin/python"
    need(all(user.can_run(python) for user in USERS), "a Python that an ordinary user can run")
    return python


@pytest.fixture(params=USERS, ids=str)
def user(request: pytest.FixtureRequest) -> User:
    return request.param


@pytest.fixture
def scratch(public_folder: Path, user: User) -> Iterator[Scratch]:
    # The watchdog of a killed shutfast may still be putting files back. They go with `public_folder`.
    with tempfile.TemporaryDirectory(prefix="", dir=public_folder, ignore_cleanup_errors=True) as name:
        scratch = Scratch(Path(name), user)
        scratch.own(scratch.path).chmod(0o755)
        yield scratch


@pytest.fixture
def workspace(scratch: Scratch) -> Path:
    return scratch.folder("ws")


@pytest.fixture
def shutfast(binary: Path, user: User, scratch: Scratch) -> Shutfast:
    env = {"PATH": SYSTEM_PATH, "HOME": str(scratch.folder("home")), "LANG": "C.UTF-8"}
    return Shutfast(binary, user, cwd=scratch.path, env=env)


@pytest.fixture
def sleeper() -> Sleeper:
    return Sleeper()
