"""Connects IPython's `display` to the run's results, and stands in for it where IPython is not installed."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from . import hooks, results, session

DISPLAY_MODULES = ("IPython.display", "IPython.core.display", "IPython.lib.display")
PACKAGES = ("IPython", "IPython.core", "IPython.lib")


def publish_display_data(data: dict[str, Any], *_arguments: object, **_options: object) -> None:
    results.display(data, raw=True)


def update_display(obj: object, **options: Any) -> None:
    results.display(obj, **options)


def clear_output(wait: bool = False) -> None:
    """What has been sent cannot be taken back."""


def patch_display(module: Any) -> None:
    module.display = results.display
    module.publish_display_data = publish_display_data
    module.update_display = update_display
    module.clear_output = clear_output


def patch_package(module: Any) -> None:
    module.get_ipython = hooks.get_ipython


def patch_tqdm(module: Any) -> None:
    """Its bar for notebooks is a widget, which needs a browser."""
    plain = sys.modules["tqdm.std"]
    module.tqdm = module.tqdm_notebook = plain.tqdm
    module.trange = module.tnrange = plain.trange


class StandInLoader:
    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        if module.__name__ in DISPLAY_MODULES:
            from . import ipython_display

            names.update({name: getattr(ipython_display, name) for name in ipython_display.__all__})
            patch_display(module)
        elif module.__name__ == "IPython":
            # Libraries that find the package loaded compare these with the releases that they know.
            names.update(version_info=(9, 0, 0, ""), __version__="9.0.0")
            patch_package(module)
            __import__("IPython.display")


def find_stand_in(name: str) -> ModuleSpec | None:
    if name not in DISPLAY_MODULES + PACKAGES or (name == "IPython" and not is_wanted_by(sys._getframe())):
        return None
    return ModuleSpec(name, StandInLoader(), is_package=name in PACKAGES)  # type: ignore[arg-type]


def is_wanted_by(frame: FrameType) -> bool:
    """A library that only checks for IPython must not find it, since it would go on to use the rest."""
    while frame.f_back and frame.f_code.co_filename.startswith(
        ("<_shutfast", "<frozen importlib._bootstrap")
    ):
        frame = frame.f_back
    code = frame.f_code
    is_about_to_display = code.co_name != "<module>" and "IPython.display" in code.co_names
    return is_about_to_display or not session.is_library(code.co_filename)
