"""Toolchains under a home folder run when a shell, a script or a build tool starts them by name."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.command import printed
from support.needs import SYSTEM_PATH, need, need_program
from support.server import one_user


def saying(word: str) -> str:
    return f"#!/bin/sh\necho {word}\n"


@pytest.fixture
def rustup(scratch) -> Path:
    """The folder of rustup's proxies. The proxies must never run, since they would read ~/.cargo."""
    toolchain = "home/.rustup/toolchains/stable"
    for name in "cargo", "rustc":
        scratch.file(f"{toolchain}/bin/{name}", saying(f"own-{name}"), mode=0o755)
    scratch.folder(f"{toolchain}/lib/rustlib")
    scratch.file("home/.rustup/settings.toml", 'default_toolchain = "stable"')
    proxy = scratch.file("home/.cargo/bin/rustup", saying("proxy"), mode=0o755)
    for name in "cargo", "rustc":
        proxy.with_name(name).hardlink_to(proxy)
    return proxy.parent


@pytest.fixture
def at_home(shutfast, rustup):
    return shutfast.with_env(PATH=f"{rustup}:{SYSTEM_PATH}")


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-c", "cargo --version"],
        ["./build.sh"],
        ["make", "--silent"],
        ["timeout", "30", "cargo"],
        ["python3", "-c", "import subprocess; subprocess.run(['cargo'], check=True)"],
    ],
    ids=lambda command: command[0],
)
def test_cargo_runs_however_it_is_started(at_home, scratch, workspace, command):
    scratch.file("ws/build.sh", "#!/bin/sh\ncargo\n", mode=0o755)
    scratch.file("ws/Makefile", "all:\n\tcargo\n")
    assert printed(at_home.result("--workspace", workspace, "--", *command)) == "own-cargo"


def test_a_toolchain_brings_no_token_and_no_other_program(at_home, scratch, rustup):
    token = scratch.canary("home/.cargo/credentials.toml")
    script = scratch.file(rustup / "deploy", saying(token.secret), mode=0o755)
    result = at_home.sh(f"cargo; deploy; cat {token.path} {script}")
    assert result["stdout"] == "own-cargo\n"
    granted = result["enforcement"]["grants"]["read"]
    assert [Path(path).parent.name for path in granted] == ["stable", "stable"]


def test_work_that_starts_nothing_is_shown_no_toolchain(at_home):
    assert at_home.enforcement()["grants"]["read"] == []
    assert at_home.result("--code", "-", stdin="print(1)")["enforcement"]["grants"]["read"] == []


def test_a_broken_toolchain_does_not_stop_a_shell(at_home):
    assert printed(at_home.with_env(RUSTUP_TOOLCHAIN="absent").sh("echo ran")) == "ran"


def test_a_toolchain_that_cannot_be_granted_does_not_stop_a_shell(shutfast, scratch, workspace):
    folder = scratch.folder("ws/bin")
    outside = shutil.copy("/bin/true", scratch.folder("outside"))
    (folder / "uv").symlink_to(outside)
    box = shutfast.with_env(PATH=f"{folder}:{SYSTEM_PATH}")
    assert printed(box.sh("echo ran", "--workspace", workspace)) == "ran"

    scratch.file("tools/bin/node", saying("own-node"), mode=0o755)
    config = scratch.file("tools/lib/node_modules/npm/shutfast.toml", "")
    box = shutfast.with_env(PATH=f"{scratch.path}/tools/bin:{SYSTEM_PATH}")
    assert printed(box.sh("echo ran", "--config", config)) == "ran"


def test_a_prefix_of_the_users_own_shows_only_the_toolchain(shutfast, scratch):
    node = scratch.file("home/tools/bin/node", saying("own-node"), mode=0o755)
    npmrc = scratch.canary("home/tools/lib/node_modules/npm/npmrc")
    script = scratch.file(node.with_name("deploy"), saying(npmrc.secret), mode=0o755)
    box = shutfast.with_env(PATH=f"{node.parent}:{SYSTEM_PATH}")
    assert box.sh(f"node; cat {npmrc.path} {script}")["stdout"] == "own-node\n"


def test_a_toolchain_that_landlocks_user_cannot_reach_does_not_stop_a_shell(at_home, scratch):
    scratch.folder("home").chmod(0o700)
    assert printed(at_home.sh("echo ran", "--backend", "landlock")) == "ran"


