"""An image that has only a shell, and takes no time to import."""

import json
import re
import subprocess
from pathlib import Path

from support.oci import ARCHITECTURE, archive_of, digest, entry, tar


def _shell_files():
    """The host's `sh` with its libraries, and no other program."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", "/bin/sh"], text=True))
    return [entry(path[1:], Path(path).read_bytes(), mode=0o755) for path in ["/bin/sh", *libraries]]


def small_image(shutfast, *entries, **settings):
    """shutfast, in an image of a shell and these entries."""
    layer = tar(*_shell_files(), *entries)
    rootfs = {"type": "layers", "diff_ids": [digest(layer)]}
    config = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, "config": settings}
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"]}]
    files = {"manifest.json": json.dumps(manifest), "config.json": json.dumps(config), "layer.tar": layer}
    assert shutfast.call("image", "import", "-", "small", stdin=archive_of(files)).output
    return shutfast.with_options("--backend", "native", "--image", "small")
