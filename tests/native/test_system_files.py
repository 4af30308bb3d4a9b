"""A sandbox sees what packages shipped in /etc and /opt, and nothing there that could hold a credential."""

import hashlib
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.certificates import certify
from support.command import finish, printed
from support.files import unique
from support.host import is_alive, status, wait_until
from support.hosts import covering
from support.server import Server

MANAGERS = ["dpkg", "rpm", "pacman"]
EVERYTHING = (
    "find /etc /opt /var /run -type f -exec cat {} + 2>&1; find /etc /opt -type l -exec cat {} + 2>&1; true"
)
JAVA = "/etc/java-17-openjdk"
# A package ships each of these, and the administrator then puts a secret in it.
EDITED = [
    "/etc/maven/settings.xml",
    "/etc/profile",
    "/etc/someapp/config",
    f"{JAVA}/management/management.properties",
    f"{JAVA}/net.properties",
    "/etc/php/php.ini",
    "/opt/app/conf/server",
    "/opt/app/lib/start",
    "/opt/app/settings.json",
]
ADDED = [
    "/etc/environment",
    "/etc/fonts/notes",
    "/etc/gitconfig",
    "/etc/machine-id",
    "/etc/npmrc",
    "/etc/pip.conf",
    "/etc/profile.d/x.sh",
    "/etc/ssl/certs/server.pem",
    f"{JAVA}/management/jmxremote.password",
    "/opt/app/bin/.env",
    "/opt/app/data/token",
    "/opt/by-hand/key",
    "/var/lib/someapp/key",
]


def read(shutfast, path, *options):
    """The file's text, or None if it cannot be read."""
    result = shutfast.result(*options, "--", "cat", path)
    return result["stdout"] if result["exit_code"] == 0 else None


@pytest.mark.parametrize("manager", MANAGERS)
def test_shipped_files_are_shown_and_planted_secrets_never_are(on_host, host, manager):
    shipped = {path: f"# as shipped: {path}\n" for path in [*EDITED, "/etc/someapp/two words"]}
    host.install(manager, "app", shipped | {"/opt/app/bin/app": "#!/bin/sh\necho ran\n"})
    before = printed(on_host.sh(EVERYTHING))
    assert [path for path, text in shipped.items() if text not in before + "\n"] == []

    secret = unique()
    host.write({path: f"{secret} in {path}\n" for path in EDITED + ADDED})
    host.link({"/etc/someapp/link": "/etc/pip.conf"})
    assert secret not in printed(on_host.sh(EVERYTHING))
    # A copy that is made while the secrets are there.
    host.install(manager, "other", {"/etc/other.conf": "new\n"})
    after = printed(on_host.sh(f"/opt/app/bin/app; cat /etc/other.conf /etc/someapp/two*; {EVERYTHING}"))
    assert after.startswith("ran\nnew\n# as shipped")
    assert secret not in after
    for path in "/etc/pip.conf", "/opt/app/settings.json", "/opt/app/data/token":
        assert secret in read(on_host, path, "--read", path)


def test_a_servers_shared_root_keeps_a_file_covered_when_the_host_replaces_it(on_host, host, scratch):
    host.install("dpkg", "app", {"/opt/app/bin/app": "#!/bin/sh\necho ran\n"})
    secret = unique()
    host.write({"/opt/app/bin/.env": secret})
    with Server(on_host, scratch) as server:
        api = server.start("server.pool = 0").client()
        for _ in range(3):
            assert printed(api.fresh.sh("/opt/app/bin/app; cat /opt/app/bin/.env")) == "ran"
            host.write({"/opt/app/bin/new": secret})
            host.path("/opt/app/bin/new").rename(host.path("/opt/app/bin/.env"))


def await_pooled_sandbox(server, api):
    """Returns once a sandbox waits in a pool of one, whose root has been built."""
    wait_until(lambda: api.fresh.sh("true")["pooled"], "the pool is in use")

    def is_built(pid):
        return status(pid).get("NoNewPrivs") == "1" and is_alive(pid)

    wait_until(lambda: list(map(is_built, server.first_processes())) == [True], "one sandbox waits")


def test_a_pooled_sandbox_is_dropped_when_the_hosts_system_changes(on_host, host, scratch):
    host.install("dpkg", "app", {"/opt/app/bin/app": "#!/bin/sh\necho ran\n"})
    host.write({"/opt/app/bin/.env": "old"})
    with Server(on_host, scratch) as server:
        api = server.start("server.pool = 1").client()
        await_pooled_sandbox(server, api)
        host.write({"/opt/app/bin/new": "secret"})
        host.path("/opt/app/bin/new").rename(host.path("/opt/app/bin/.env"))
        assert printed(api.fresh.sh("/opt/app/bin/app; cat /opt/app/bin/.env")) == "ran"

        await_pooled_sandbox(server, api)
        host.write({"/opt/app/bin/token": "secret"})
        host.install("dpkg", "other", {"/etc/other.conf": "new\n"})
        # Launches share a check of the host's system for a tenth of a second.
        time.sleep(0.1)
        assert printed(api.fresh.sh("cat /etc/other.conf /opt/app/bin/token")) == "new"


