"""Starts `shutfast serve` on a free loopback port, and acts as its operator."""

import json
import signal
import sqlite3
import ssl
import subprocess
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

import pytest

from support.client import Client, Reply, Sandbox
from support.command import PATIENCE, REFUSED, Done, Shutfast
from support.files import Scratch, unique
from support.host import WAIT, descendants, status, wait_until
from support.needs import SYSTEM_PATH
from support.users import USERS, User

# For what cannot depend on who started the server.
one_user = pytest.mark.parametrize("user", USERS[-1:], ids=str)


class Server:
    """A state folder and a config file, served from `start` until `stop` or the end of a `with` block."""

    def __init__(self, shutfast: Shutfast, scratch: Scratch) -> None:
        self.shutfast = shutfast
        self.scratch = scratch
        self.state = scratch.path / "state"
        self.config = scratch.file("etc/shutfast.toml")
        self.log_file = scratch.path / "server.log"
        self.tls: ssl.SSLContext | None = None
        self.process: subprocess.Popen | None = None
        self.url = ""
        self._cleanup = ExitStack()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self.process:
                self.stop()
                # pytest shows this beside a failure.
                print(*self.log_file.read_text(errors="replace").splitlines()[-20:], sep="\n")

    def configure(self, config: str) -> None:
        self.config.write_text(textwrap.dedent(config))

    def words(self, *options: object, listen: str = "127.0.0.1:0") -> list[object]:
        return ["serve", "--state", self.state, "--config", self.config, "--listen", listen, *options]

    def start(self, config: str | None = None, *options: object) -> "Server":
        """Serves `config`, or the one last given. Each start has a new port and a new log."""
        if config is not None:
            self.configure(config)
        self.__dict__.pop("admin", None)
        with self.log_file.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = self._cleanup.enter_context(self.shutfast.spawn(*self.words(*options), **streams))

        def listening() -> list[dict]:
            assert self.process.poll() is None, f"the server exited: {self.log_file.read_text()}"
            return [line for line in self.log() if line.get("message") == "listening"]

        wait_until(listening, "the server listens")
        self.url = listening()[0]["url"]
        return self

    def refusal(self, *options: object, listen: str = "127.0.0.1:0") -> str:
        """What a server that must refuse to start said."""
        with self.shutfast.spawn(*self.words(*options, listen=listen)) as process:
            said = process.communicate(timeout=WAIT)[1].decode()
        assert process.returncode == REFUSED, said
        assert '"listening"' not in said
        return said

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def restart(self, config: str | None = None, number: int = signal.SIGTERM) -> None:
        self.stop(number)
        self.start(config)

    def reload(self, config: str) -> Reply:
        self.configure(config)
        return self.admin.post("/v1/config/reload")

    def log(self) -> list[dict]:
        whole_lines = self.log_file.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines if line.startswith("{")]

    def command(self, *words: object) -> Done:
        """An operator's command on this state folder."""
        return self.shutfast.call(*words, "--state", self.state)

    def client(self, tenant: str | None = None, *options: object) -> Client:
        """With a new token, by default of a new tenant."""
        tenant = tenant or unique("tenant")
        token = self.command("token", "create", "--tenant", tenant, *options).output.strip()
        return Client(self.url, token, tenant, self.tls)

    def again(self, client: Client) -> Client:
        """The same token, at the address that the server has now."""
        return Client(self.url, client.token, client.tenant, self.tls)

    @property
    def anonymous(self) -> Client:
        return Client(self.url, tls=self.tls)

    @cached_property
    def admin(self) -> Client:
        return self.client("operator", "--role", "admin")

    def audit(self, *options: object) -> list[dict]:
        lines = self.command("audit", "list", "--json", *options).output.splitlines()
        return [json.loads(line) for line in lines]

    def details(self, event: str, *options: object) -> list[dict]:
        return [entry["details"] for entry in self.audit("--event", event, *options)]

    def sql(self, script: str) -> None:
        """Changes the database behind the server's back."""
        with closing(sqlite3.connect(self.state / "shutfast.db", timeout=WAIT)) as database:
            database.executescript(script)

    def archive_snapshot(self, box: Sandbox) -> tuple[str, Path]:
        """Takes a snapshot as schema 1 kept them, and returns its id and archive."""
        snapshot = box.snapshot()["id"]
        self.sql(f"UPDATE snapshots SET files = NULL WHERE id = '{snapshot}'")
        archive = self.state / f"snapshots/{snapshot}.tar"
        archive.write_bytes(box.call("GET", "/archive").body)
        return snapshot, archive

    def first_processes(self) -> list[int]:
        """The host's id for process 1 of each sandbox."""
        ids = {pid: status(pid).get("NSpid", "").split() for pid in descendants(self.process.pid)}
        first = [pid for pid, nested in ids.items() if len(nested) > 1 and nested[-1] == "1"]
        return [pid for pid in first if status(pid).get("Name") == "shutfast-guest"]

    def children_named(self, name: str) -> list[int]:
        """Those of its own children, such as launchers and templates, whose name starts so."""
        own = [
            pid for pid in descendants(self.process.pid) if status(pid).get("PPid") == str(self.process.pid)
        ]
        return [pid for pid in own if status(pid).get("Name", "").startswith(name)]

    def holds(self, name: str) -> list[Path]:
        """Every file of this name in the state folder."""
        found = subprocess.run(["find", self.state, "-name", name], capture_output=True, text=True)
        return [Path(line) for line in found.stdout.splitlines()]


@contextmanager
def standing_server(binary: Path, user: User, public_folder: Path, config: str = "") -> Iterator[Server]:
    """A running server in a folder of its own, for fixtures that outlast a test."""
    scratch = Scratch(Scratch(public_folder, user).folder(unique("server")), user)
    env = {"PATH": SYSTEM_PATH, "HOME": str(scratch.folder("home")), "LANG": "C.UTF-8"}
    with Server(Shutfast(binary, user, cwd=scratch.path, env=env), scratch) as server:
        yield server.start(config)
