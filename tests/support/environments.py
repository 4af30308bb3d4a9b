"""The pinned environments that scripts/test makes from tests/environments, and running a suite in one."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import REPOSITORY
from support.files import Scratch, link_or_copy
from support.needs import SYSTEM_PATH, need
from support.users import USERS

# Only a guard against a hang.
SUITE_PATIENCE = 900


@cache
def environment(name: str, public_folder: Path) -> Path:
    """The interpreter of tests/environments/NAME.txt, where every user can run it."""
    made = REPOSITORY / "target/environments" / name
    need((made / "requirements.txt").exists(), f"the {name} environment that scripts/test makes")
    python = made / "bin/python"
    if not all(user.can_run(python) for user in USERS):
        python = _public_copy(made, public_folder / "environments" / name) / "bin/python"
        base = python.resolve().parents[1]
        if base.is_relative_to(REPOSITORY):
            home = _public_copy(base, public_folder / "pythons" / name)
            python.unlink()
            python.symlink_to(home / "bin/python3")
            settings = python.parents[1] / "pyvenv.cfg"
            text = settings.read_text().replace(str(base), str(home))
            # It may be a hard link to the original.
            settings.unlink()
            settings.write_text(text)
    need(all(user.can_run(python) for user in USERS), "a Python that an ordinary user can run")
    return python


def _public_copy(source: Path, target: Path) -> Path:
    return shutil.copytree(source, target, symlinks=True, copy_function=link_or_copy)


@cache
def public_checkout(public_folder: Path) -> Path:
    """The package, tests and examples, where every user can read them."""
    checkout = public_folder / "checkout"
    for part in "python", "tests", "examples", "docs":
        shutil.copytree(REPOSITORY / part, checkout / part, ignore=shutil.ignore_patterns("__pycache__"))
    return checkout


def run_suite(
    python: Path,
    suite: str,
    binary: Path,
    public_folder: Path,
    scratch: Scratch,
    under: Callable[[], None] | None = None,
    **variables: str,
) -> Counter:
    """Runs pytest on tests/SUITE as the owner of `scratch`. It must pass. Counts the tests by outcome."""
    checkout, report = public_checkout(public_folder), scratch.path / "report.xml"
    env = {
        "PATH": SYSTEM_PATH,
        "HOME": str(scratch.folder("home")),
        "LANG": "C.UTF-8",
        "CI": os.environ.get("CI", ""),
        "PYTHONPATH": str(checkout / "python"),
        "SHUTFAST_BIN": str(binary),
        **variables,
    }
    done = subprocess.run(
        [python, "-m", "pytest", "-q", f"--junitxml={report}", "-o", "asyncio_mode=auto", f"tests/{suite}"],
        cwd=checkout,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SUITE_PATIENCE,
        preexec_fn=under,
        **scratch.owner.credentials,
    )
    if done.returncode != 0:
        pytest.fail(f"{suite} failed:\n{done.stdout}", pytrace=False)
    outcomes = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        skip = case.find("skipped")
        outcome = "passed" if skip is None else "xfailed" if skip.get("type") == "pytest.xfail" else "skipped"
        outcomes[outcome] += 1
        outcomes[case.get("classname").rpartition(".")[2], outcome] += 1
    need(not outcomes["skipped"], f"what {suite} skipped for:\n{done.stdout}")
    return outcomes
