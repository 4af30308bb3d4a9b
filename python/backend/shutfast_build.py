"""The build back end. On Linux, maturin puts the binary in the wheel; elsewhere the wheel is the client.

SHUTFAST_CLIENT_ONLY=1 asks for the client alone on Linux too. That needs no Rust.
"""

import importlib
import os
import sys
from typing import Any

_CLIENT_ONLY = sys.platform != "linux" or os.environ.get("SHUTFAST_CLIENT_ONLY") == "1"

# maturin is the back end here, only not by name.
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return ["hatchling>=1.27,<2"] if _CLIENT_ONLY else ["maturin>=1.9.3,<2"]


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:
    return get_requires_for_build_wheel() + (["editables"] if _CLIENT_ONLY else [])


def get_requires_for_build_sdist(config_settings: object = None) -> list[str]:
    return get_requires_for_build_wheel()


def __getattr__(hook: str) -> Any:
    if not hook.startswith(("build_", "prepare_metadata_")):
        raise AttributeError(hook)
    return getattr(importlib.import_module("hatchling.build" if _CLIENT_ONLY else "maturin"), hook)
