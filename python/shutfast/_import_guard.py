"""Keeps sandboxed code from changing what this program imports, which would run on the host."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder, all_suffixes

from shutfast import _import_places
from shutfast._errors import InvalidRequestError
from shutfast._host_paths import is_within, resolve

_CODE_SUFFIXES = (*all_suffixes(), ".pth")
# Python looks for these by itself.
_IMPLICIT_NAMES = ("__pycache__", "__init__", "sitecustomize", "usercustomize")


class WritableImportError(InvalidRequestError):
    """Code could write what this program imports. `path` is the grant, for an adapter's own remedy."""

    path: str


def folders_to_protect(
    writable: Iterable[str], *, read_only: Iterable[str] = (), consented: Iterable[str] = ()
) -> list[str]:
    """The real paths inside `writable` that must be made read-only. Raises where that would not be enough.

    A path within one of the `consented` folders is not checked.
    """
    accepted = [os.path.realpath(path) for path in consented]
    grants = [path for path in map(os.path.realpath, writable) if not is_within(path, *accepted)]
    if not grants:
        return []
    # A read-only folder does not protect a writable one inside it.
    read_only_paths = [path for path in map(os.path.realpath, read_only) if path not in grants]
    entries = _import_places.search_path()
    roots = [*_import_places.installation(), *entries, *_import_places.editable_sources(entries)]
    roots += _linked_modules(entries)
    loaded = _import_places.loaded_code()
    protected: list[str] = []
    for grant in grants:
        inner = [path for path in read_only_paths if is_within(path, grant)]
        protected += _check_grant(grant, roots, loaded, [*accepted, *inner])
        _check_name(grant, entries)
    return list(dict.fromkeys(protected))


def _check_grant(grant: str, roots: list[str], loaded: list[str], safe: list[str]) -> list[str]:
    protected: list[str] = []

    def is_exposed(path: str) -> bool:
        return is_within(path, grant) and not is_within(path, *safe, *protected) and not _in_venv(path, grant)

    # Outer folders come first, since each covers what is inside it.
    for root in sorted({_archive_or_self(os.path.realpath(root)) for root in roots}):
        if not is_exposed(root):
            continue
        if root == grant:
            raise _refusal(grant, "this program imports from it")
        if not os.path.exists(root):
            cause = f"this program would import from {root}, which cannot be made read-only until it exists"
            raise _refusal(grant, cause)
        protected.append(root)
    for place in [*roots, *loaded]:
        real, links = resolve(place)
        if is_exposed(real):
            raise _refusal(grant, f"this program has loaded {place}")
        for link in links:
            if is_exposed(link):
                raise _refusal(
                    grant, f"this program imports through the link {link}, which code could replace"
                )
    return protected


def _archive_or_self(path: str) -> str:
    """An entry such as `lib.zip/inner` is held by the zip file."""
    existing = path
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    return existing if os.path.isfile(existing) else path


def _in_venv(path: str, grant: str) -> bool:
    """The server makes a venv inside a writable folder read-only."""
    while path != grant:
        if os.path.isfile(os.path.join(path, "pyvenv.cfg")):
            return True
        path = os.path.dirname(path)
    return False


def _linked_modules(entries: list[str]) -> list[str]:
    """A module on the search path can be a link to anywhere."""
    links = [child for entry in entries for child in _import_places.children(entry) if child.is_symlink()]
    return [link.path for link in links if link.name.endswith(_CODE_SUFFIXES) or _is_package(link.path)]


def _check_name(grant: str, entries: list[str]) -> None:
    """A grant beneath an entry matters if it is a module, or if `__init__.py` would make it replace one."""
    parent, name = os.path.split(grant)
    real_entries = [os.path.realpath(entry) for entry in entries]
    if parent in real_entries or _is_inside_package(parent, real_entries):
        if name.endswith(_CODE_SUFFIXES) or name in _IMPLICIT_NAMES or _is_package(grant):
            raise _refusal(grant, "this program can import it")
        if parent not in real_entries and _has_module(name, [parent]):
            raise _refusal(grant, f"code could make it replace the module `{name}` beside it")
    for position, entry in enumerate(entries):
        for child in _import_places.children(entry):
            path = os.path.realpath(child.path) if child.is_symlink() else child.path
            has_grants_name = real_entries[position] == parent and child.name == name
            is_the_grant = has_grants_name or path == grant
            is_linked_inside = child.is_symlink() and is_within(path, grant)
            if (is_the_grant or is_linked_inside) and _would_replace(child.name, entries, position):
                raise _refusal(grant, f"code could make {child.path} replace the module `{child.name}`")


def _would_replace(name: str, entries: list[str], position: int) -> bool:
    """A package wins over a module in its own folder, over later entries, and over most import hooks."""
    if not name.isidentifier() or name in sys.builtin_module_names or _has_module(name, entries[:position]):
        return False
    if _has_module(name, entries[position:]):
        return True
    others = [entry for entry in entries if entry != entries[position]]
    is_installed_namespace = any(
        os.path.isdir(os.path.join(entry, name)) for entry in others if entry.endswith("-packages")
    )
    hooks = [hook for hook in sys.meta_path if hook is not PathFinder and hasattr(hook, "find_spec")]
    specs = [hook.find_spec(name, None) for hook in hooks]
    return is_installed_namespace or any(spec and spec.has_location for spec in specs)


def _has_module(name: str, folders: Sequence[str]) -> bool:
    spec = PathFinder.find_spec(name, folders) if name.isidentifier() else None
    return spec is not None and spec.has_location


def _is_package(folder: str) -> bool:
    if not os.path.basename(folder).isidentifier():
        return False
    return any(os.path.isfile(os.path.join(folder, f"__init__{suffix}")) for suffix in all_suffixes())


def _is_inside_package(folder: str, entries: list[str]) -> bool:
    while _is_package(folder):
        folder = os.path.dirname(folder)
        if folder in entries:
            return True
    return False


def _refusal(grant: str, cause: str) -> WritableImportError:
    message = f"nothing ran: code could write {grant}, and so run on the host: {cause}"
    remedy = (
        "grant a subfolder that holds only data, with a name that no module has; "
        f"or, to accept the risk, name {grant} in `write=[...]` as well as `workspace`"
    )
    error = WritableImportError(message, remedy)
    error.path = grant
    return error
