"""Other distributions' layouts, reproduced in a made-up host."""

from pathlib import Path

import pytest

from support.certificates import certify
from support.command import printed
from support.files import unique
from support.needs import need, need_program

FEDORA_BUNDLE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
ARCH_BUNDLE = "/etc/ca-certificates/extracted/tls-ca-bundle.pem"
NIX_BUNDLE = "/nix/store/aaaa-nss-cacert/etc/ssl/certs/ca-bundle.crt"
NIX_ETC = "/nix/store/bbbb-etc/etc"
NIX_PROGRAMS = "/nix/store/cccc-system-path"
# The files that hold the certificates, the links to them, and the paths that programs use.
CERTIFICATES = {
    "Fedora": (
        [FEDORA_BUNDLE],
        {
            "/etc/pki/tls/cert.pem": FEDORA_BUNDLE,
            "/etc/pki/tls/certs/ca-bundle.crt": FEDORA_BUNDLE,
            "/etc/ssl/certs": "../pki/tls/certs",
        },
        ["/etc/pki/tls/cert.pem", "/etc/ssl/certs/ca-bundle.crt"],
    ),
    "Arch": (
        [ARCH_BUNDLE],
        {
            "/etc/ssl/cert.pem": "../ca-certificates/extracted/tls-ca-bundle.pem",
            "/etc/ssl/certs/ca-certificates.crt": "../../ca-certificates/extracted/tls-ca-bundle.pem",
        },
        ["/etc/ssl/cert.pem", "/etc/ssl/certs/ca-certificates.crt"],
    ),
    "openSUSE": (
        ["/var/lib/ca-certificates/ca-bundle.pem", "/var/lib/ca-certificates/pem/Root.pem"],
        {
            "/etc/ssl/ca-bundle.pem": "../../var/lib/ca-certificates/ca-bundle.pem",
            "/etc/ssl/certs": "../../var/lib/ca-certificates/pem",
            "/var/lib/ca-certificates/pem/0123abcd.0": "Root.pem",
        },
        ["/etc/ssl/ca-bundle.pem", "/etc/ssl/certs/0123abcd.0"],
    ),
    "NixOS": (
        [NIX_BUNDLE],
        {
            "/etc/static": NIX_ETC,
            f"{NIX_ETC}/ssl/certs/ca-certificates.crt": NIX_BUNDLE,
            f"{NIX_ETC}/pki/tls/certs/ca-bundle.crt": NIX_BUNDLE,
            "/etc/ssl/certs/ca-certificates.crt": "/etc/static/ssl/certs/ca-certificates.crt",
            "/etc/pki/tls/certs/ca-bundle.crt": "/etc/static/pki/tls/certs/ca-bundle.crt",
        },
        ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"],
    ),
}


@pytest.mark.parametrize("distribution", CERTIFICATES)
def test_the_certificates_are_where_programs_look(on_host, host, scratch, distribution):
    files, links, used = CERTIFICATES[distribution]
    certificate = certify(scratch, "root")[0]
    host.write(dict.fromkeys(files, certificate.read_text()))
    host.link(links)
    for bundle in used:
        verify = ["openssl", "verify", "-no-CApath", "-no-CAstore", "-CAfile", bundle]
        assert on_host.run("--", *verify, stdin=certificate.read_text()).output == "stdin: OK\n"


def test_nixos_has_its_programs_and_time_zone_but_not_its_administrators_files(on_host, host):
    tokyo = Path("/usr/share/zoneinfo/Asia/Tokyo")
    need(tokyo.exists(), "tzdata")
    secret = unique()
    host.write(
        {
            f"{NIX_PROGRAMS}/bin/of-system": "#!/bin/sh\necho system\n",
            "/nix/store/dddd-profile/bin/of-user": "#!/bin/sh\necho user\n",
            "/nix/store/eeee-tzdata/share/zoneinfo/Made/Up": tokyo.read_bytes(),
            f"{NIX_ETC}/nix/nix.conf": secret,
        }
    )
    host.link(
        {
            "/run/current-system": "/nix/store/ffff-nixos-system",
            "/nix/store/ffff-nixos-system/sw": NIX_PROGRAMS,
            "/etc/static": NIX_ETC,
            "/etc/nix/nix.conf": "/etc/static/nix/nix.conf",
            f"{NIX_ETC}/zoneinfo": "/nix/store/eeee-tzdata/share/zoneinfo",
            "/etc/zoneinfo": "/etc/static/zoneinfo",
            "/etc/localtime": "/etc/zoneinfo/Made/Up",
            "/home/me/.nix-profile": "/nix/store/dddd-profile",
        }
    )
    caller = on_host.with_env(PATH="/home/me/.nix-profile/bin:/run/current-system/sw/bin")
    script = "of-system; of-user; date +%Z; TZ=Made/Up date +%Z; cat /etc/nix/* /etc/static/nix/*; true"
    assert printed(caller.sh(script)).split() == ["system", "user", "JST", "JST"]
    assert printed(on_host.sh("of-system")) == "system"


def test_the_python_of_a_nix_profile_runs_code(on_host, host, scratch):
    python = "/nix/store/gggg-python3/bin/python3"
    host.write({python: "#!/bin/sh\necho from the store\n"})
    host.link(
        {
            "/etc/static": NIX_ETC,
            "/etc/profiles/per-user/me": "/etc/static/profiles/per-user/me",
            f"{NIX_ETC}/profiles/per-user/me": "/nix/store/dddd-profile",
            "/nix/store/dddd-profile/bin/python3": python,
        }
    )
    caller = on_host.with_env(PATH="/etc/profiles/per-user/me/bin")
    assert printed(caller.result("--code", scratch.file("code.py", "print(1)"))) == "from the store"
    assert printed(caller.result("--", "python3")) == "from the store"


def test_a_git_that_reads_no_file_in_etc_still_commits(shutfast):
    need_program("git")
    script = "git init -q && git commit -q --allow-empty -m first && git log --format=%an"
    assert printed(shutfast.sh(script, "--env", "GIT_CONFIG_SYSTEM=/elsewhere/etc/gitconfig")) == "sandbox"
