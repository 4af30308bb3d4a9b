"""`shutfast doctor --fix`, on a stand-in for Ubuntu that exists only in a mount namespace of its own."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from support import REPOSITORY
from support.command import REFUSED, Shutfast
from support.needs import need
from support.terminal import Terminal
from support.users import CURRENT

USUAL = "/usr/local/bin/shutfast"
# Covering a part of /proc stops `native`, until the stand-in for the parser takes the cover away.
HOST = """#!/bin/sh -e
[ "$1" = inside ] || exec unshare --mount --propagation private "$0" inside "$@"
shift
mount -t tmpfs -o mode=755 etc /etc
mount -t tmpfs -o mode=755 var /var
mkdir -m 1777 /var/tmp
mkdir /etc/apparmor.d
mount --bind {top}/profiles /etc/apparmor.d
mount -t tmpfs -o mode=755 tools /usr/local/bin
mount -t tmpfs -o mode=755 other /opt
cp {top}/tools/* /usr/local/bin
install -m 4755 /usr/bin/setpriv /usr/local/bin/setuid-setpriv
mkdir -p "$(dirname {binary})"
touch {binary}
mount --bind {built} {binary}
[ -e {top}/loaded ] || mount --bind {top}/kernel /proc/sys/kernel
{more}
exec setpriv --reuid {uid} --regid {uid} --clear-groups {binary} "$@"
"""
SUDO = """#!/bin/sh
echo "$1" >>{top}/sudo.log
exec setuid-setpriv --reuid 0 --regid 0 --clear-groups "$@"
"""
LOADS = "cat >{top}/loaded && umount /proc/sys/kernel"


@dataclass
class Ubuntu:
    shutfast: Shutfast
    top: Path

    def host(self, binary: str = USUAL, more: str = "", parser: str = LOADS) -> Shutfast:
        """`more` is run as root, last."""
        names = {"top": self.top, "built": self.shutfast.binary, "uid": self.shutfast.user.uid}
        for name, script in {
            "tools/sudo": SUDO,
            "tools/apparmor_parser": f"#!/bin/sh\n{parser}\n",
            "host": HOST,
        }.items():
            (self.top / name).write_text(script.format(binary=shlex.quote(binary), more=more, **names))
            (self.top / name).chmod(0o755)
        return replace(self.shutfast, binary=self.top / "host", user=CURRENT)

    def saved(self) -> dict[str, str]:
        return {file.name: file.read_text() for file in (self.top / "profiles").iterdir()}

    def is_unchanged(self) -> bool:
        return not self.saved() and not (self.top / "loaded").exists()


@pytest.fixture
def ubuntu(shutfast, scratch) -> Ubuntu:
    need(CURRENT.is_root, "root")
    for name in "profiles", "tools", "kernel":
        (scratch.path / name).mkdir()
    (scratch.path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    return Ubuntu(shutfast, scratch.path)


def rules(profile: str) -> list[str]:
    return re.sub(r"(?m)^#.*", "", profile).split()


def answer(host: Shutfast, keys: str) -> tuple[int, str]:
    terminal = Terminal()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.device)
    try:
        with host.spawn("doctor", "--fix", **streams) as terminal.process:
            terminal.expect("Install it? [y/N]")
            shown = terminal.screen.decode()
            terminal.type(keys)
            return terminal.exit_status(), shown
    finally:
        os.close(terminal.keyboard)
        os.close(terminal.device)


def test_the_profile_is_shown_and_installed_only_after_a_yes(ubuntu, user):
    host = ubuntu.host()
    for keys in "n\n", "\n", "\x04":
        assert answer(host, keys)[0] == 1
        assert ubuntu.is_unchanged()
    status, shown = answer(host, "y\n")
    profile = (ubuntu.top / "loaded").read_text()
    assert (status, ubuntu.saved()) == (0, {"shutfast": profile})
    assert profile in shown.replace("\r", "")
    assert rules(profile) == rules((REPOSITORY / "deploy/apparmor/shutfast").read_text())
    assert (ubuntu.top / "sudo.log").exists() == (not user.is_root)


def test_with_no_terminal_only_yes_changes_anything(ubuntu):
    host = ubuntu.host()
    done = host.call("doctor", "--fix", stdin="y\n")
    assert (done.status, "--yes" in done.stderr, "userns," in done.stdout) == (REFUSED, True, True)
    assert ubuntu.is_unchanged()
    assert "Fixed: `native` works" in host.call("doctor", "--fix", "--yes").output

    (ubuntu.top / "profiles/shutfast").unlink()
    assert "Nothing to fix" in host.call("doctor", "--fix", "--yes").output
    assert not ubuntu.saved()


def test_a_profile_that_does_not_load_or_help_is_no_success(ubuntu):
    done = ubuntu.host(parser="exit 1").call("doctor", "--fix", "--yes")
    assert (done.status, "could not load the profile" in done.stderr) == (REFUSED, True)
    assert ubuntu.is_unchanged()
    done = ubuntu.host(parser="exit 0").call("doctor", "--fix", "--yes")
    assert (done.status, "still does not work" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("path", "more", "reason"),
    [
        ("/opt/app/shutfast", "chmod 1777 /opt", "other users can write `/opt`"),
        ("/opt/app/shutfast", "chown 4242 /opt/app", "other users can write `/opt/app`"),
        ("/opt/app/shutfast", "chgrp 4242 /opt/app; chmod g+w /opt/app", "other users can write `/opt/app`"),
        ("/opt/*/shutfast", "", "could misread"),
        ('/opt/a" {} profile b "/shutfast', "", "could misread"),
    ],
)
def test_a_path_that_could_stand_for_another_program_is_refused(ubuntu, path, more, reason):
    done = ubuntu.host(path, more).call("doctor", "--fix", "--yes")
    assert (done.status, reason in done.stderr, f"{USUAL} doctor --fix" in done.stderr) == (
        REFUSED,
        True,
        True,
    )
    assert ubuntu.is_unchanged()


