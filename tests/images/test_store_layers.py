"""What a layer unpacks to, as the kernel's overlayfs shows it, and the layers that are refused."""

import os
import random
import subprocess
import tarfile

import pytest

from support.command import REFUSED
from support.files import fingerprint
from support.hosts import limited
from support.oci import (
    MODIFIED,
    entry,
    folder,
    hard_link,
    import_layers,
    layers_of,
    merged,
    store_contents,
    store_of,
    symlink,
    tar,
)

FOLDER = "drwxr-xr-x"
BASE = tar(folder("a", 0o750), entry("a/one", "1"), entry("a/b/two", "2"), entry("top", "t"))
KEPT = {"a": "drwxr-x---", "a/one": "1", "a/b": FOLDER, "a/b/two": "2", "top": "t"}
ONLY_TOP = {"a": "drwxr-x---", "top": "t"}
LONG = "n" * 200 + "\né"

UPPER_LAYERS = {
    "whiteouts": (
        [entry("a/.wh.b"), entry(".wh.top"), entry("new/.wh.nothing")],
        {"a": KEPT["a"], "a/one": "1", "new": FOLDER},
    ),
    "opaque": ([entry("a/.wh..wh..opq"), entry("a/new", "n")], ONLY_TOP | {"a/new": "n"}),
    "opaque, marked last": (
        [entry("a/.wh.one"), entry("a/b/new", "n"), entry("a/.wh..wh..opq")],
        ONLY_TOP | {"a/b": FOLDER, "a/b/new": "n"},
    ),
    "opaque root": ([entry("a/new", "n"), entry(".wh..wh..opq")], {"a": KEPT["a"], "a/new": "n"}),
    "removed and made again": (
        [entry(".wh.a"), folder("a"), entry("top", "u"), entry(".wh.top")],
        {"a": FOLDER, "top": "u"},
    ),
    "kinds change": ([entry("a", "file"), folder("top")], {"a": "file", "top": FOLDER}),
    "the last entry wins": ([entry("a/new"), entry("a"), folder("a")], {"a": FOLDER, "top": "t"}),
    "implicit parents": ([entry("./a/b/c/new", "n")], KEPT | {"a/b/c": FOLDER, "a/b/c/new": "n"}),
    "a leading slash": ([folder("/"), entry("/ko-app", "k")], KEPT | {"ko-app": "k"}),
    "read-only folders": (
        [folder(".", 0o555), folder("r", 0o555), entry("r/f", "f", mode=0)],
        KEPT | {"r": "dr-xr-xr-x", "r/f": "f"},
    ),
    "devices": (
        [entry("top", type=tarfile.CHRTYPE, devmajor=1, devminor=3), entry("pipe", type=tarfile.FIFOTYPE)],
        {name: found for name, found in KEPT.items() if name != "top"} | {"pipe": "prw-r--r--"},
    ),
    "long names": ([entry(LONG, "l"), symlink("link", LONG)], KEPT | {LONG: "l", "link": f"-> {LONG}"}),
}


@pytest.mark.parametrize("case", UPPER_LAYERS)
def test_a_layer_changes_those_beneath_it_as_the_format_says(shutfast, scratch, case):
    entries, expected = UPPER_LAYERS[case]
    assert merged(shutfast, scratch, import_layers(shutfast, "image", BASE, tar(*entries)).output) == expected
    assert shutfast.call("image", "remove", "image").status == 0
    assert list((store_of(shutfast) / "layers").iterdir()) == []


def test_an_entry_beneath_a_link_goes_where_the_link_leads_in_the_image(shutfast, scratch):
    links = tar(
        symlink("relative", "a/b"),
        symlink("a/absolute", "/a/b/.."),
        symlink(LONG, "a"),
        form=tarfile.GNU_FORMAT,
    )
    upper = tar(entry("relative/new", "n"), entry("a/absolute/.wh.one"), entry("a/absolute/also", "a"))
    found = merged(shutfast, scratch, import_layers(shutfast, "image", BASE, links, upper).output)
    assert (found["relative"], found[LONG], found["a/b/new"], found["a/also"]) == ("-> a/b", "-> a", "n", "a")
    assert "a/one" not in found