def test_a_shipped_file_is_left_out_if_it_is_private_or_plainly_a_credential(on_host, host, scratch):
    secret = unique()
    key = certify(scratch, "key")[1].read_text()
    files = {
        "/etc/app/public": "shown",
        "/etc/app/private": secret,
        "/etc/closed/file": secret,
        "/etc/app/index": f"url = https://me:{secret}@packages.test/\n",
        "/etc/app/key": secret + key,
        "/etc/npmrc": secret,
    }
    host.install("dpkg", "app", files)
    host.path("/etc/app/private").chmod(0o640)
    host.path("/etc/closed").chmod(0o750)
    seen = printed(on_host.sh(EVERYTHING))
    assert "shown" in seen
    assert secret not in seen


def test_files_that_a_packages_script_installed_are_shown(on_host, host):
    host.install("dpkg", "app", {"/usr/share/app/default": "copied\n", "/etc/edited": "shipped\n"})
    generated = "by ucf\ndbc_dbpass='from debconf'\n"
    digest = hashlib.md5(generated.encode()).hexdigest()
    host.write(
        {
            "/etc/copied": "copied\n",
            "/etc/ucf-managed": generated,
            "/var/lib/ucf/hashfile": f"{digest}  /etc/ucf-managed\n",
            "/etc/edited": "a secret\n",
            "/etc/edited.dpkg-dist": "shipped\n",
            "/var/lib/texmf/format": "generated\n",
        }
    )
    host.link({"/etc/enabled/link": "../copied", "/etc/enabled/dangling": "../missing"})
    script = "cd /etc; cat copied ucf-managed edited enabled/* /var/lib/texmf/format"
    assert printed(on_host.sh(script)).split("\n") == ["copied", "by ucf", "shipped", "copied", "generated"]


def test_edited_settings_are_shown_without_their_secrets_and_follow_the_host(on_host, host, scratch):
    secret = unique()
    certificate, key = (file.read_text() for file in certify(scratch, "server"))
    security = f"{JAVA}/security/java.security"
    host.install("dpkg", "jdk", {security: "a=1\n"})
    host.write(
        {
            "/etc/ssl/openssl.cnf": f"# {secret}\ninput_password = {secret}\n.include /etc/ssl/more.d\n",
            "/etc/ssl/more.d/site.cnf": "MinProtocol = TLSv1.3\n",
            "/etc/ssl/request.cnf": secret,
            "/etc/ssl/certs/both.pem": key + certificate,
        }
    )
    seen = printed(on_host.sh(EVERYTHING))
    assert "MinProtocol" in seen
    assert certificate in seen
    assert secret not in seen
    assert key.split("\n")[1] not in seen

    host.write({security: f"a=2\nkeyStorePassword={secret}\n"})
    assert read(on_host, security) == "a=2\n"
    host.write({"/srv/company.pem": certificate})
    host.link({"/etc/ssl/certs/company.pem": "/srv/company.pem"})
    assert read(on_host, "/etc/ssl/certs/company.pem") == certificate


def test_of_settings_that_may_be_anything_only_known_ones_are_shown(on_host, host):
    host.write({"/etc/php/php.ini": "extension=intl\nmysqli.default_pw=word\n"})
    assert read(on_host, "/etc/php/php.ini") == "extension=intl\n"


def test_the_places_in_usr_where_tools_keep_credentials_are_covered(shutfast, scratch):
    scratch.file("local-etc/other", "other")
    covered = shutfast.under(covering("/usr/local/etc", scratch.path / "local-etc"))
    assert read(covered, "/usr/local/etc/other") == "other"
    secret = scratch.canary("local-etc/npmrc").secret
    assert read(covered, "/usr/local/etc/npmrc") == ""
    assert read(covered, "/usr/local/etc/npmrc", "--read", "/usr/local/etc/npmrc") == secret


def test_the_settings_in_usr_are_covered_with_no_copy(on_host, host, scratch):
    scratch.file("local-etc/other", "other")
    scratch.canary("local-etc/npmrc")

    def enter():
        host.enter()
        covering("/usr/local/etc", scratch.path / "local-etc")()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    result = on_host.under(enter).sh("cat /usr/local/etc/*")
    assert result["stdout"] == "other"
    assert "no copy of /etc" in " ".join(result["enforcement"]["caveats"])


