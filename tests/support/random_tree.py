"""For a sandbox: `random_tree.py SEED COUNT` edits the working folder, and then describes it as JSON."""

import contextlib
import hashlib
import json
import os
import random
import shutil
import stat
import sys

# Few names, so that a name is often used again for something of another kind.
NAMES = ["a", "b", "c", "é", "two words"]


def paths():
    found = []
    for folder, folders, files in os.walk("."):
        found += [os.path.join(folder, name) for name in folders + files]
    return sorted(found)


def remove(path):
    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.unlink(path)


def edit(chance):
    kinds = {path: stat.S_IFMT(os.lstat(path).st_mode) for path in paths()}
    folders = [".", *(path for path in kinds if kinds[path] == stat.S_IFDIR)]
    files = [path for path in kinds if kinds[path] == stat.S_IFREG]
    new = os.path.join(chance.choice(folders), chance.choice(NAMES))

    def free():
        if new in kinds:
            remove(new)
        return new

    def write():
        with open(free(), "wb") as file:
            file.write(chance.randbytes(chance.choice([0, 10, 9000])))

    def overwrite_in_secret():
        path = chance.choice(files)
        before = os.stat(path)
        with open(path, "r+b") as file:
            file.write(chance.randbytes(min(5, before.st_size)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def make_sparse():
        with open(free(), "wb") as file:
            file.seek(1 << 19)
            file.write(b"island")
            file.truncate(1 << 20)

    def make_folder():
        os.mkdir(free())

    # An edit that does not fit the tree, such as a move of a folder into itself, is passed over.
    with contextlib.suppress(IndexError, FileNotFoundError, IsADirectoryError, NotADirectoryError):
        chance.choice(
            [
                *[write, make_folder] * 3,
                overwrite_in_secret,
                make_sparse,
                lambda: remove(chance.choice(list(kinds))),
                lambda: move(chance.choice(folders[1:]), new),
                lambda: move(chance.choice(folders[1:]), new),
                lambda: move(chance.choice(files), new),
                lambda: link(chance.choice(files), free()),
                lambda: os.symlink(chance.choice(["/etc", "../a", "nowhere"]), free()),
                lambda: os.mkfifo(free()),
                lambda: os.chmod(chance.choice(files + folders), chance.choice([0o700, 0o755, 0o771])),
                lambda: os.utime(chance.choice(list(kinds)), ns=(0, 10**18 + 123), follow_symlinks=False),
                lambda: set_attribute(chance.choice(files + folders), chance.randbytes(4)),
                lambda: forget_attributes(chance.choice(files + folders)),
            ]
        )()


def link(old, new):
    os.link(old, new)
    # An overlay can give two numbers to a file that it has copied up, which `describe` would misread.
    if os.stat(old).st_ino != os.stat(new).st_ino:
        os.unlink(new)


def move(old, new):
    if not os.path.lexists(new) and not new.startswith(old + "/"):
        os.rename(old, new)


def has_attributes():
    """The `landlock` back end gives its workloads none."""
    try:
        os.listxattr(".")
    except OSError:
        return False
    return True


def set_attribute(path, value):
    if has_attributes():
        os.setxattr(path, "user.note", value)


def forget_attributes(path):
    for name in os.listxattr(path) if has_attributes() else []:
        os.removexattr(path, name)


def describe():
    tree = {}
    first_names = {}
    for path in [".", *paths()]:
        found = os.lstat(path)
        entry = tree[path] = {"mode": oct(found.st_mode), "time": found.st_mtime_ns}
        if stat.S_ISLNK(found.st_mode):
            entry["target"] = os.readlink(path)
        elif has_attributes():
            entry |= {name: os.getxattr(path, name).hex() for name in os.listxattr(path)}
        if stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                entry["content"] = hashlib.sha256(file.read()).hexdigest()
            entry["is_sparse"] = found.st_blocks * 512 < found.st_size // 2
            entry["first_name"] = first_names.setdefault(found.st_ino, path)
    # Under `landlock`, root's server sets this each time that it lends the folder.
    del tree["."]["mode"]
    return tree


if __name__ == "__main__":
    chance = random.Random(sys.argv[1])
    for _ in range(int(sys.argv[2])):
        edit(chance)
    print(json.dumps(describe()))
