"""A made-up host: a root with this machine's /usr, in which real package managers install a test's files."""

import ctypes
import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.hosts import enter_user_namespace
from support.needs import SYSTEM_PATH, need_program
from support.syscalls import NAMESPACES

_libc = ctypes.CDLL(None, use_errno=True)
_BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1000, 0x4000, 0x4_0000, 2
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}[platform.machine()]
_SHARED_WITH_THIS_MACHINE = ["usr", "dev", "proc", "sys", "tmp"]

Files = dict[str, str | bytes]


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _bind(source: str | Path, target: Path) -> None:
    flags = ctypes.c_ulong(_BIND | _RECURSIVE)
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, flags, None))


def _run(program: str, *words: object, cwd: Path) -> None:
    env = {"PATH": f"{SYSTEM_PATH}:/usr/sbin:/sbin", "HOME": str(cwd)}
    argv = [need_program(program), *map(str, words)]
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _write(top: Path, path: str, contents: str | bytes) -> Path:
    file = top / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    file.chmod(0o755 if "/bin/" in path else 0o644)
    return file


@dataclass(frozen=True)
class MadeUpHost:
    root: Path

    @staticmethod
    def make(root: Path) -> "MadeUpHost":
        for name in [*_SHARED_WITH_THIS_MACHINE, "etc", "run", "var/tmp"]:
            (root / name).mkdir(parents=True)
        (root / "var/tmp").chmod(0o1777)
        for name in "bin", "sbin", "lib", "lib64":
            (root / name).symlink_to(f"usr/{name}")
        return MadeUpHost(root)

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def write(self, files: Files) -> None:
        for path, contents in files.items():
            _write(self.root, path, contents)

    def link(self, links: dict[str, str]) -> None:
        for path, target in links.items():
            self.path(path).parent.mkdir(parents=True, exist_ok=True)
            self.path(path).unlink(missing_ok=True)
            self.path(path).symlink_to(target)

    def copies(self) -> list[Path]:
        """The copies of /etc that shutfast keeps."""
        return sorted(self.root.glob("var/tmp/shutfast-*/system/*"))

    def enter(self) -> None:
        """For `Shutfast.under`. Only the calling process and what it starts get this root."""
        folder = os.getcwd()
        if os.geteuid() != 0:
            enter_user_namespace()
        _check(_libc.unshare(NAMESPACES["mount"]))
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None))
        _bind(self.root, self.root)
        for name in _SHARED_WITH_THIS_MACHINE:
            _bind(f"/{name}", self.root / name)
        os.chdir(self.root)
        _check(_libc.syscall(ctypes.c_long(_PIVOT_ROOT), b".", b"."))
        _check(_libc.umount2(b".", _DETACH))
        os.chdir(folder)

    def install(self, manager: str, name: str, files: Files) -> None:
        """Builds a package of these files, and installs it with dpkg, rpm or pacman. This needs root."""
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder, "tree")
            for path, contents in files.items():
                _write(tree, path, contents)
            installer = {"dpkg": self._dpkg, "rpm": self._rpm, "pacman": self._pacman}[manager]
            installer(name, tree, list(files))

    def _dpkg(self, name: str, tree: Path, paths: list[str]) -> None:
        fields = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n"
        _write(tree, "DEBIAN/control", fields)
        _write(tree, "DEBIAN/conffiles", "".join(f"{path}\n" for path in paths if path.startswith("/etc/")))
        _run("dpkg-deb", "--build", "-Znone", tree, "package.deb", cwd=tree.parent)
        self.path("/var/lib/dpkg").mkdir(parents=True, exist_ok=True)
        _run("dpkg", f"--root={self.root}", "--log=log", "--install", "package.deb", cwd=tree.parent)

    def _rpm(self, name: str, tree: Path, paths: list[str]) -> None:
        fields = f"Name: {name}\nVersion: 1\nRelease: 1\nSummary: test\nLicense: MIT\n"
        fields += "BuildArch: noarch\nAutoReqProv: no\n"
        listed = "".join(f'{"%config " * path.startswith("/etc/")}"{path}"\n' for path in paths)
        spec = _write(tree.parent, "package.spec", f"{fields}%description\ntest\n%files\n{listed}")
        _run("rpmbuild", "-bb", "--buildroot", tree, spec, cwd=tree.parent)
        (package,) = tree.parent.rglob("*.rpm")
        database = ["--root", self.root, "--dbpath", "/var/lib/rpm"]
        _run("rpm", *database, "--install", "--nodeps", package, cwd=tree.parent)

    def _pacman(self, name: str, tree: Path, paths: list[str]) -> None:
        tops = sorted(os.listdir(tree))
        _write(tree, ".PKGINFO", f"pkgname = {name}\npkgver = 1-1\narch = any\n")
        # These are the fields that makepkg records.
        fields = "--options=!all,use-set,type,uid,gid,mode,time,size,sha256,link"
        _run("bsdtar", "-czf", ".MTREE", "--format=mtree", fields, ".PKGINFO", *tops, cwd=tree)
        _run("bsdtar", "-cf", "../package.pkg.tar", ".MTREE", ".PKGINFO", *tops, cwd=tree)
        database = self.path("/var/lib/pacman")
        database.mkdir(parents=True, exist_ok=True)
        config = _write(tree.parent, "pacman.conf", "[options]\nSigLevel = Never\n")
        places = ["--root", self.root, "--dbpath", database, "--config", config, "--logfile", "log"]
        places += ["--cachedir", tree.parent, "--hookdir", tree.parent]
        _run("pacman", *places, "--noconfirm", "--upgrade", "package.pkg.tar", cwd=tree.parent)
