"""Makes a package importable as soon as it has been installed."""

from __future__ import annotations

import importlib
import os
import site
import sys

is_site_added = False


def add_user_site() -> bool:
    """Returns whether it has just added the folder that pip installs into, which may not exist at first."""
    global is_site_added
    folder = site.getusersitepackages()
    if is_site_added or not folder or not os.path.isdir(folder):
        return False
    is_site_added = True
    if folder not in sys.path:
        # It goes before the system's packages, so that an upgrade counts.
        places = (at for at, entry in enumerate(sys.path) if entry.endswith("-packages"))
        sys.path.insert(next(places, len(sys.path)), folder)
    read_path_files()
    importlib.invalidate_caches()
    return True


def refresh() -> None:
    add_user_site()
    importlib.invalidate_caches()


def read_path_files() -> None:
    """An editable install is a `.pth` file, which Python reads only as it starts."""
    if is_site_added:
        site.addsitedir(site.getusersitepackages())