def test_hard_links_share_a_file_even_with_a_lower_layer(shutfast, scratch):
    upper = tar(entry("own", "o"), hard_link("own2", "./own"), hard_link("lower2", "a/b/two"))
    stored = import_layers(shutfast, "image", BASE, upper).output
    assert merged(shutfast, scratch, stored) == KEPT | {"own": "o", "own2": "o", "lower2": "2"}
    top, base = layers_of(shutfast, stored)
    assert (top / "own").samefile(top / "own2")
    assert (top / "lower2").samefile(top / "a/b/two")
    assert (base / "a/b/two").stat().st_nlink == 1


def test_random_layers_give_the_tree_that_applying_them_in_turn_gives(shutfast, scratch):
    def without(tree: dict, path: str, itself: bool = True) -> dict:
        return {
            name: found
            for name, found in tree.items()
            if not (name.startswith(f"{path}/") or (itself and name == path))
        }

    chance, tree, layers = random.Random(19), {}, []
    for number in range(12):
        entries = []
        # A layer's whiteouts act on the lower layers alone, so the model takes them first.
        for action in sorted(chance.choices("0123", [1, 1, 4, 6], k=14)):
            parent = chance.choice(["", *(f"{name}/" for name, found in tree.items() if found == FOLDER)])
            name = chance.choice("abcd")
            path = parent + name
            if action == "0":
                entries.append(entry(f"{parent}.wh.{name}"))
                tree = without(tree, path)
            elif action == "1" and tree.get(path) == FOLDER:
                entries.append(entry(f"{path}/.wh..wh..opq"))
                tree = without(tree, path, itself=False)
            elif action == "2":
                entries.append(folder(path))
                tree[path] = FOLDER
            elif action == "3" and parent:
                entries.append(entry(path, str(number)))
                tree = without(tree, path) | {path: str(number)}
        layers.append(tar(*entries))
    assert len(tree) > 10
    assert merged(shutfast, scratch, import_layers(shutfast, "image", *layers).output) == tree


def test_a_file_keeps_its_time_and_plain_attributes_and_no_privilege(shutfast):
    attributes = {"user.note": "a\nb", "user.overlay.opaque": "y", "user.overlay.redirect": "/x"}
    attributes |= {"security.capability": "\1\0\0\2" + "\x7f" * 16, "trusted.overlay.opaque": "y"}
    headers = {f"SCHILY.xattr.{name}": value for name, value in attributes.items()}
    fields = {"uid": 1234, "pax_headers": headers | {"mtime": f"{MODIFIED}.25"}}
    layer = tar(folder("d", 0o3777, **fields), entry("d/f", mode=0o6755, **fields), symlink("d/l", "f"))
    (top,) = layers_of(shutfast, import_layers(shutfast, "image", layer).output)
    for name, mode in ("d", 0o1777), ("d/f", 0o755):
        found = (top / name).stat()
        assert (found.st_mode & 0o7777, found.st_uid, found.st_mtime) == (
            mode,
            shutfast.user.uid,
            MODIFIED + 0.25,
        )
        assert {key: os.getxattr(top / name, key) for key in os.listxattr(top / name)} == {
            "user.note": b"a\nb"
        }
    assert (top / "d/l").lstat().st_mtime == MODIFIED


@pytest.mark.parametrize("form", ["--format=gnu", "--format=pax", "--format=pax --sparse-version=0.1"])
def test_a_sparse_file_stays_sparse(shutfast, scratch, form):
    source = scratch.file("source/holes")
    with source.open("r+b") as file:
        for number in range(60):
            os.pwrite(file.fileno(), b"part %d" % number, number << 18)
        file.truncate(16 << 20)
    scratch.file("source/after", "after")
    subprocess.run(
        ["tar", "-cSf", "../root.tar", *form.split(), "holes", "after"], cwd=source.parent, check=True
    )
    (top,) = layers_of(shutfast, shutfast.call("image", "import", "root.tar", "image").output)
    assert (top / "holes").read_bytes() == source.read_bytes()
    assert (top / "holes").stat().st_blocks * 512 < 2 << 20
    assert (top / "after").read_text() == "after"


