"""The engines and the cluster that scripts/engines starts."""

import os
import subprocess
from pathlib import Path

from support.command import PATIENCE, Shutfast
from support.files import Scratch
from support.needs import SYSTEM_PATH, need

IMAGE = "localhost/sandbox:test"
# It holds shutfast's binary and nothing else.
BARE_IMAGE = "localhost/shutfast:test"
# Each name that a test may ask for: its back end, and what more to say.
ENGINES = {
    "docker": ("docker", ()),
    "podman": ("podman", ()),
    "gvisor": ("docker", ("--runtime", "runsc")),
    "kubernetes": ("kubernetes", ()),
}


def rig() -> Path:
    need(os.environ.get("SHUTFAST_RIG"), "the engines that scripts/engines starts")
    return Path(os.environ["SHUTFAST_RIG"])


def beside_engines(shutfast: Shutfast) -> Shutfast:
    return shutfast.with_env(PATH=f"{rig()}/bin:{SYSTEM_PATH}", KUBECONFIG=rig() / "cluster/config")


def config_for(name: str, pool: int = 0) -> str:
    backend, options = ENGINES[name]
    config = f'backend = "{backend}"\nimage = "{IMAGE}"\npull = false\n'
    config += f'runtime = "{options[1]}"\n' if options else ""
    return config + f'kubernetes = {{ guest_image = "{BARE_IMAGE}", pool = {pool} }}\n'


def on_engine(shutfast: Shutfast, scratch: Scratch, name: str) -> Shutfast:
    config = Scratch(scratch.path.parent, scratch.owner).file(f"{scratch.path.name}.toml", config_for(name))
    return beside_engines(shutfast).with_options("--config", config)


def engine(*words: object, **options: object) -> str:
    """What one of the rig's commands, which must succeed, prints."""
    rig()
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done
    return done.stdout.strip()


def boxes(name: str) -> list[str]:
    """The containers or pods that there are."""
    if name == "kubernetes":
        return engine("kubectl", "get", "pods", "--output=name").split()
    return engine(ENGINES[name][0], "ps", "--all", "--quiet").split()
