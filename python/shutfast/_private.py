"""Private servers: one for each distinct policy, shared within this process, and gone when it is."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shutfast._errors import InvalidRequestError, ServerUnavailableError, error_from
from shutfast._options import sandbox_limits

_USE_A_SERVER = "set SHUTFAST_URL and SHUTFAST_TOKEN to use a server on a Linux host"
_TEN_YEARS = "3650d"
_STOP_TIMEOUT = 5


class PrivateServer:
    """A server process. It stops when its standard input closes, which happens however this process ends."""

    def __init__(self, config_file: str, entrance: str) -> None:
        binary = find_binary()
        with tempfile.TemporaryFile() as stderr_file:
            try:
                self.process = subprocess.Popen(
                    [binary, "serve", "--private", "--config", config_file, "--entrance", entrance],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr_file,
                    bufsize=0,
                    cwd="/",
                    # Ctrl-C is for the caller, which may carry on.
                    start_new_session=True,
                )
            except OSError as error:
                message = f"{binary} cannot be started: {error.strerror}"
                raise ServerUnavailableError(message, "install shutfast again, or set SHUTFAST_BIN") from None
            self.stop = weakref.finalize(self, _stop, self.process, os.getpid())
            # httpx is slow to import, so the import overlaps the server's start.
            from shutfast._http import socket_endpoint

            assert self.process.stdout
            try:
                startup = json.loads(self.process.stdout.readline())
            except ValueError:
                self.stop()
                stderr_file.seek(0)
                stderr = stderr_file.read(2000).decode(errors="replace").strip()
                message = f"{binary} did not start a server (exit status {self.process.returncode}): {stderr}"
                raise ServerUnavailableError(message, "use the binary of this package's version") from None
        if "error" in startup:
            self.stop()
            raise error_from(startup["error"])
        self.endpoint = socket_endpoint(startup["socket"], startup["token"])
        self.approver = replace(self.endpoint, token=startup["approver_token"])

    def has_ended(self, within: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(within)
        return self.process.returncode is not None


def _stop(process: subprocess.Popen[bytes], parent: int) -> None:
    for pipe in process.stdin, process.stdout:
        assert pipe
        pipe.close()
    if os.getpid() == parent:
        # Waiting lets it remove its state before this process exits. If it is slow, it finishes alone.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT)
    else:
        # In a forked copy this only marks the process as not ours to wait for.
        process.poll()


_lock = threading.Lock()
_in_use: weakref.WeakValueDictionary[object, PrivateServer] = weakref.WeakValueDictionary()
# These stay alive between one-shot runs. The bound is for callers who use each policy once.
_recent: deque[PrivateServer] = deque(maxlen=4)


def _forget_in_child() -> None:
    """A forked copy of the pipe would keep the server alive after its parent."""
    global _lock
    _lock = threading.Lock()
    for server in list(_in_use.values()):
        server.stop()
    _in_use.clear()
    _recent.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_in_child)


def private_server(options: Mapping[str, Any], is_direct: bool) -> PrivateServer:
    """Only a direct caller's notes say what the host has, since an adapter shows its notes to a model."""
    if "config_file" in options:
        entrance = "python-config" if is_direct else "server"
        file = options["config_file"]
        try:
            changed = os.stat(file).st_mtime_ns
        except OSError as error:
            raise InvalidRequestError(f"{file}: {error.strerror}", "check the `config_file` option") from None
        return _reuse_or_start((file, changed, entrance, _locale()), lambda: PrivateServer(file, entrance))

    entrance = "python" if is_direct else "python-adapter"
    text = "".join(f"{key} = {_toml(value)}\n" for key, value in _config(options).items())

    def start() -> PrivateServer:
        with tempfile.TemporaryDirectory(prefix="shutfast-") as folder:
            file = Path(folder, "options.toml")
            file.write_bytes(text.encode(errors="surrogateescape"))
            return PrivateServer(str(file), entrance)

    # A server keeps the environment that it started with.
    variables = [secret.get("variable", "") for secret in options.get("secrets", {}).values()]
    return _reuse_or_start((text, entrance, _locale(), *map(os.environ.get, variables)), start)


def _locale() -> frozenset[tuple[str, str]]:
    """The variables that a private server passes on to its sandboxes, or keeps their changes by."""
    prefixes = ("TZ", "LANG", "LC_", "XDG_STATE_HOME")
    return frozenset((name, value) for name, value in os.environ.items() if name.startswith(prefixes))


def _reuse_or_start(key: object, start: Callable[[], PrivateServer]) -> PrivateServer:
    with _lock:
        server = _in_use.get(key)
        if server is None or server.process.poll() is not None:
            server = start()
            _in_use[key] = server
        if server in _recent:
            _recent.remove(server)
        _recent.append(server)
        return server


def _config(options: Mapping[str, Any]) -> dict[str, Any]:
    """The timeout and the gate are left wide here, because each request brings the caller's."""
    filesystem_keys = ("workspace", "read", "write", "hide", "review")
    filesystem = {key: options[key] for key in filesystem_keys if key in options}
    # An image has its own Python.
    interpreter = options.get("python", None if "image" in options else sys.executable)
    return {
        **{key: options[key] for key in ("backend", "image", "waive") if key in options},
        "filesystem": filesystem,
        "network": {"allow": options.get("allow_hosts", []), "secrets": options.get("secrets", {})},
        "packages": {key: options[key] for key in ("pip_index", "npm_registry") if key in options},
        "python": {
            **({"interpreter": interpreter} if interpreter else {}),
            "preload": options.get("preload", []),
            **({"warm": options["warm"]} if "warm" in options else {}),
        },
        "limits": {**sandbox_limits(options), "timeout": "none"},
        "gate": {"sources": ["*"]},
        "server": {"sandbox_ttl": _TEN_YEARS, "sandbox_idle": _TEN_YEARS, "shutdown_grace": "1ms"},
        "tenants": {"private": {"concurrent_runs": 1024, "pending_approvals": 1024, "snapshots": 1024}},
    }


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    # JSON's strings and lists of strings are TOML's too.
    return json.dumps(value, ensure_ascii=False)


def find_binary() -> str:
    if sys.platform != "linux":
        raise ServerUnavailableError(f"sandboxes need Linux, and this is {sys.platform}", _USE_A_SERVER)
    if named := os.environ.get("SHUTFAST_BIN"):
        return os.path.abspath(named)
    packages = Path(__file__).absolute().parents[1]
    # The binary that came with this package goes first: in PREFIX/bin, or beside it after `pip --target`.
    prefix = packages.parents[2] if packages.name.endswith("-packages") else packages
    folders = [str(prefix / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path()]
    # A relative folder could be a workspace, where a workload may have left a program of this name.
    trusted = [folder for folder in folders if os.path.isabs(folder)]
    if found := shutil.which("shutfast", path=os.pathsep.join(trusted)):
        return found
    remedy = f"install the package on Linux with its binary, set SHUTFAST_BIN, or {_USE_A_SERVER}"
    raise ServerUnavailableError("the shutfast binary was not found", remedy)
