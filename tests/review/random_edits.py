"""Makes seeded random edits in the working folder: `random_edits.py SEED COUNT`.

Its choices depend only on the seed and on the tree, so two equal trees get the same edits.
No link is followed.
"""

import os
import random
import shutil
import stat
import sys

NAMES = [
    b"a",
    b"b",
    b"c",
    b"d.txt",
    b"with space",
    b"new\nline",
    b"\xff\xfe",
    b"-x",
    b"\x1b[2J",
    b"q\"\\'",
    b"L" * 200,
]
chance = random.Random(int(sys.argv[1]))


def listing(folder=b"."):
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        mode = os.lstat(path).st_mode
        yield path, mode
        if stat.S_ISDIR(mode):
            yield from listing(path)


def pick(is_wanted=lambda mode: True):
    return chance.choice([path for path, mode in listing() if is_wanted(mode)] or [None])


def free_name():
    """A name in some folder. Whatever had it is removed, so kinds change too."""
    folder = pick(stat.S_ISDIR) if chance.random() < 0.7 else None
    path = os.path.join(folder or b".", chance.choice(NAMES))
    remove(path)
    return path


def remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def write():
    with open(free_name(), "wb") as file:
        file.write(chance.choice([b"", b"text\n", b"one\r\ntwo", chance.randbytes(300)]))


def sparse():
    with open(free_name(), "wb") as file:
        file.seek(chance.randrange(200_000))
        file.write(b"island")
        file.truncate(chance.randrange(300_000))


def append():
    if path := pick(stat.S_ISREG):
        with open(path, "ab") as file:
            file.write(b"more %d\n" % chance.randrange(100))


def overwrite_and_keep_the_time():
    if path := pick(stat.S_ISREG):
        before = os.stat(path)
        with open(path, "r+b") as file:
            file.write(chance.randbytes(1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def touch():
    if path := pick(stat.S_ISREG):
        os.utime(path)


def make_folder():
    os.mkdir(free_name())


def make_link():
    os.symlink(chance.choice([*NAMES, b"..", b"/no/such/place"]), free_name())


def make_hard_link():
    target = free_name()
    if source := pick(stat.S_ISREG):
        os.link(source, target)


def make_fifo():
    os.mkfifo(free_name())


def change_mode():
    if path := pick(stat.S_ISREG):
        os.chmod(path, chance.choice([0o600, 0o644, 0o755, 0o666]))


def change_folders_mode():
    if path := pick(stat.S_ISDIR):
        os.chmod(path, chance.choice([0o700, 0o755, 0o777]))


def rename(is_wanted=lambda mode: True):
    target = free_name()
    source = pick(is_wanted)
    if source and not target.startswith(source + b"/"):
        os.rename(source, target)


def rename_folder():
    rename(stat.S_ISDIR)


def delete():
    if path := pick():
        remove(path)


EDITS = [write, write, write, make_folder, make_folder, make_folder, sparse, append, append, touch, make_link]
EDITS += [overwrite_and_keep_the_time, make_hard_link, make_fifo, change_mode, change_folders_mode]
EDITS += [rename, rename_folder, delete]
for _ in range(int(sys.argv[2])):
    chance.choice(EDITS)()