@one_user
def test_the_real_cargo_builds_a_program_from_a_shell(shutfast, user):
    cargo = shutil.which("cargo")
    need(cargo, "cargo")
    ask = ["rustc", "--print", "sysroot"]
    folder = Path(subprocess.check_output(ask, text=True).strip(), "bin")
    if not user.can_run(folder / "cargo"):
        folder = shutil.copytree(folder.parent, shutfast.cwd / "rust", ignore=shutil.ignore_patterns("share"))
        folder /= "bin"
    box = shutfast.with_env(PATH=f"{folder}:{SYSTEM_PATH}")
    assert printed(box.sh("cargo new -q hello && cd hello && cargo run -q")) == "Hello, world!"


@pytest.mark.parametrize("command", [["tool"], ["sh", "-c", "tool"]], ids=["named", "granted"])
def test_a_program_that_npm_installed_finds_its_modules(shutfast, scratch, command):
    need_program("node")
    package = scratch.folder("home/.npm-global/lib/node_modules/tool")
    scratch.file(package / "package.json", "{}")
    scratch.file(package / "node_modules/word.js", "module.exports = 'from-module'")
    scratch.file(package / "bin/cli.js", "#!/usr/bin/env node\nconsole.log(require('word'))", mode=0o755)
    link = scratch.folder("home/.npm-global/bin") / "tool"
    link.symlink_to("../lib/node_modules/tool/bin/cli.js")
    box = shutfast.with_env(PATH=f"{link.parent}:{SYSTEM_PATH}")
    grants = ["--read", link, "--read", package] if command[0] == "sh" else []
    assert printed(box.result(*grants, "--", *command)) == "from-module"


@pytest.mark.parametrize(
    "words", [["--code", "-"], ["--", "python3", "-"], ["--", "sh", "-c", "python3 -"]], ids=" ".join
)
def test_packages_installed_for_the_user_are_imported(shutfast, scratch, words):
    ask = [need_program("python3"), "-c", "import site; print(site.getusersitepackages())"]
    packages = subprocess.check_output(ask, text=True, env=shutfast.env).strip()
    scratch.file(Path(packages, "mine.py"), "print('imported')")
    assert printed(shutfast.result(*words, stdin="import mine")) == "imported"
    without = shutfast.with_env(PYTHONNOUSERSITE=1)
    assert "ModuleNotFoundError" in without.result(*words, stdin="import mine")["stderr"]


@one_user
@pytest.mark.parametrize(
    "options",
    [[], ["--allow-host", "example.test"], ["--preload", "linked"], ["--env", "PYTHONPATH=/absent"]],
    ids=["plain", "network", "warm", "own-path"],
)
def test_the_users_packages_behave_as_a_user_site(shutfast, scratch, workspace, options):
    ask = [need_program("python3"), "-c", "import site; print(site.getusersitepackages())"]
    packages = Path(subprocess.check_output(ask, text=True, env=shutfast.env).strip())
    for name in "uuid", "upgraded", "inner/linked":
        scratch.file(packages / f"{name}.py", "word = 'user'")
    scratch.file(packages / "inner.pth", "inner\n")
    installed = workspace / ".packages" / packages.relative_to(packages.parents[2])
    scratch.file(installed / "upgraded.py", "word = 'workspace'")
    code = "import linked, site, upgraded, uuid\n"
    code += "print(linked.word, upgraded.word, hasattr(uuid, 'word'), site.getuserbase().split('/')[-1])"
    result = shutfast.result("--workspace", workspace, *options, "--code", "-", stdin=code)
    assert printed(result) == "user workspace False .packages"


@one_user
def test_only_a_venv_that_includes_the_systems_packages_has_the_users(shutfast, scratch):
    python = need_program("python3")
    ask = [python, "-c", "import site; print(site.getusersitepackages())"]
    scratch.file(Path(subprocess.check_output(ask, text=True, env=shutfast.env).strip(), "mine.py"), "")
    for name, flags, found in ("open", ["--system-site-packages"], "True"), ("closed", [], "False"):
        subprocess.run([python, "-m", "venv", "--without-pip", *flags, scratch.path / name], check=True)
        code = "from importlib.util import find_spec; print(bool(find_spec('mine')))"
        assert printed(shutfast.result("--", scratch.path / name / "bin/python", "-c", code)) == found
