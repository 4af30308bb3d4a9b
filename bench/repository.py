"""What a large project adds to a launch, which must look for secrets and planted files at every depth."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from bench.errors import BenchError
from bench.figures import Figure
from bench.rig import Rig
from bench.timing import interleave

FILES = 100_000
# The cost follows the count of folders, not of files.
FOLDER_COUNTS = (100, 1_000, 10_000)


def measure(rig: Rig) -> list[Figure]:
    empty = rig.workspace / "empty"
    empty.mkdir()
    projects = {count: make_project(rig.workspace / f"project-{count}", count) for count in FOLDER_COUNTS}
    os.sync()  # Or write-back would compete with the runs.
    figures = []
    for count, project in projects.items():
        places = {"repository": project, "empty folder": empty}
        commands = {
            name: replace(rig, workspace=path).shutfast(["/bin/true"]) for name, path in places.items()
        }
        spreads = interleave(commands, rig.rounds)
        ratio = spreads["repository"].median / spreads["empty folder"].median
        figures.append(Figure(f"in {count:,} folders / empty", ratio, "x", 1.3, spreads))
    return figures


def make_project(top: Path, folder_count: int) -> Path:
    """A git repository whose files are spread evenly over a tree with ten branches at each level."""
    folders = [top]
    for number in range(1, folder_count):
        folders.append(folders[(number - 1) // 10] / f"folder-{number}")
    for folder in folders:
        folder.mkdir()
        for number in range(FILES // folder_count):
            (folder / f"file-{number}.py").touch()
    git = shutil.which("git")
    if git is None:
        raise BenchError("git is not on PATH; install it")
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    for words in (["init"], ["add", "."], ["commit", "--message", "files"], ["repack", "-ad"]):
        command = [git, *identity, *words]
        subprocess.run(
            command, cwd=top, env={}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True
        )
    return top
