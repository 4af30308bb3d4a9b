"""Each way to install the package, into a new venv outside the checkout, runs the README's job."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from support import REPOSITORY
from support.files import Scratch, unique
from support.needs import SYSTEM_PATH, need_program
from support.server import Server, one_user
from support.users import USERS

JOB = """
import pathlib, shutfast, sys
assert shutfast.__file__.startswith(sys.prefix)
sales = pathlib.Path("sales")
files = {"sales.csv": (sales / "sales.csv").read_text()}
result = shutfast.run((sales / "analyse.py").read_text(), files=files)
print(result.stdout, result.enforcement["isolation"])
"""


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_venv(public_folder):
    venv = public_folder / unique("venv")
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    return venv


def pip(venv, *words, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return call(sys.executable, "-m", "pip", "--python", venv / "bin/python", *words, env=env)


def run_the_job(venv, scratch, **variables):
    shutil.copytree(REPOSITORY / "examples/sales", scratch.path / "sales")
    # The venv is not on the PATH: the package must find its own binary.
    env = {"PATH": SYSTEM_PATH, "HOME": str(scratch.path), **variables}
    printed = call(venv / "bin/python", "-c", JOB, cwd=scratch.path, env=env, **scratch.owner.credentials)
    assert "North    6,996.00" in printed
    assert printed.endswith(" full\n")


@pytest.fixture(scope="module")
def cargo_target(tmp_path_factory):
    """A copy of the release build, so that these tests are of packaging and not of compiling."""
    need_program("cargo", os.environ["PATH"])
    target = tmp_path_factory.mktemp("target")
    built = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    if built.is_dir():
        call("cp", "--archive", built, target)
        # Or cargo would take a fresh clone of the same sources for a change.
        call("find", target, "-type", "f", "-exec", "touch", f"--date=@{time.time() + 3600:.0f}", "{}", "+")
    yield target
    shutil.rmtree(target)


@pytest.fixture(scope="module")
def wheel(public_folder, cargo_target):
    folder = public_folder / unique("wheels")
    # The wheels of its dependencies land in the same folder.
    pip(new_venv(public_folder), "wheel", "--wheel-dir", folder, REPOSITORY, CARGO_TARGET_DIR=cargo_target)
    [built] = folder.glob("shutfast-*.whl")
    return built


def test_the_wheel_is_typed_and_serves_every_python(wheel):
    assert "-py3-none-" in wheel.name
    assert "linux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert {"shutfast/py.typed", "shutfast/dbgpt/__main__.py"} <= set(archive.namelist())


def test_the_wheel_runs_the_job_with_nothing_else_installed(wheel, public_folder, scratch):
    venv = new_venv(public_folder)
    pip(venv, "install", "--no-index", "--find-links", wheel.parent, wheel)
    run_the_job(venv, scratch)
    assert call(venv / "bin/shutfast", "run", "--", "echo", "hello") == "hello\n"


def test_an_install_from_a_git_url_runs_the_job(cargo_target, public_folder, tmp_path):
    # A repository of the files as they are now, committed or not.
    git = [need_program("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    files = call(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in filter(lambda name: (REPOSITORY / name).is_file(), files.split("\0")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, tmp_path / name)
    for words in ["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message", "Files"]:
        call(*git, *words, cwd=tmp_path)

    venv = new_venv(public_folder)
    pip(venv, "install", f"git+{tmp_path.as_uri()}", CARGO_TARGET_DIR=cargo_target)
    for user in USERS:
        run_the_job(venv, Scratch(Scratch(public_folder, user).folder(unique("job")), user))


@one_user
def test_the_client_alone_installs_without_rust_and_uses_a_server(public_folder, shutfast, scratch):
    venv = new_venv(public_folder)
    pip(venv, "install", REPOSITORY, SHUTFAST_CLIENT_ONLY=1, PATH=SYSTEM_PATH)
    assert not Path(venv, "bin/shutfast").exists()
    assert "py3-none-any" in next(venv.glob("lib/*/site-packages/shutfast-*/WHEEL")).read_text()
    with Server(shutfast, scratch).start() as server:
        run_the_job(venv, scratch, SHUTFAST_URL=server.url, SHUTFAST_TOKEN=server.client().token)


@pytest.mark.parametrize(
    ("platform", "tool"), [("linux", "maturin"), ("darwin", "hatch"), ("win32", "hatch")]
)
def test_only_linux_builds_the_binary(platform, tool):
    ask = f"import sys; sys.platform = '{platform}'\n"
    ask += "import shutfast_build; print(*shutfast_build.get_requires_for_build_wheel())"
    assert call(sys.executable, "-B", "-c", ask, cwd=REPOSITORY / "python/backend").startswith(tool)
