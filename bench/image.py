"""A run in a stored image, beside `podman run` of the same image. Needs root, podman, runc and mmdebstrap."""

import os
import shutil
import subprocess
from pathlib import Path

from bench.errors import BenchError
from bench.figures import Figure
from bench.rig import Rig
from bench.spawn import ENVIRONMENT
from bench.timing import interleave

REPOSITORY = Path(__file__).resolve().parents[1]
NAME = "localhost/debian:bench"
# Podman's default ulimits can be above the machine's own.
PODMAN_CONFIG = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
cgroups = "disabled"
[network]
network_config_dir = "{folder}/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{folder}/tmp"
"""


def own_podman(folder: Path) -> list[str]:
    """The start of a command that keeps everything in `folder`."""
    program = shutil.which("podman")
    if program is None or os.geteuid() != 0:
        raise BenchError("this needs podman, and root")
    config = folder / "containers.conf"
    config.write_text(PODMAN_CONFIG.format(folder=folder))
    ENVIRONMENT["CONTAINERS_CONF"] = str(config)
    places = [f"--root={folder}/storage", f"--runroot={folder}/run"]
    return [program, *places, "--storage-driver=overlay", "--runtime=runc"]


def measure(rig: Rig) -> list[Figure]:
    podman = own_podman(rig.workspace)
    subprocess.run([REPOSITORY / "scripts/debian-image"], check=True)
    tar = str(REPOSITORY / "target/images/debian.tar")
    ENVIRONMENT["XDG_DATA_HOME"] = str(rig.workspace)
    for importer in [str(rig.binary), "image", "import"], [*podman, "import"]:
        subprocess.run([*importer, tar, NAME], env=ENVIRONMENT, check=True, capture_output=True)
    os.sync()  # Or write-back would compete with the runs.
    commands = {
        "shutfast": [str(rig.binary), "run", "--backend=native", f"--image={NAME}", "--", "true"],
        "podman run": [*podman, "run", "--rm", "--network=none", NAME, "true"],
    }
    spreads = interleave(commands, rig.rounds)
    ratio = spreads["podman run"].median / spreads["shutfast"].median
    return [Figure("podman run / shutfast", ratio, "x", spreads=spreads, at_least=20)]
