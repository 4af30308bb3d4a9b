"""Python loads this at its start, given the operator's user site, or a network and a read-only venv.

Python has one user site, so this adds the other.

Variables send a read-only venv's installs to the workspace. Every process inherits them, so any other
Python, such as that of a venv which the code has just made, must give them up.
"""

import contextlib
import os
import site
import sys


def is_read_only_venv() -> bool:
    venv = os.environ.get("SHUTFAST_READ_ONLY_VENV", "")
    return os.path.realpath(sys.prefix) == os.path.realpath(venv)


def forget_workspace_packages() -> None:
    packages = os.environ.get("PYTHONUSERBASE")
    if packages is None:
        return
    if os.environ.get("PIP_PREFIX") == packages:
        del os.environ["PIP_PREFIX"]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(packages + "/")]


def provide_pip() -> None:
    """A venv from uv has no pip, but its base Python has a wheel of it, which can be imported."""
    from importlib.machinery import PathFinder

    if PathFinder.find_spec("pip") is not None:
        return
    bundled = os.path.join(os.path.dirname(os.__file__), "ensurepip", "_bundled")
    # Debian and Fedora keep the wheel apart.
    for folder in filter(os.path.isdir, (bundled, "/usr/share/python-wheels")):
        wheels = [name for name in os.listdir(folder) if name.startswith("pip-")]
        if wheels:
            sys.path.append(os.path.join(folder, max(wheels)))
            return


def add_both_user_sites() -> None:
    """The workspace's site takes installs and comes first. The operator's follows, and then the system's."""
    bases = [os.environ["SHUTFAST_PACKAGES"], os.environ["SHUTFAST_USER_BASE"]]
    if not site.ENABLE_USER_SITE or site.getuserbase() not in bases:
        return
    for_this_version = os.path.relpath(site.getusersitepackages(), site.getuserbase())
    workspaces, operators = (os.path.join(base, for_this_version) for base in bases)
    os.environ["PYTHONUSERBASE"] = site.USER_BASE = bases[0]
    site.USER_SITE = workspaces
    later = [operators, *site.getsitepackages()]
    for folder in operators, workspaces:
        if folder not in sys.path and os.path.isdir(folder):
            before = list(sys.path)
            site.addsitedir(folder)
            added = [entry for entry in sys.path if entry not in before]
            at = next((at for at, entry in enumerate(before) if entry in later), len(before))
            sys.path[:] = before[:at] + added + before[at:]


def load_next_sitecustomize() -> None:
    """This module comes before the Python's own of the same name, if it has one."""
    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop(__name__)
    try:
        with contextlib.suppress(ModuleNotFoundError):
            __import__(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if "SHUTFAST_USER_BASE" in os.environ:
    add_both_user_sites()
if "SHUTFAST_READ_ONLY_VENV" in os.environ:
    if is_read_only_venv():
        provide_pip()
    else:
        forget_workspace_packages()
load_next_sitecustomize()
