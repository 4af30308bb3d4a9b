"""Importing images from files, and listing, removing and collecting them."""

import fcntl
import gzip
import json
import lzma
import subprocess

import pytest

from support import oci
from support.command import REFUSED
from support.needs import need_program
from support.oci import Layout, entry, import_layers, listed, merged, store_contents, store_of, tar

ROOT = tar(entry("etc/release", "one"))
UPPER = tar(entry("etc/release", "two"), entry("added", "new"))
BOTH = {"etc": "drwxr-xr-x", "etc/release": "two", "added": "new"}
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x03\x00\x00\x00abc"


def refused(done) -> str:
    assert done.status == REFUSED, done
    return done.stderr


@pytest.mark.parametrize(
    "compress",
    [
        bytes,
        lambda data: gzip.compress(data[:700]) + gzip.compress(data[700:]),
        lambda data: SKIPPABLE_FRAME + oci.zstd(data[:700]) + SKIPPABLE_FRAME + oci.zstd(data[700:]),
    ],
    ids=["plain", "gzip members", "zstd frames"],
)
def test_a_root_tar_is_one_image_however_it_arrives(shutfast, scratch, compress):
    stored = shutfast.call("image", "import", scratch.file("root", compress(ROOT)), "file").output
    piped = shutfast.call("image", "import", "-", "piped", stdin=ROOT).output
    assert stored.split()[-1] == piped.split()[-1]
    assert merged(shutfast, scratch, stored) == {"etc": "drwxr-xr-x", "etc/release": "one"}


@pytest.mark.parametrize("form", ["folder", "oci-archive", "docker-archive", "docker 25"])
def test_a_saved_image_keeps_its_layers_and_its_id(shutfast, scratch, form):
    layout = Layout()
    image = layout.image(ROOT, UPPER) if form != "docker-archive" else layout.image(ROOT)
    manifest = layout.read(image)
    saved = layout.write(scratch, "layout", v1=image)
    if form == "docker 25":
        config, *layers = (
            f"blobs/{blob['digest'].replace(':', '/')}" for blob in [manifest["config"], *manifest["layers"]]
        )
        own = json.dumps([{"Config": config, "RepoTags": None, "Layers": layers}]).encode()
        saved = scratch.file(
            "saved.tar.gz", gzip.compress(oci.archive_of(layout.files(v1=image) | {"manifest.json": own}))
        )
    elif form != "folder":
        copy = [
            need_program("skopeo"),
            "--insecure-policy",
            "copy",
            f"oci:{saved}",
            f"{form}:saved.tar:tool:v1",
        ]
        subprocess.run(copy, cwd=scratch.path, check=True, capture_output=True)
        saved = scratch.own(scratch.path / "saved.tar")
    stored = shutfast.call("image", "import", saved, "mine").output
    assert stored == f"mine:latest is {manifest['config']['digest']}\n"
    assert merged(shutfast, scratch, stored)["etc/release"] == ("one" if form == "docker-archive" else "two")


def test_the_old_docker_save_links_a_layer_that_is_used_twice(shutfast, scratch):
    layout = Layout()
    config = layout.read(layout.image(UPPER, ROOT, UPPER))["config"]["digest"]
    saved = [{"Config": f"{config[7:]}.json", "Layers": [f"{name}/layer.tar" for name in "abc"]}]
    archive = tar(
        oci.symlink("c/layer.tar", "../a/layer.tar"),
        entry("a/layer.tar", UPPER),
        entry("b/layer.tar", ROOT),
        entry(saved[0]["Config"], layout.blobs[config]),
        entry("manifest.json", json.dumps(saved)),
    )
    assert (
        merged(shutfast, scratch, shutfast.call("image", "import", "-", "old", stdin=archive).output) == BOTH
    )


def test_one_of_several_images_is_chosen_by_its_tag(shutfast, scratch):
    layout = Layout()
    saved = layout.write(scratch, "layout", one=layout.image(ROOT), two=layout.image(ROOT, UPPER))
    assert "one, two" in refused(shutfast.call("image", "import", saved, "mine"))
    assert merged(shutfast, scratch, shutfast.call("image", "import", saved, "mine:two").output) == BOTH


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"FROM debian\n" * 99, "not a tar archive"),
        (ROOT[:514], "middle of a file"),
        (ROOT[:1024], "cut short"),
        (gzip.compress(ROOT)[:-3], "cannot be imported"),
        (lzma.compress(ROOT), "`xz -dc`"),
    ],
    ids=["empty", "text", "cut in a file", "cut between files", "cut gzip", "xz"],
)
def test_a_file_that_is_no_whole_image_is_refused(shutfast, content, cause):
    assert cause in refused(shutfast.call("image", "import", "-", "bad", stdin=content))
    assert store_contents(shutfast) == set()


def test_a_layout_cannot_name_a_file_outside_its_folder(shutfast, scratch):
    layout = Layout()
    image = layout.image(ROOT)
    saved = layout.write(scratch, "layout", v1=image)
    blob = saved / "blobs" / layout.read(image)["layers"][0]["digest"].replace(":", "/")
    outside = blob.rename(scratch.path / "outside")
    blob.symlink_to(outside)
    refused(shutfast.call("image", "import", saved, "mine"))
    outside.replace(blob)
    assert shutfast.call("image", "import", saved, "mine").status == 0


