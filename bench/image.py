"""A run in a stored image, beside `podman run` of the same image. Needs root, podman, runc and mmdebstrap."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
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
    # Podman would otherwise leave a mount in the folder.
    storage = ["--storage-driver=overlay", "--storage-opt=overlay.skip_mount_home=true"]
    return [program, *places, *storage, "--runtime=runc"]


@contextmanager
def own_cgroup() -> Iterator[str]:
    """A cgroup beneath ours for Podman to make, which is removed afterwards."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in lines}
    cgroup = f"{paths.get('memory', paths.get('', '')).rstrip('/')}/bench-{os.getpid()}"
    try:
        yield cgroup
    finally:
        for top in Path("/sys/fs/cgroup"), *Path("/sys/fs/cgroup").iterdir():
            for folder, _, _ in os.walk(f"{top}{cgroup}", topdown=False):
                Path(folder).rmdir()


def measure(rig: Rig) -> list[Figure]:
    podman = own_podman(rig.workspace)
    subprocess.run([REPOSITORY / "scripts/debian-image"], check=True)
    tar = str(REPOSITORY / "target/images/debian.tar")
    ENVIRONMENT["XDG_DATA_HOME"] = str(rig.workspace)
    for importer in [str(rig.binary), "image", "import"], [*podman, "import"]:
        subprocess.run([*importer, tar, NAME], env=ENVIRONMENT, check=True, capture_output=True)
    os.sync()  # Or write-back would compete with the runs.
    ours = [str(rig.binary), "run", "--backend=native", f"--image={NAME}", "--", "true"]
    with own_cgroup() as cgroup:
        theirs = [*podman, "run", "--rm", "--network=none", f"--cgroup-parent={cgroup}", NAME, "true"]
        spreads = interleave({"shutfast": ours, "podman run": theirs}, rig.rounds)
    ratio = spreads["podman run"].median / spreads["shutfast"].median
    return [Figure("podman run / shutfast", ratio, "x", spreads=spreads, at_least=20)]
