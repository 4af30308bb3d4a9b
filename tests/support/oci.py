"""Builds images in the OCI format, and looks at what the image store made of them."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from support.command import Shutfast
from support.files import Scratch
from support.needs import need_program

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MODIFIED = 1_700_000_000
_TYPES = "application/vnd.oci.image"

_DESCRIBE_MOUNT = """
import json, os, stat, subprocess, sys
place, *layers = sys.argv[1:]
os.chdir(os.path.dirname(layers[0]))
lower = ":".join([*map(os.path.basename, layers), place + "/empty"])
subprocess.run(["mount", "-t", "overlay", "-o", "userxattr,lowerdir=" + lower, "test", place], check=True)
os.chdir(place)
found = {}
for folder, folders, files in os.walk("."):
    for path in (os.path.join(folder, name)[2:] for name in folders + files):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode):
            found[path] = open(path).read()
        else:
            found[path] = "-> " + os.readlink(path) if os.path.islink(path) else stat.filemode(status.st_mode)
print(json.dumps(found))
"""

Entry = tuple[tarfile.TarInfo, bytes]


def entry(name: str, content: str | bytes = b"", **fields: object) -> Entry:
    """A regular file, unless `fields` say otherwise."""
    data = content.encode() if isinstance(content, str) else content
    header = tarfile.TarInfo(name)
    for key, value in ({"size": len(data), "mtime": MODIFIED} | fields).items():
        setattr(header, key, value)
    return header, data


def folder(name: str, mode: int = 0o755, **fields: object) -> Entry:
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name: str, target: object) -> Entry:
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name: str, target: object) -> Entry:
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar(*entries: Entry, form: int = tarfile.PAX_FORMAT) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=form) as writer:
        for header, data in entries:
            writer.addfile(header, io.BytesIO(data))
    return archive.getvalue()


@cache
def zstd(data: bytes) -> bytes:
    return subprocess.run([need_program("zstd")], input=data, capture_output=True, check=True).stdout


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass
class Layout:
    """The blobs of some images. `image` and `index` return a descriptor."""

    blobs: dict[str, bytes] = field(default_factory=dict)

    def add(self, kind: str, content: bytes | dict) -> dict:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.blobs[digest(data)] = data
        return {"mediaType": f"{_TYPES}.{kind}", "digest": digest(data), "size": len(data)}

    def read(self, descriptor: dict) -> dict:
        return json.loads(self.blobs[descriptor["digest"]])

    def image(
        self,
        *layers: bytes,
        architecture: str = ARCHITECTURE,
        diff_ids: list | None = None,
        env: list | None = None,
    ) -> dict:
        """The layers are compressed with gzip, with zstd and not at all, in turn."""
        forms = [("+gzip", lambda data: gzip.compress(data, mtime=0)), ("+zstd", zstd), ("", bytes)]
        packed = [
            self.add(f"layer.v1.tar{forms[index % 3][0]}", forms[index % 3][1](layer))
            for index, layer in enumerate(layers)
        ]
        system = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(layer) for layer in layers]}
        config = self.add("config.v1+json", system | {"rootfs": rootfs, "config": {"Env": env}})
        return self._document("manifest", config=config, layers=packed) | {"platform": system}

    def index(self, *manifests: dict) -> dict:
        return self._document("index", manifests=manifests)

    def _document(self, kind: str, **fields: object) -> dict:
        head = {"schemaVersion": 2, "mediaType": f"{_TYPES}.{kind}.v1+json"}
        return self.add(f"{kind}.v1+json", head | fields)

    def files(self, **tagged: dict) -> dict[str, bytes]:
        key = "org.opencontainers.image.ref.name"
        manifests = [top | {"annotations": {key: tag}} for tag, top in tagged.items()]
        return {f"blobs/{name.replace(':', '/')}": data for name, data in self.blobs.items()} | {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": manifests}).encode(),
        }

    def write(self, scratch: Scratch, name: str, **tagged: dict) -> Path:
        for path, data in self.files(**tagged).items():
            scratch.file(f"{name}/{path}", data)
        return scratch.path / name


def archive_of(files: dict[str, bytes]) -> bytes:
    return tar(*(entry(name, data) for name, data in files.items()))


def import_layers(shutfast: Shutfast, name: str, *layers: bytes, options: tuple = ()):
    layout = Layout()
    archive = archive_of(layout.files(latest=layout.image(*layers)))
    return shutfast.call("image", "import", "-", name, *options, stdin=archive)


def store_of(shutfast: Shutfast) -> Path:
    return Path(shutfast.env["HOME"], ".local/share/shutfast/images")


def store_contents(shutfast: Shutfast) -> set[Path]:
    """All but the store's own empty folders and its lock."""
    return set(store_of(shutfast).glob("*/**/*"))


def listed(shutfast: Shutfast, *options: object) -> dict[str | None, dict]:
    lines = shutfast.call("image", "list", "--json", *options).output.splitlines()
    return {image["reference"]: image for image in map(json.loads, lines)}


def record_of(shutfast: Shutfast, stored: str) -> Path:
    """`stored` is what a pull or an import printed, which ends with the image's id."""
    return next(store_of(shutfast).glob("catalogs/*/images/" + stored.strip()[-64:]))


def layers_of(shutfast: Shutfast, stored: str) -> list[Path]:
    """The topmost is first."""
    layers = json.loads(record_of(shutfast, stored).read_text())["layers"]
    return [store_of(shutfast) / "layers" / layer["name"] for layer in reversed(layers)]


def merged(shutfast: Shutfast, scratch: Scratch, stored: str) -> dict[str, str]:
    """What the kernel shows when it mounts the layers: each file's text, link's target or folder's mode."""
    place = scratch.folder("mount/empty").parent
    command = ["unshare", "-Urm", "python3", "-c", _DESCRIBE_MOUNT, place, *layers_of(shutfast, stored)]
    done = subprocess.run(command, env=shutfast.env, capture_output=True, **shutfast.user.credentials)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
