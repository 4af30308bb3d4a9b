"""Builds the binary to be measured."""

import json
import subprocess
from pathlib import Path

from bench.errors import BenchError

REPOSITORY = Path(__file__).resolve().parent.parent


def build_release() -> Path:
    """Asks cargo where the binary is, since its configuration can move the target folder."""
    command = ["cargo", "build", "--release", "--locked", "--package", "shutfast"]
    command.append("--message-format=json-render-diagnostics")
    try:
        build = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"the build failed (--binary skips it): {error}") from error
    for message in map(json.loads, build.stdout.splitlines()):
        if message.get("executable") and message["target"]["name"] == "shutfast":
            return Path(message["executable"])
    raise BenchError("cargo built no binary named shutfast")