def test_paths_in_etc_can_be_granted_and_hidden(on_host, host):
    host.install("dpkg", "app", {"/etc/app/shipped": "shipped\n", "/etc/beside": "beside\n"})
    host.write({"/etc/app/local/file": "local\n", "/etc/app/other": "other\n", "/srv/real": "real\n"})
    host.link({"/etc/app/link": "/srv/real"})
    grants = ["--read", "/etc/app/local", "--read", "/etc/app/link"]
    script = "cd /etc/app; cat shipped local/file link ../beside; ls; touch new ../new local/new || id -un"
    seen = printed(on_host.sh(script, *grants)).split()
    assert seen == ["shipped", "local", "real", "beside", "link", "local", "shipped", "sandbox"]
    assert read(on_host, "/etc/app/other", "--read", "/etc") == "other\n"
    assert "shipped" not in read(on_host, "/etc/app/shipped", "--hide", "/etc/app/shipped")


def test_no_workload_can_change_the_copy(on_host, host):
    host.install("dpkg", "app", {"/etc/app": "shipped\n"})
    assert read(on_host, "/etc/app") == "shipped\n"
    script = """
        for file in /etc/app /var/tmp/shutfast-*/system/*/root/etc/app; do echo changed > $file; done
        touch /var/tmp/control
    """
    printed(on_host.sh(script, "--write", "/var/tmp", "--hide", "!*"))
    assert host.path("/var/tmp/control").exists()
    assert read(on_host, "/etc/app") == "shipped\n"


def test_launches_share_one_copy_and_an_old_one_lasts_while_it_is_used(on_host, host):
    host.write({"/etc/shells": "first\n"})
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: read(on_host, "/etc/shells"), range(6))) == {"first\n"}
    (first,) = host.copies()
    with on_host.start("--", "sh", "-c", "echo started; read go; cat /etc/shells") as running:
        assert running.stdout.readline() == b"started\n"
        for number in range(5):
            host.write({"/etc/shells": f"{number}\n"})
            assert read(on_host, "/etc/shells") == f"{number}\n"
        assert len(host.copies()) == 4
        assert finish(running, "go\n").output == "first\n"
    host.write({"/etc/shells": "last\n"})
    assert read(on_host, "/etc/shells") == "last\n"
    assert first not in host.copies()


def test_a_damaged_or_removed_copy_is_made_again(on_host, host):
    host.write({"/etc/shells": "/bin/sh\n"})
    for damage in lambda copy: (copy / "manifest").write_bytes(b""), shutil.rmtree, lambda _: None:
        assert read(on_host, "/etc/shells") == "/bin/sh\n"
        damage(host.copies()[-1])


def test_an_unreadable_database_shows_less_and_not_more(on_host, host):
    host.write({"/var/lib/pacman/local/app-1/mtree": "not gzip", "/etc/app": "a", "/etc/shells": "b\n"})
    assert printed(on_host.sh("cat /etc/app /etc/shells; true")) == "b"


def test_with_nowhere_to_keep_a_copy_the_essentials_are_shown(on_host, host, scratch):
    secret = unique()
    certificate, key = (file.read_text() for file in certify(scratch, "server"))
    host.write({"/etc/ssl/certs/server.pem": key + certificate, "/etc/ssl/certs/notes": secret})
    host.write({f"{JAVA}/security/java.security": f"java\npassword={secret}\n"})
    host.write(dict.fromkeys([f"{JAVA}/management/jmxremote.password", "/etc/pip.conf"], secret))
    host.path("/var/tmp").rmdir()
    script = f"cat /etc/ssl/certs/server.pem {JAVA}/security/*; id -un; {EVERYTHING}"
    result = on_host.with_env(TMPDIR="/missing").sh(script)
    assert printed(result).startswith(f"{certificate}java\nsandbox\n")
    assert "PRIVATE KEY" not in result["stdout"]
    assert secret not in result["stdout"]
    assert "no copy of /etc" in " ".join(result["enforcement"]["caveats"])


def test_a_limit_on_the_size_of_files_does_not_stop_a_run(on_host, host):
    def limited():
        host.enter()
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    host.write({"/etc/services": "a 1/tcp\n" * 10_000})
    assert printed(on_host.under(limited).sh("wc -l < /etc/services")) == "10000"


def test_a_login_shell_reads_the_profile_and_keeps_the_path(on_host, host):
    host.install("dpkg", "base", {"/etc/profile": "PATH=/usr/bin:/added\nexport FROM_PROFILE=yes\n"})
    before, after = printed(on_host.sh("echo $PATH; bash -lc 'echo $FROM_PROFILE $PATH'")).split("\n")
    assert after == f"yes {before}:/added"


def test_the_machine_id_is_well_formed_and_not_the_hosts(on_host, host):
    host.write({"/etc/machine-id": "1" * 32 + "\n"})
    made_up = read(on_host, "/etc/machine-id")
    assert len(bytes.fromhex(made_up)) == 16
    assert made_up != host.path("/etc/machine-id").read_text()


def test_only_a_sandbox_on_the_hosts_network_gets_its_resolver(on_host, host):
    host.write({"/etc/resolv.conf": "nameserver 127.0.0.9\n"})
    assert read(on_host, "/etc/resolv.conf", "--waive", "network") == "nameserver 127.0.0.9\n"
    assert read(on_host, "/etc/resolv.conf") is None
