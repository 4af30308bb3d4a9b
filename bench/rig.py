"""The command lines under comparison."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.spawn import ENVIRONMENT

SYSTEM_FOLDERS = ("/usr", "/etc", "/bin", "/lib", "/lib64", "/sbin")
# The one that scripts/test makes, with pandas and the client's dependencies.
DATA_PYTHON = str(Path(__file__).resolve().parents[1].joinpath("target/venv").resolve() / "bin/python")
ENGINES = ("docker", "podman", "kubernetes")
IMAGE = "localhost/sandbox:test"


@dataclass(frozen=True)
class Rig:
    """A benchmark runs with `workspace`, empty and its own, as its working folder."""

    binary: Path
    workspace: Path
    rounds: int
    backend: str
    runtime: str = ""

    def engine_config(self) -> str:
        cluster = 'kubernetes = { guest_image = "localhost/shutfast:test", pool = 0 }'
        return f'backend = "{self.backend}"\nimage = "{IMAGE}"\nruntime = "{self.runtime}"\n{cluster}\n'

    def shutfast(self, workload: Sequence[str], options: Sequence[str] = ()) -> list[str]:
        place = ["--backend", self.backend, "--workspace", str(self.workspace)]
        if self.backend in ENGINES:
            config = self.workspace / "engine.toml"
            config.write_text(self.engine_config())
            place = ["--config", str(config)]
        return [str(self.binary), "run", *options, *place, "--", *workload]

    def bubblewrap(self, workload: Sequence[str]) -> list[str]:
        """The baseline. It sets no seccomp filter, Landlock rule or limit."""
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise BenchError("bwrap is not on PATH; install bubblewrap")
        command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        for folder in SYSTEM_FOLDERS:
            if Path(folder).exists():  # arm64 has no /lib64.
                command += ["--ro-bind", folder, folder]
        command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        command += ["--bind", str(self.workspace), "/workspace", "--chdir", "/workspace"]
        return [*command, *workload]

    def result_of(self, workload: Sequence[str], options: Sequence[str] = ()) -> dict[str, Any]:
        """The `--json` result of one run, whatever its exit status."""
        command = self.shutfast(workload, ["--json", *options])
        run = subprocess.run(
            command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        try:
            result: dict[str, Any] = json.loads(run.stdout)
        except ValueError as error:
            said = run.stderr.decode(errors="replace")
            raise BenchError(f"shutfast exited with {run.returncode} and no JSON: {said}") from error
        if "error" in result:
            raise BenchError(f"shutfast refused: {result['error']}")
        return result