def test_names_are_read_as_docker_reads_them(shutfast):
    for name in (
        "tool",
        "index.docker.io/library/tool:latest",
        "ada/tool:V1",
        "localhost/a__b",
        "Reg.test:5000/a/b",
    ):
        assert import_layers(shutfast, name, ROOT).status == 0
    assert list(listed(shutfast)) == [
        "docker.io/ada/tool:V1",
        "docker.io/library/tool:latest",
        "localhost/a__b:latest",
        "reg.test:5000/a/b:latest",
    ]
    table = [line.split()[0] for line in shutfast.call("image", "list").output.splitlines()]
    assert table[:3] == ["NAME", "ada/tool:V1", "tool:latest"]
    for name in "Tool", "a/../b", "a:", "a b", "", "https://reg.test/a", "a" * 64, "a@sha256:1", "z" * 600:
        assert "is not an image's name" in refused(import_layers(shutfast, name, ROOT))


def test_looking_at_an_absent_store_makes_nothing(shutfast, scratch):
    assert listed(shutfast) == {}
    assert "has no image" in refused(shutfast.call("image", "remove", "tool"))
    assert shutfast.call("image", "collect").status == 0
    assert list((scratch.path / "home").iterdir()) == []


def test_the_store_is_private_to_its_user(shutfast, scratch):
    shutfast = shutfast.with_env(XDG_DATA_HOME=scratch.folder("data"))
    assert import_layers(shutfast, "tool", ROOT).status == 0
    store = scratch.path / "data/shutfast/images"
    assert store.stat().st_mode & 0o777 == 0o700
    store.chmod(0o750)
    assert "not private" in refused(shutfast.call("image", "list"))


def test_a_shared_layer_is_stored_once_and_goes_with_its_last_image(shutfast):
    def count() -> int:
        return len(list((store_of(shutfast) / "layers").iterdir()))

    assert import_layers(shutfast, "base", ROOT).status == 0
    assert "layer 1 of 2" in (done := import_layers(shutfast, "more", ROOT, UPPER)).stderr
    assert (count(), done.stderr.count("already stored")) == (2, 1)
    assert shutfast.call("image", "remove", "base").output == "base is removed\n"
    assert count() == 2
    short_id = shutfast.call("image", "list").output.splitlines()[1].split()[1]
    assert shutfast.call("image", "remove", short_id).status == 0
    assert (count(), listed(shutfast)) == (0, {})


def test_an_image_in_use_outlasts_its_name(shutfast, scratch):
    stored = import_layers(shutfast, "tool", ROOT, UPPER).output
    with oci.record_of(shutfast, stored).open() as lease:
        fcntl.flock(lease, fcntl.LOCK_SH)
        assert "kept for a running sandbox" in shutfast.call("image", "remove", "tool").output
        assert list(listed(shutfast)) == [None]
        assert merged(shutfast, scratch, stored) == BOTH
    assert shutfast.call("image", "collect").output == "images removed: 1; layers removed: 2\n"


def test_a_pinned_image_goes_only_by_force(shutfast, scratch):
    stored = import_layers(shutfast, "tool", ROOT).output
    pin = {
        "holder": "snapshot-1",
        "image": str(oci.record_of(shutfast, stored).relative_to(store_of(shutfast))),
    }
    scratch.file(store_of(shutfast) / "pins" / oci.digest(b"snapshot-1")[7:], json.dumps(pin))
    assert "kept for snapshot-1" in shutfast.call("image", "remove", "tool").output
    assert listed(shutfast)[None]["pinned_by"] == ["snapshot-1"]
    assert shutfast.call("image", "remove", "--force", stored.split()[-1]).status == 0
    assert listed(shutfast) == {}


def test_a_name_that_moves_frees_its_old_image(shutfast):
    assert import_layers(shutfast, "tool", ROOT).status == 0
    stored = import_layers(shutfast, "tool", UPPER).output
    assert list((store_of(shutfast) / "layers").iterdir()) == oci.layers_of(shutfast, stored)


def test_a_damaged_record_stops_no_other_image_and_is_mended_by_an_import(shutfast, scratch):
    stored = import_layers(shutfast, "damaged", ROOT, UPPER).output
    oci.record_of(shutfast, stored).write_text("{")
    assert import_layers(shutfast, "other", UPPER).status == 0
    assert list(listed(shutfast)) == ["docker.io/library/other:latest"]
    assert merged(shutfast, scratch, import_layers(shutfast, "damaged", ROOT, UPPER).output) == BOTH


def test_an_images_variables_have_a_limit(shutfast):
    def store(env):
        layout = Layout()
        archive = oci.archive_of(layout.files(latest=layout.image(ROOT, env=env)))
        return shutfast.call("image", "import", "-", "image", stdin=archive)

    for env in ["A=" + "b" * (256 << 10)], ["A="] * 20_000:
        assert "limit of 256K" in refused(store(env))
    assert store_contents(shutfast) == set()
    assert store(["A=" + "b" * (100 << 10)]).output
