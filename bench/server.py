"""A private `shutfast serve` for one benchmark."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.client import PATIENCE_SECONDS, Client
from bench.errors import BenchError
from bench.rig import Rig
from bench.spawn import ENVIRONMENT

# A benchmark may call faster than the default quota allows.
TENANT = "tenants.bench.requests_per_second = 1000000\ntenants.bench.sandboxes = 4096"


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    token: str
    neighbour_token: str

    def connect(self) -> closing[Client]:
        """The server closes a connection that is left idle, so make one for each stretch of calls."""
        return closing(Client(self.port, self.token))


@contextmanager
def serve(rig: Rig, config: str = "") -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir=rig.workspace) as name:
        state, config_file, log = (Path(name, part) for part in ("state", "config.toml", "log"))
        config_file.write_text(f"{config}\n{TENANT}")
        tokens = [create_token(rig, state, tenant) for tenant in ("bench", "neighbour")]
        command = [str(rig.binary), "serve", "--state", str(state), "--config", str(config_file)]
        command += ["--listen", "127.0.0.1:0"]
        with log.open("wb") as sink, subprocess.Popen(command, env=ENVIRONMENT, stderr=sink) as process:
            try:
                yield Server(process.pid, port_of(process, log), *tokens)
            finally:
                process.terminate()
                try:
                    process.wait(PATIENCE_SECONDS)
                finally:
                    process.kill()


def create_token(rig: Rig, state: Path, tenant: str) -> str:
    create = [str(rig.binary), "token", "create", "--state", str(state), "--tenant", tenant]
    created = subprocess.run(create, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if created.returncode != 0:
        raise BenchError(f"could not make a token: {created.stderr}")
    return created.stdout.strip()


def port_of(process: subprocess.Popen[bytes], log: Path) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in log.read_text().split("\n")[:-1]:
            if line.startswith("{") and (entry := json.loads(line)).get("message") == "listening":
                return int(entry["url"].rpartition(":")[2])
        time.sleep(0.01)
    raise BenchError(f"the server did not start: {log.read_text()}")


def open_sandbox(client: Client) -> str:
    """Returns its route."""
    created = client.post("/v1/sandboxes", {})
    if created["enforcement"]["isolation"] != "full":
        raise BenchError(f"isolation is {created['enforcement']['isolation']}, not full")
    return f"/v1/sandboxes/{created['id']}"


def timed_run(client: Client, sandbox: str, fields: dict[str, Any]) -> Callable[[], float]:
    """Each call makes the run, and gives the milliseconds from its first byte sent to its last received."""
    request = [client.request(f"{sandbox}/runs", fields)]

    def run() -> float:
        start = time.perf_counter()
        answer = b"".join(client.exchange(request))
        elapsed = time.perf_counter() - start
        result = json.loads(answer)
        if (result["outcome"], result["exit_code"]) != ("exited", 0) or result.get("state_lost"):
            raise BenchError(f"a run went wrong: {result}")
        return elapsed * 1000

    return run