def test_a_binary_in_the_users_own_folder_gets_its_own_profile_and_a_warning(ubuntu, user):
    host = ubuntu.host("/opt/my venv/shutfast", f"chown {user.uid} '/opt/my venv'")
    said = host.call("doctor", "--fix", "--yes").output
    assert ("You can write `/opt/my venv`" in said) == (not user.is_root)
    [(name, profile)] = ubuntu.saved().items()
    assert f'profile {name} "/opt/my venv/shutfast" ' in profile
    assert name != "shutfast"

    parser = Path(os.environ.get("SHUTFAST_VM_CACHE", REPOSITORY / "target/vm"), "apparmor")
    need(parser.exists(), "the AppArmor parser that scripts/engines fetches")
    # Debian 12's parser is too old for `userns`, and Debian 13's needs its own C library.
    [loader] = parser.glob("usr/lib/*/ld-linux*")
    words = [loader, "--library-path", loader.parent, parser / "usr/sbin/apparmor_parser"]
    words += ["--skip-kernel-load", "--skip-cache", "--config-file=/dev/null"]
    words += ["--base", parser / "etc/apparmor.d", "--kernel-features", parser / "etc/apparmor.d/abi/4.0"]
    for text, parses in (profile, True), (profile.replace("userns,", "usernz,"), False):
        assert (subprocess.run(words, input=text, text=True, capture_output=True).returncode == 0) == parses


def test_another_cause_is_named_and_left_alone(ubuntu):
    (ubuntu.top / "kernel/apparmor_restrict_unprivileged_userns").write_text("0\n")
    done = ubuntu.host().call("doctor", "--fix", "--yes")
    assert (done.status, "is covered by a mount" in done.stdout) == (1, True)
    assert ubuntu.is_unchanged()
