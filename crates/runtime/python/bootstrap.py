"""Imports the package `_shutfast` from strings. The host appends a call of `install`, and one that starts it.

This file must parse in Pythons that are too old for the package.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "_shutfast"
OLDEST_PYTHON = (3, 8)


class PackageImporter:
    def __init__(self, sources: "dict[str, str]") -> None:
        self.sources = {f"{PACKAGE}.{name}": source for name, source in sources.items()}
        self.sources[PACKAGE] = sources["__init__"]

    def find_spec(self, name: str, *_where: object) -> "ModuleSpec | None":
        if name not in self.sources:
            return None
        return ModuleSpec(name, self, origin=__file__, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        code = compile(self.sources[name], f"<{name}>", "exec", dont_inherit=True)
        # A file such as random.py in the workspace must not stand in for what these modules import.
        path = sys.path
        library = [entry for entry in path if entry.startswith((sys.base_prefix, sys.base_exec_prefix))]
        sys.path = library + path
        try:
            exec(code, vars(module))
        finally:
            sys.path = path


def install(sources: "dict[str, str]") -> None:
    sys.meta_path.insert(0, PackageImporter(sources))


def start(module: str, *arguments: object) -> None:
    # A worker process of `multiprocessing` runs this file only for the importer.
    if __name__ != "__main__":
        return
    # This module is kept under another name, so that its globals are not collected.
    sys.modules[f"{PACKAGE}_start"] = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    __import__(f"{PACKAGE}.{module}", fromlist=["main"]).main(*arguments)


def start_script(path: str, source: str, is_saved: bool, rewritten: "str | None", is_gated: bool) -> None:
    if __name__ != "__main__":
        return
    if not is_saved:
        with open(path, "wb") as file:
            file.write(source.encode())
    if sys.version_info[:2] < OLDEST_PYTHON:
        os.execv(sys.executable, [sys.executable, path, *sys.argv[1:]])
    start("script", path, source, rewritten, is_gated)
