"""Where this program's Python gets its code from, now or at its next start."""

from __future__ import annotations

import json
import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from pathlib import Path
from typing import Any


def search_path() -> list[str]:
    """`sys.path`, made absolute. An entry need not exist, and may lead into a zip file."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    if site.ENABLE_USER_SITE:
        # It joins the path at the next start, if it exists by then.
        entries.append(site.getusersitepackages())
    absolute = []
    for entry in entries:
        # The working folder may have been removed.
        with suppress(FileNotFoundError):
            absolute.append(os.path.abspath(entry))
    return list(dict.fromkeys(absolute))


def installation() -> list[str]:
    """The interpreter's own folders, whose files decide the search path or stand in for source."""
    return [os.path.abspath(each) for each in (sys.prefix, sys.base_prefix, sys.pycache_prefix) if each]


def loaded_code() -> list[str]:
    """The running script, each imported package's folder, and each module that is in none of those."""
    folders: set[str] = set()
    files: set[str] = set()
    for module in list(sys.modules.values()):
        attributes = _attributes(module)
        if isinstance(file := attributes.get("__file__"), str):
            files.add(file)
        # A namespace package works out its path from its parent, which may have been unloaded.
        with suppress(TypeError, KeyError, AttributeError):
            folders.update(each for each in attributes.get("__path__", ()) if isinstance(each, str))
    loose = {file for file in files if file.rpartition("/")[0] not in folders}
    return sorted(path for path in folders | loose if os.path.isabs(path) and os.path.exists(path))


def _attributes(module: object) -> dict[str, Any]:
    try:
        # `getattr` would load a lazy module.
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def editable_sources(entries: list[str]) -> Iterator[str]:
    """The source of each editable install that has an import hook. The other kind is on the search path."""
    standard = BuiltinImporter, FrozenImporter, PathFinder
    hooks = [hook for hook in sys.meta_path if hook not in standard and hasattr(hook, "find_spec")]
    for name in _editable_names(entries):
        for hook in hooks:
            spec = hook.find_spec(name, None)
            if spec is None:
                continue
            places = spec.submodule_search_locations or [spec.origin or ""]
            yield from filter(os.path.isabs, places)
    for hook in hooks:
        # setuptools lists its packages here, including those inside a namespace package.
        if getattr(hook, "__module__", "").startswith("__editable__"):
            for place in _attributes(sys.modules.get(hook.__module__)).get("MAPPING", {}).values():
                yield from filter(os.path.exists, [place, f"{place}.py"])


def _editable_names(entries: list[str]) -> Iterator[str]:
    for entry in entries:
        for child in children(entry):
            if not child.name.endswith(".dist-info"):
                continue
            # Most installs have neither file.
            with suppress(OSError, ValueError, KeyError, TypeError):
                origin = json.loads(Path(child.path, "direct_url.json").read_bytes())
                if origin["dir_info"]["editable"]:
                    yield child.name.partition("-")[0]
                    yield from Path(child.path, "top_level.txt").read_text().split()


def children(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError:
        return []
