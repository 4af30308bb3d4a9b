"""The blocking client."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, Literal

from shutfast._errors import (
    InvalidRequestError,
    NotFoundError,
    ServerUnavailableError,
    ShutfastError,
    TooLargeError,
)
from shutfast._host_paths import open_on_host
from shutfast._options import Options, RunOptions, StrPath, checked, wrong_type
from shutfast._renewal import Renewal
from shutfast._results import Enforcement, FileEntry, Result, known_fields
from shutfast._runs import execute, submit
from shutfast._server import Server
from shutfast._threads import uninterrupted

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from shutfast._http import Reply

# How long a sandbox that nobody closed may hold up the garbage collector, or the program's exit.
_PARTING_SECONDS = 5
_DOWNLOAD_LIMIT = 256 << 20


class OneShotOptions(Options, RunOptions, total=False):
    pass


def run(code: str | None = None, **options: Unpack[OneShotOptions]) -> Result:
    """Runs `code`, a `command` or a `message` in a fresh sandbox. Takes `Options` and `RunOptions`."""
    given = checked(options, OneShotOptions.__optional_keys__)
    return execute(Server(given), None, code, given)


class Sandbox:
    """A sandbox that keeps files, processes and Python variables between runs.

    It starts at its first use, and may be shared between threads. Paths are relative to /workspace, or
    absolute as the sandbox sees them.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = checked(options)
        self._lock = threading.Lock()
        self._started: tuple[Server, dict[str, Any]] | None = None
        self._closed = False
        self._renewal = Renewal()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Proves the sandbox now, so that a refusal comes before the first run."""
        self._ready()

    def close(self) -> None:
        """Ends its processes and removes its files. Host folders that it was given are kept."""
        with self._lock:
            started, self._started, self._closed = self._started, None, True
        if started:
            self._when_dropped.detach()
            self._renewal.stop()
            with uninterrupted(), suppress(NotFoundError, ServerUnavailableError):
                started[0].endpoint.call("DELETE", f"/v1/sandboxes/{started[1]['id']}")

    @property
    def id(self) -> str:
        return str(self._ready()[1]["id"])

    @property
    def enforcement(self) -> Enforcement:
        """What was proved when it started. Each result has its own report."""
        report: Enforcement = self._ready()[1]["enforcement"]
        return report

    def extend(self, ttl: float | str | None = None) -> str:
        """Makes it last for `ttl` from now, or for as long as the server allows. Returns its `expires_at`.

        An open sandbox is extended automatically, until a `ttl` is given here.
        """
        request = {} if ttl is None else {"ttl": str(checked({"ttl": ttl}, ["ttl"])["ttl"])}
        extended = self._server.endpoint.call("POST", f"/v1/sandboxes/{self.id}/extend", request)
        if ttl is not None:
            self._renewal.stop()
        return str(extended["expires_at"])

    def run(self, code: str | None = None, **how: Unpack[RunOptions]) -> Result:
        """Runs `code`, a `command` or a `message`, and waits for its end."""
        given = checked(how, RunOptions.__optional_keys__)
        return execute(self._server, self.id, code, given)

    def install(self, *packages: str, manager: str = "pip", timeout: float | str | None = None) -> Result:
        """Installs with `pip` or `npm`, from the configured index, for as long as the sandbox lasts."""
        server = self._server
        request: dict[str, Any] = {"packages": packages, "manager": manager, **server.timeout(timeout)}
        if gate := self._options.get("gate"):
            request["extra_gate"] = gate
        return submit(server, f"/v1/sandboxes/{self.id}/packages", request, {})

    def read_file(self, path: StrPath) -> bytes:
        """Raises `TooLargeError` past `download_limit`."""
        with self._files("GET", "files", path) as reply:
            return b"".join(self._capped(reply, path))

    def write_file(self, path: StrPath, content: str | bytes, *, mode: int | None = None) -> None:
        """Replaces the file in one step, making its folders. Text is written as UTF-8."""
        if not isinstance(content, str | bytes | bytearray | memoryview):
            raise wrong_type("content", content, "text or bytes")
        self._put(path, content.encode() if isinstance(content, str) else bytes(content), mode)

    def upload(self, local: StrPath, path: StrPath) -> None:
        """Copies a file in, with its mode, and without holding it in memory."""
        with self._open_local(local, "rb") as file:
            self._put(path, file, os.fstat(file.fileno()).st_mode & 0o777)

    def download(self, path: StrPath, local: StrPath) -> None:
        """Copies a file out, without holding it in memory. Raises `TooLargeError` past `download_limit`."""
        # First, so that a refusal leaves the local file alone.
        self._check_size(path, self._file_call("GET", "files/stat", path)["size"])
        with self._files("GET", "files", path) as reply, self._open_local(local, "wb") as file:
            file.writelines(self._capped(reply, path))

    def list_files(self, path: StrPath = ".") -> list[FileEntry]:
        with self._files("GET", "files/list", path) as reply:
            return [FileEntry(**known_fields(FileEntry, entry)) for entry in reply.json()["entries"]]

    def delete_file(self, path: StrPath, *, recursive: bool = False) -> None:
        """A folder that is not empty needs `recursive`."""
        self._file_call("DELETE", "files", path, recursive=str(bool(recursive)).lower())

    def _open_local(self, path: StrPath, mode: Literal["rb", "wb"]) -> IO[bytes]:
        return open_on_host(os.fspath(path), mode, self.enforcement["grants"]["write"])

    def _capped(self, reply: Reply, path: StrPath) -> Iterator[bytes]:
        """A sparse file costs the sandbox nothing, so its `disk` is no bound on what comes out."""
        size = 0
        for block in reply.blocks():
            size += len(block)
            self._check_size(path, size)
            yield block

    def _check_size(self, path: StrPath, size: int) -> None:
        most = self._options.get("download_limit", _DOWNLOAD_LIMIT)
        if size > most:
            raise TooLargeError(f"{os.fspath(path)} is larger than {most} bytes", "raise `download_limit`")

    def _put(self, path: StrPath, content: bytes | IO[bytes], mode: int | None) -> None:
        self._file_call("PUT", "files", path, content, **({} if mode is None else {"mode": f"{mode:o}"}))

    def _file_call(
        self, method: str, route: str, path: StrPath, body: bytes | IO[bytes] | None = None, **query: str
    ) -> Any:
        with self._files(method, route, path, body, **query) as reply:
            return reply.json()

    @contextmanager
    def _files(
        self, method: str, route: str, path: StrPath, body: bytes | IO[bytes] | None = None, **query: str
    ) -> Iterator[Reply]:
        if not isinstance(path, str | os.PathLike):
            raise wrong_type("path", path, "text or a path")
        target = f"/v1/sandboxes/{self.id}/{route}"
        with self._server.endpoint.open(method, target, body, path=os.fspath(path), **query) as reply:
            yield reply

    @property
    def _server(self) -> Server:
        return self._ready()[0]

    @property
    def _limits(self) -> dict[str, Any]:
        return dict(self._ready()[1]["limits"])

    def _ready(self) -> tuple[Server, dict[str, Any]]:
        with self._lock:
            if self._closed:
                raise InvalidRequestError("this sandbox is closed", "make a new one")
            if self._started is None:
                server = Server(self._options)
                # Hanging up now would leave a sandbox whose id nobody knows.
                with uninterrupted():
                    made = server.endpoint.call("POST", "/v1/sandboxes", server.new_sandbox())
                self._when_dropped = weakref.finalize(
                    self, _discard, server, made["id"], os.getpid(), self._renewal
                )
                # A private server takes its sandboxes with it.
                self._when_dropped.atexit = server.private is None
                # A server that was made from options has no lifetime to run out.
                if not server.is_operator:
                    self._renewal.start(server.endpoint, made)
                self._started = server, made
            return self._started


def _discard(server: Server, sandbox: str, owner: int, renewal: Renewal) -> None:
    if os.getpid() == owner:
        renewal.stop()
        with uninterrupted(), suppress(ShutfastError):
            server.endpoint.impatient(_PARTING_SECONDS).call("DELETE", f"/v1/sandboxes/{sandbox}")
