"""Adapts libraries to a cell, each when it comes to be imported."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder

from . import packages, results, session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Each table gives a library's module, and the function of this package that adapts it.
FONTS = {
    "matplotlib.font_manager": "fonts.patch_font_manager",
    "matplotlib._text_helpers": "fonts.patch_glyph_warning",
    "matplotlib._mathtext": "fonts.patch_mathtext",
}
NOTEBOOK = {
    "IPython": "ipython.patch_package",
    "IPython.core.display": "ipython.patch_display",
    "IPython.core.display_functions": "ipython.patch_display",
    "tqdm.notebook": "ipython.patch_tqdm",
}
WORKERS = {
    "joblib.pool": "workers.patch_joblib",
    "multiprocessing.forkserver": "workers.patch_forkserver",
    "multiprocessing.reduction": "workers.patch_reduction",
    "multiprocessing.spawn": "workers.patch_spawn",
}
CELLS = {
    "altair": "web_charts.patch_altair",
    "asyncio": "event_loop.patch_asyncio",
    "bokeh.io.output": "web_charts.patch_bokeh_output",
    "bokeh.io.showing": "web_charts.patch_bokeh_show",
    "cv2": "charts.patch_opencv",
    "matplotlib.figure": "charts.patch_figure",
    "matplotlib.pyplot": "charts.patch_pyplot",
    "PIL.ImageShow": "charts.patch_pillow",
    "plotly.io._renderers": "web_charts.patch_plotly_show",
    "plotly.offline.offline": "web_charts.patch_plotly_offline",
}


def own_module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def adapt(module: ModuleType, adapter: str) -> None:
    home, function = adapter.split(".")
    # A release of the library that this does not fit must still be usable.
    with contextlib.suppress(AttributeError, ImportError):
        getattr(own_module(home), function)(module)


class AdaptingLoader:
    def __init__(self, loader: Any, adapter: str) -> None:
        self.loader = loader
        self.adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        adapt(module, self.adapter)


class AdaptingFinder:
    def __init__(self, adapters: dict[str, str]) -> None:
        self.adapters = adapters

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.adapters:
            return None
        later: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = AdaptingLoader(spec.loader, self.adapters[name])
                return spec
        return None


class LastFinder:
    """Is asked for what no other finder has."""

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if path is None and packages.add_user_site() and (spec := PathFinder.find_spec(name)):
            return spec
        if name.partition(".")[0] == "IPython":
            stand_in: ModuleSpec | None = own_module("ipython").find_stand_in(name)
            return stand_in
        return None


class LazyNotebook:
    """The `__notebook__` that rewritten code calls."""

    def __getattr__(self, name: str) -> Any:
        return getattr(own_module("notebook"), name)


def get_ipython() -> Any:
    """To a library this is no notebook, since it would go on to use the rest of IPython."""
    real = sys.modules.get("IPython.core.interactiveshell")
    if real is not None and real.InteractiveShell.initialized():
        return real.InteractiveShell.instance()
    if not session.is_notebook or session.is_library(sys._getframe(1).f_code.co_filename):
        return None
    return own_module("notebook").ipython_shell


def add_notebook_names() -> None:
    session.is_notebook = True
    vars(builtins).update(display=results.display, __notebook__=LazyNotebook())
    session.variables["get_ipython"] = get_ipython
    add_last_finder()


def add_last_finder() -> None:
    sys.meta_path.append(LastFinder())


def install(adapters: dict[str, str]) -> None:
    sys.meta_path.insert(0, AdaptingFinder(adapters))
    # A warm start has imported some already.
    for name, adapter in adapters.items():
        if name in sys.modules:
            adapt(sys.modules[name], adapter)
