"""The first page and the guides work as written, for each user.

A page is followed from top to bottom in one shell, which starts in an empty folder:

- An `sh` block is run, and must succeed.
- A `text` block is all that the `sh` block before it prints. `...` stands for any text within a line, or for
  any number of lines when it is alone on one.
- A `python` or `toml` block is saved under the name in its first line.
- A `console` block installs shutfast, which tests/adapters/test_install.py covers.
"""

import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from manual.pages import DOCS, blocks, name_of
from support.command import PATIENCE
from support.environments import environment, public_checkout
from support.files import Scratch
from support.hosts import offline
from support.listeners import reserved_port
from support.needs import SYSTEM_PATH, need_program

GUIDES = [DOCS / "README.md", *sorted(DOCS.glob("guides/*.md"))]
DOCUMENTED_ADDRESS = "127.0.0.1:7878"
END_OF_STEP = "=== end of step ==="


@dataclass
class Step:
    commands: str
    expected: str | None = None


def steps_of(guide: Path) -> list[Step]:
    steps = []
    for block in blocks(guide):
        if block.language == "sh":
            steps.append(Step(block.text))
        elif block.language == "text":
            steps[-1].expected = block.text
        elif block.language in ("python", "toml"):
            name = block.text.splitlines()[0].removeprefix("# ")
            steps.append(Step(f"printf %s {shlex.quote(block.text)} > {shlex.quote(name)}\n"))
        else:
            assert block.language == "console", f"this block would not be tried: {block}"
    return steps


def matches(expected: str, output: str) -> bool:
    pattern = ""
    for line in expected.splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*"
        else:
            pattern += ".*".join(re.escape(part) for part in line.split("...")) + r"\n"
    ends_with_a_newline = output.removesuffix("\n") + "\n"
    return re.fullmatch(pattern, ends_with_a_newline) is not None


def stand_in_engines(scratch: Scratch) -> Path:
    """A folder of container engines that only fail, so that `doctor` calls none of the host's."""
    for name in "docker", "podman", "nerdctl":
        scratch.file(f"engines/{name}", "#!/bin/sh\nexit 1\n", mode=0o755)
    return scratch.path / "engines"


def run_in_one_shell(
    steps: list[Step], scratch: Scratch, env: dict[str, str], port: int, under=None
) -> list[str]:
    """What each step printed, on both streams."""
    script = "".join(f"{step.commands}echo {END_OF_STEP}\n" for step in steps)
    script = script.replace(DOCUMENTED_ADDRESS, f"127.0.0.1:{port}")
    transcript = scratch.path / "transcript"
    with transcript.open("wb") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=scratch.folder("empty"),
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=under,
            **scratch.owner.credentials,
        )
    try:
        status = shell.wait(PATIENCE * len(steps))
    finally:
        # A guide that fails midway can leave its server running. One that succeeds leaves no process.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    *outputs, unfinished = transcript.read_text().split(f"{END_OF_STEP}\n")
    assert status == 0, f"{steps[len(outputs)].commands}failed with:\n{unfinished}"
    return outputs


@pytest.mark.parametrize("guide", GUIDES, ids=name_of)
def test_a_guide_works_as_written(guide, scratch, binary, venv_python, public_folder):
    need_program("git")
    need_program("curl")
    python, under = venv_python, None
    if guide.stem == "from-e2b":
        python, under = environment("e2b", public_folder), offline
    env = {
        "PATH": f"{stand_in_engines(scratch)}:{binary.parent}:{python.parent}:{SYSTEM_PATH}",
        "HOME": str(scratch.folder("home")),
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(public_checkout(public_folder) / "python"),
        "SHUTFAST_BIN": str(binary),
    }
    steps = steps_of(guide)
    assert any(step.expected for step in steps)
    with reserved_port() as port:
        outputs = run_in_one_shell(steps, scratch, env, port, under)
    for step, output in zip(steps, outputs, strict=True):
        if step.expected is not None:
            assert matches(step.expected, output), f"{step.commands}printed:\n{output}"


def test_output_that_differs_from_a_guide_is_noticed():
    assert matches("a\n...\nid ...!\n", "a\nb\nc\nid 7!")
    assert not matches("a\n", "a\nb\n")
    assert not matches("a...c\n", "a\nc\n")
