"""A sandbox has its caller's time zone and language."""

import subprocess
from pathlib import Path

import pytest

from support.command import printed
from support.hosts import covering
from support.needs import need, need_program
from support.server import Server, one_user

ZONES = Path("/usr/share/zoneinfo")


@pytest.fixture(autouse=True)
def _zones():
    need((ZONES / "Asia/Tokyo").exists(), "tzdata")


@pytest.fixture(scope="module")
def locales(public_folder):
    """A stand-in for /usr/lib/locale, whose archive has a locale that writes 1.5 as 1,5."""
    need(Path("/usr/share/i18n/locales/de_DE").exists(), "the package locales")
    folder = public_folder / "locales/usr/lib/locale"
    folder.mkdir(parents=True)
    compile_it = [
        need_program("localedef"),
        f"--prefix={public_folder}/locales",
        "-i",
        "de_DE",
        "-f",
        "UTF-8",
    ]
    subprocess.run([*compile_it, "de_DE.UTF-8"], check=True)
    return folder


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_the_callers_time_zone_applies_unless_another_is_given(shutfast, scratch, backend):
    chosen = shutfast.with_options("--backend", backend)
    link = scratch.path / "zone"
    link.symlink_to(ZONES / "Asia/Tokyo")
    for zone in "Asia/Tokyo", "JST-9", f":{link}":
        assert printed(chosen.with_env(TZ=zone).sh("date +%Z")) == "JST"
    assert printed(chosen.with_env(TZ="Asia/Tokyo").sh("date +%Z", "--env", "TZ=UTC")) == "UTC"


def test_the_hosts_time_zone_applies_and_follows_the_host(on_host, host):
    host.link({"/etc/localtime": "../usr/share/zoneinfo/Asia/Tokyo"})
    assert printed(on_host.sh("date +%Z")) == "JST"
    host.path("/etc/localtime").unlink()
    host.write({"/etc/localtime": (ZONES / "Asia/Kolkata").read_bytes()})
    assert printed(on_host.sh("date +%Z")) == "IST"


def test_only_a_locale_that_is_installed_is_passed_on(shutfast, locales):
    with_german = shutfast.under(covering("/usr/lib/locale", locales))
    script = "echo $LANG $LC_NUMERIC; locale decimal_point"
    german = with_german.with_env(LANG="de_DE.UTF-8")
    assert printed(german.sh(script)).split() == ["de_DE.UTF-8", ","]
    assert printed(german.with_env(LC_NUMERIC="C").sh(script)).split() == ["de_DE.UTF-8", "C", "."]
    missing = with_german.with_env(LANG="fr_FR.UTF-8", LC_NUMERIC="de_DE", LC_TIME="../de_DE")
    assert printed(missing.sh("echo $LANG $LC_NUMERIC $LC_TIME")) == "C.UTF-8 de_DE.utf8"


@one_user
def test_a_shared_servers_tenants_choose_their_own(shutfast, scratch):
    with Server(shutfast.with_env(TZ="Asia/Kolkata", LC_ALL="C.UTF-8"), scratch) as server:
        runs = server.start().client().fresh
        assert printed(runs.sh("echo $TZ$LC_ALL")) == ""
        assert printed(runs.sh("date +%Z", env={"TZ": "Asia/Tokyo"})) == "JST"
