"""How long a whole run takes, beside bubblewrap and beside no sandbox."""

import os
import tarfile

from bench.figures import Figure
from bench.rig import DATA_PYTHON, Rig
from bench.timing import interleave

FOLDERS = 300
FILES_PER_FOLDER = 100


def true(rig: Rig) -> list[Figure]:
    return cold_start(rig, ["/bin/true"], at_most=0.7)


def true_under_landlock(rig: Rig) -> list[Figure]:
    return [compare(rig, ["/bin/true"], baseline="bubblewrap", at_most=0.5)]


def unpack(rig: Rig) -> list[Figure]:
    """A worst case for the warden, which sets the times and mode of every file."""
    rig.workspace.chmod(0o777)  # When root measures, the three commands run as different users.
    with tarfile.open(rig.workspace / "files.tar", "w") as archive:
        for index in range(2000):
            archive.addfile(tarfile.TarInfo(f"file-{index}"))
    return [compare(rig, ["/usr/bin/tar", "xpf", "files.tar"], baseline="unsandboxed", at_most=None)]


def forks(rig: Rig) -> list[Figure]:
    script = "for n in $(seq 200); do /bin/true; done"
    return [compare(rig, ["/bin/sh", "-c", script], baseline="unsandboxed", at_most=None)]


def python(rig: Rig) -> list[Figure]:
    return cold_start(rig, ["/usr/bin/python3", "-c", "pass"], at_most=0.9)


def find(rig: Rig, at_most: float = 1.15) -> list[Figure]:
    for index in range(FOLDERS):
        folder = rig.workspace / f"folder-{index}"
        folder.mkdir()
        for file in range(FILES_PER_FOLDER):
            (folder / f"file-{file}").touch()
    os.sync()  # Or write-back would compete with the runs.
    return [compare(rig, ["/usr/bin/find", ".", "-type", "f"], baseline="unsandboxed", at_most=at_most)]


def find_under_landlock(rig: Rig) -> list[Figure]:
    return find(rig, at_most=1.5)


def pandas(rig: Rig) -> list[Figure]:
    """The import names about 2,700 files by their paths, and the tracer looks at each."""
    workload = [DATA_PYTHON, "-c", "import pandas"]
    spreads = interleave({"shutfast": rig.shutfast(workload), "unsandboxed": workload}, rig.rounds)
    ratio = spreads["shutfast"].median / spreads["unsandboxed"].median
    return [Figure("shutfast / unsandboxed", ratio, "x", 1.25, spreads)]


def cold_start(rig: Rig, workload: list[str], at_most: float) -> list[Figure]:
    commands = {
        "no grant": [str(rig.binary), "run", "--", *workload],
        "workspace": rig.shutfast(workload),
        "bubblewrap": rig.bubblewrap(workload),
    }
    spreads = interleave(commands, rig.rounds)
    baseline = spreads.pop("bubblewrap")
    return [
        Figure(
            f"{name} / bubblewrap",
            own.median / baseline.median,
            "x",
            at_most,
            {name: own, "bubblewrap": baseline},
        )
        for name, own in spreads.items()
    ]


def compare(rig: Rig, workload: list[str], baseline: str, at_most: float | None) -> Figure:
    commands = {
        "shutfast": rig.shutfast(workload),
        "bubblewrap": rig.bubblewrap(workload),
        "unsandboxed": workload,
    }
    spreads = interleave(commands, rig.rounds)
    ratio = spreads["shutfast"].median / spreads[baseline].median
    return Figure(f"shutfast / {baseline}", ratio, "x", at_most, spreads)
