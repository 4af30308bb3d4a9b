"""Images that have only a shell and take no time to import, and a registry on loopback that serves one."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import web
from support.command import Shutfast
from support.oci import ARCHITECTURE, Layout, archive_of, digest, entry, import_layers, tar
from support.registry import Answer, answering

SHOW_MARK = "read mark < /mark; echo $mark"


def program_files(program: str) -> list:
    """One of the host's programs, with its libraries."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", program], text=True))
    return [entry(path[1:], Path(path).read_bytes(), mode=0o755) for path in [program, *libraries]]


def small_image(shutfast, *entries, **settings):
    """shutfast, in an image of a shell and these entries."""
    layer = tar(*program_files("/bin/sh"), *entries)
    rootfs = {"type": "layers", "diff_ids": [digest(layer)]}
    config = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, "config": settings}
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"]}]
    files = {"manifest.json": json.dumps(manifest), "config.json": json.dumps(config), "layer.tar": layer}
    assert shutfast.call("image", "import", "-", "localhost/small", stdin=archive_of(files)).output
    return shutfast.with_options("--backend", "native", "--image", "localhost/small")


def marked_layer(mark: str, *programs: str) -> bytes:
    files = {each[0].name: each for program in ("/bin/sh", *programs) for each in program_files(program)}
    return tar(*files.values(), entry("mark", f"{mark}\n", mode=0o644))


def store_marked(shutfast: Shutfast, name: str, mark: str) -> None:
    assert import_layers(shutfast, name, marked_layer(mark)).output


@dataclass(frozen=True)
class OpenRegistry:
    host: str
    seen: list[web.Seen]


@contextmanager
def open_registry(
    mark: str, before_answer: Callable[[], object] = lambda: None, programs: Sequence[str] = ()
) -> Iterator[OpenRegistry]:
    """Every name there is the same image."""
    layout = Layout()
    manifest = layout.image(marked_layer(mark, *programs))

    def answer(request: web.Seen) -> Answer:
        before_answer()
        wanted = manifest["digest"] if "/manifests/" in request.path else request.path.rpartition("/")[2]
        return Answer(200, body=layout.blobs.get(wanted, b"{}"))

    with answering(answer) as site:
        yield OpenRegistry(f"127.0.0.1:{site.server_port}", site.seen)
