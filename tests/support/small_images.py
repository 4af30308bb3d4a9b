"""Images that hold only the host's shell and a mark, and a registry on loopback that needs no login."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support import web
from support.command import Shutfast
from support.oci import Layout, entry, import_layers, tar
from support.registry import Answer, answering

SHOW_MARK = "read mark < /mark; echo $mark"


@cache
def _shell() -> list:
    needed = subprocess.check_output(["ldd", "/bin/sh"], text=True)
    paths = ["/bin/sh", *re.findall(r"(/\S+) \(", needed)]
    return [entry(path[1:], Path(path).read_bytes(), mode=0o755) for path in paths]


def marked_layer(mark: str) -> bytes:
    return tar(*_shell(), entry("mark", f"{mark}\n", mode=0o644))


def store_marked(shutfast: Shutfast, name: str, mark: str) -> None:
    assert import_layers(shutfast, name, marked_layer(mark)).output


@dataclass(frozen=True)
class OpenRegistry:
    host: str
    seen: list[web.Seen]


@contextmanager
def open_registry(mark: str, before_answer: Callable[[], object] = lambda: None) -> Iterator[OpenRegistry]:
    """Every name there is the same image."""
    layout = Layout()
    manifest = layout.image(marked_layer(mark))

    def answer(request: web.Seen) -> Answer:
        before_answer()
        wanted = manifest["digest"] if "/manifests/" in request.path else request.path.rpartition("/")[2]
        return Answer(200, body=layout.blobs.get(wanted, b"{}"))

    with answering(answer) as site:
        yield OpenRegistry(f"127.0.0.1:{site.server_port}", site.seen)
