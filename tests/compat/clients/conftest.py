import os
from functools import cache

import pytest

from support.needs import need


@pytest.fixture(scope="session")
def chart_python() -> str:
    need(os.environ.get("CHART_PYTHON"), "CHART_PYTHON, an interpreter with matplotlib")
    return os.environ["CHART_PYTHON"]


@pytest.fixture(scope="module")
def server_of(serving, chart_python):
    """With gate rules, under which a client's own commands must still pass unasked."""
    config = f'python = {{ interpreter = "{chart_python}" }}\ngate = {{ presets = ["destructive"] }}'
    return cache(lambda user: serving(user, config))
