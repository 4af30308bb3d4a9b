"""Each engine, beside its own commands. Run under scripts/engines."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.figures import Figure
from bench.rig import IMAGE, Rig
from bench.server import open_sandbox, serve, timed_run
from bench.spawn import ENVIRONMENT
from bench.timing import alternate, interleave, milliseconds

OWN = "bench-own"


def program(rig: Rig) -> str:
    folder = f"{os.environ['SHUTFAST_RIG']}/bin"
    return f"{folder}/{'kubectl' if rig.backend == 'kubernetes' else rig.backend}"


def own_run(rig: Rig, *options: str) -> list[str]:
    if rig.backend == "kubernetes":
        return [
            program(rig),
            "run",
            OWN,
            "--namespace=default",
            "--quiet",
            "--restart=Never",
            *options,
            f"--image={IMAGE}",
            "--",
        ]
    runtime = [f"--runtime={rig.runtime}"] if rig.runtime else []
    return [program(rig), "run", f"--name={OWN}", "--network=none", *runtime, *options, IMAGE]


@contextmanager
def own_box(rig: Rig) -> Iterator[list[str]]:
    """Gives the start of the command that runs something in it."""

    def call(*words: str) -> None:
        subprocess.run(words, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)

    if rig.backend == "kubernetes":
        pod = ["--namespace=default", f"pod/{OWN}"]
        call(*own_run(rig), "sleep", "600")
        call(program(rig), "wait", "--for=condition=Ready", *pod)
        inside, remove = ["exec", *pod, "--"], ["delete", "--now", *pod]
    else:
        call(*own_run(rig, "--detach", "--stop-timeout=0"), "sleep", "600")
        inside, remove = ["exec", OWN], ["rm", "--force", OWN]
    try:
        yield [program(rig), *inside]
    finally:
        call(program(rig), *remove)


def measure(rig: Rig) -> list[Figure]:
    attached = ["--attach"] if rig.backend == "kubernetes" else []
    commands = {"shutfast": rig.shutfast(["true"]), "run --rm": [*own_run(rig, "--rm", *attached), "true"]}
    cold = interleave(commands, rig.rounds)
    with (
        own_box(rig) as inside,
        serve(rig, rig.engine_config()) as server,
        server.connect() as client,
        Path(os.devnull).open("wb") as sink,
    ):
        timers = {
            "shutfast": timed_run(client, open_sandbox(client), {"command": ["true"]}),
            "exec": lambda: milliseconds([*inside, "true"], sink.fileno()),
        }
        warm = alternate(timers, 2 * rig.rounds)
    return [
        Figure("one-shot / run --rm", cold["shutfast"].median / cold["run --rm"].median, "x", 1.2, cold),
        Figure("in an open sandbox / exec", warm["shutfast"].median / warm["exec"].median, "x", 0.1, warm),
    ]
