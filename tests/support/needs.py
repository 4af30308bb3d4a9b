"""What a test needs from the machine. A lack is a named skip, and in CI a failure."""

import os
import shutil

import pytest

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def need(present: object, what: str) -> None:
    if present:
        return
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI must provide {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def need_program(name: str, path: str = SYSTEM_PATH) -> str:
    found = shutil.which(name, path=path)
    need(found, f"the program {name}")
    return found


def alone_if_in(sensitive, kinds):
    """`kinds` as a test's parameters, of which the `sensitive` ones need the host to themselves."""
    return [pytest.param(kind, marks=[pytest.mark.alone] if kind in sensitive else []) for kind in kinds]