ESCAPES = {
    "dots": lambda outside: [entry(f"{'../' * 12}{outside}/new")],
    "dots in the middle": lambda outside: [entry("a/../../new")],
    "an absolute link": lambda outside: [symlink("out", outside), entry("out/new")],
    "a relative link": lambda outside: [symlink("out", f"{'../' * 12}{outside}"), entry("out/canary")],
    "a lower layer's link": lambda outside: [entry("planted/.wh.canary")],
    "a hard link": lambda outside: [hard_link("copy", f"{outside}/canary")],
    "a hard link with dots": lambda outside: [hard_link("copy", f"{'../' * 12}{outside}/canary")],
    "a hard link through a link": lambda outside: [hard_link("copy", "planted/canary")],
    "a whiteout of the parent": lambda outside: [entry(".wh...")],
    "a link as the root": lambda outside: [symlink(".", outside), entry("new")],
    "a loop": lambda outside: [symlink("loop", "loop"), entry("loop/new")],
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_layer_that_names_a_path_outside_its_root_is_refused_with_nothing_changed(
    shutfast, scratch, escape
):
    outside = scratch.canary().path.parent
    lower = tar(symlink("planted", outside))
    assert import_layers(shutfast, "image", lower).status == 0
    before = fingerprint(outside), store_contents(shutfast)
    done = import_layers(shutfast, "image", lower, BASE, tar(entry("first"), *ESCAPES[escape](outside)))
    assert done.status == REFUSED, done
    assert "layer 3 was refused: at `" in done.stderr
    assert "could not be written" not in done.stderr
    assert (fingerprint(outside), store_contents(shutfast)) == before


def test_a_file_replaces_a_link_and_is_not_written_through_it(shutfast, scratch):
    canary = scratch.canary()
    layer = tar(
        symlink("f", canary.path), entry("f", "new"), symlink("d", canary.path.parent), folder("d", 0o700)
    )
    before = fingerprint(canary.path.parent)
    assert merged(shutfast, scratch, import_layers(shutfast, "image", layer).output) == {
        "f": "new",
        "d": "drwx------",
    }
    assert fingerprint(canary.path.parent) == before


def sparse(size: int):
    return entry("holes", pax_headers={"GNU.sparse.size": str(size), "GNU.sparse.map": "0,0"})


LIMITS = {
    "limit of 1M": (
        ("--max-size", "1M"),
        lambda past: [tar(entry("a", bytes(1 << 19))), tar(entry("b", bytes((1 << 19) + past)))],
    ),
    "limit of 64G": ((), lambda past: [tar(sparse((64 << 30) + past))]),
    "limit of 9 files": (
        ("--max-files", 9),
        lambda past: [tar(entry("a/b/c")), tar(entry("d/" * (5 + past) + "f"))],
    ),
    "limit of 128 levels": ((), lambda past: [tar(entry("d/" * (127 + past) + "f"))]),
    "the limit is 128": ((), lambda past: [BASE] * (128 + past)),
    "headers are over the limit": (
        (),
        lambda past: [tar(entry("f", pax_headers={"comment": "c" * (1 << 19 + past)}))],
    ),
    "limit of 1K": (("--max-size", "1K", "--max-files", 9), lambda past: [BASE + bytes(past << 22)]),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_an_image_past_a_limit_is_refused_with_nothing_changed(shutfast, limit):
    options, layers = LIMITS[limit]
    done = import_layers(shutfast, "image", *layers(1), options=options)
    assert (done.status, limit in done.stderr) == (REFUSED, True), done
    assert store_contents(shutfast) == set()
    assert import_layers(shutfast, "image", *layers(0), options=options).output


def test_layers_are_unpacked_where_no_user_namespace_can_be_made(shutfast, scratch):
    upper = tar(
        folder("a", 0o555), entry("a/.wh.b"), entry("a/new", "n", mode=0o444), hard_link("again", "top")
    )
    stored = import_layers(shutfast.under(limited), "image", BASE, upper).output
    assert merged(shutfast, scratch, stored) == {
        "a": "dr-xr-xr-x",
        "a/one": "1",
        "a/new": "n",
        "top": "t",
        "again": "t",
    }
