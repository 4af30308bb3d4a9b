"""Real programs give the same results inside the sandbox as outside it, with no flags.

With SHUTFAST_TEST_HEAVY set, this also runs tables/heavy.toml, whose programs CI does not install.
"""

import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from programs.outside import run_outside
from programs.table import INPUTS, TABLES, Program, load
from support.command import notes
from support.environments import environment
from support.files import Scratch, link_or_copy
from support.hosts import is_filtered
from support.needs import SYSTEM_PATH, need, need_program
from support.users import CURRENT

PROGRAMS = [
    program
    for table in sorted(TABLES.glob("*.toml"))
    if table.stem != "heavy" or os.environ.get("SHUTFAST_TEST_HEAVY")
    for program in load(table)
]


@cache
def public_rust(public_folder: Path) -> Path:
    """The `bin` folder of the toolchain that built shutfast, where every user can run it."""
    rustc = need_program("rustc", os.environ["PATH"])
    sysroot = Path(subprocess.check_output([rustc, "--print", "sysroot"], text=True).strip())
    if sysroot.is_relative_to("/usr"):
        return sysroot / "bin"
    for part in "bin", "lib":
        shutil.copytree(sysroot / part, public_folder / "rust" / part, copy_function=link_or_copy)
    return public_folder / "rust/bin"


def fresh_workspace(program: Program, scratch: Scratch) -> Path:
    """All runs work at the same path, since compilers write it into their output."""
    workspace = scratch.path / "ws"
    if workspace.exists():
        shutil.rmtree(workspace)
    scratch.own_tree(shutil.copytree(INPUTS, workspace))
    scratch.folder("ws/out")
    for name, text in program.files.items():
        scratch.file(workspace / name, text)
    return workspace


def written_files(workspace: Path) -> dict[str, tuple[str, str]]:
    """The mode and the digest of each file in `out/`."""
    return {
        str(path.relative_to(workspace)): (
            oct(path.stat().st_mode),
            hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in (workspace / "out").rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_a_program_gives_the_same_results_inside_and_outside(program, box, backend, scratch, public_folder):
    if backend == "landlock" and program.needs_namespaces:
        pytest.skip(f"landlock: {program.needs_namespaces}")
    path = f"{public_rust(public_folder)}:{SYSTEM_PATH}" if "cargo" in program.needs else SYSTEM_PATH
    for name in program.needs:
        need_program(name, path)
    need(CURRENT.is_root or not program.names_users, "root")
    if program.python:
        python = environment("programs", public_folder)
        command = [str(python), "-c", program.python]
    else:
        command = ["bash", "-euo", "pipefail", "-c", program.bash]

    workspace = fresh_workspace(program, scratch)
    outside = run_outside(command, workspace, scratch, path)
    if outside.status != 0 and is_filtered():
        pytest.skip("the container itself denies it")
    assert outside.status == 0, f"it fails with no sandbox: {outside!r}"
    assert program.prints in outside.stdout
    files_outside = written_files(workspace)

    box = box.with_env(PATH=path).with_options("--workspace", workspace)
    if program.flags:
        fresh_workspace(program, scratch)
        assert " ".join(program.flags) in notes(box.result("--", *command))
    fresh_workspace(program, scratch)
    inside = box.result(*program.flags, "--", *command)
    assert inside["exit_code"] == 0, "\n".join([inside["stdout"], inside["stderr"][-3000:], *inside["notes"]])
    assert inside["stdout"] == outside.stdout
    if not program.logs:
        assert inside["stderr"] == outside.stderr
    assert written_files(workspace) == files_outside
    assert inside["notes"] == []
