"""An image as the root on `native`: ordinary work in Debian's, and hostile images."""

import ctypes
import hashlib
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from support import web
from support.certificates import certify
from support.command import ending, notes, printed
from support.debian import DEBIAN, DEBIAN_FOLDER
from support.files import fingerprint, unique
from support.host import wait_until
from support.hosts import NO_LANDLOCK
from support.needs import need
from support.oci import entry, store_of, symlink
from support.server import Server
from support.small_image import small_image
from support.steps import ANSWERS, STEPS, check_refused
from support.syscalls import answering
from support.terminal import on_terminal

OWN_PLACES = ["proc", "dev", "etc", "tmp", "run", "sys", "workspace", "home", "var"]


class OnlyItsPages(web.Handler):
    def do_GET(self):
        self.path = self.path.replace("/./", "/").replace("%2b", "+")
        if self.path in self.server.pages:
            self.answer()
        else:
            self.send_error(404)


@pytest.fixture
def mirror(debian_tar):
    """Debian's own packages, and a wheel."""
    with web.site(handler=OnlyItsPages) as site:
        index = ""
        for package in (DEBIAN_FOLDER / "packages").iterdir():
            content = site.pages[f"/apt/{package.name}"] = package.read_bytes()
            index += subprocess.check_output(["dpkg-deb", "--field", package], text=True)
            index += f"Filename: {package.name}\nSize: {len(content)}\n"
            index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
        listing = site.pages["/apt/Packages"] = index.encode()
        sums = f"SHA256:\n {hashlib.sha256(listing).hexdigest()} {len(listing)} Packages\n"
        site.pages["/apt/Release"] = f"Date: Sat, 01 Jan 2022 00:00:00 UTC\n{sums}".encode()
        web.publish_wheel(site)
        yield site


def with_sources(mirror, script):
    sources = f"echo 'deb [trusted=yes] {mirror.url}/apt /' >/etc/apt/sources.list"
    return f"set -e; {sources}; apt-get -qq update; {script}"


def test_apt_installs_packages_that_set_owners_and_setid_bits(debian, mirror):
    script = "apt-get -qq install hello libutempter0 >/dev/null; useradd -m guest; hello; dpkg --audit"
    assert printed(debian.sh(with_sources(mirror, script), "--allow-host", mirror.host)) == "Hello, world!"
    assert ending(debian.sh("hello")) == ("exited", 127)


def test_apt_reaches_no_mirror_that_is_not_allowed(debian, mirror):
    result = debian.sh(
        with_sources(mirror, "apt-get -qq install hello").replace("update", "-o Acquire::Retries=0 update"),
        *["--allow-host", "other.invalid"],
    )
    assert result["exit_code"] != 0
    assert mirror.seen == []


def test_sudo_works_when_it_is_installed_during_the_run(debian, mirror):
    script = f"""
        SUDO_FORCE_REMOVE=yes dpkg --purge sudo >/dev/null; test ! -e /usr/bin/sudo
        apt-get -qq install sudo >/dev/null
        sudo apt-get -qq install hello >/dev/null; sudo -u nobody hello
        sudo pip install --quiet --index-url {mirror.url}/simple greeting; /usr/local/bin/greeting
    """
    result = debian.sh(with_sources(mirror, script), "--allow-host", mirror.host)
    assert printed(result).splitlines() == ["Hello, world!", "from pip"]


def test_the_report_says_what_is_kept_and_what_is_pretended(debian):
    result = debian.python("""
        import os
        open("/opt/file", "w").close()
        os.chown("/opt/file", 5, 5); os.chmod("/opt/file", 0o6750)
        os.setgroups([5]); os.setgid(5); os.setuid(5)
        status = os.stat("/opt/file")
        print(status.st_uid, status.st_gid, oct(status.st_mode), os.getuid(), os.getgid())
        print(*(line.split()[1].lstrip("0") or 0 for line in open("/proc/self/status") if line[:3] == "Cap"))
    """)
    # CAP_DAC_OVERRIDE is 2, and is in the permitted, effective and bounding sets.
    assert printed(result).splitlines() == ["0 0 0o100750 0 0", "0 2 2 2 0"]
    report = result["enforcement"]
    assert "no capabilities" not in report["guarantees"]["privileges"]["by"]
    assert "CAP_DAC_OVERRIDE" in str(report["caveats"])
    assert "seems to succeed and changes nothing" in str(report["caveats"])


def test_the_kept_capability_passes_only_the_permission_bits_of_the_users_own_files(debian, scratch):
    locked = scratch.file("data/locked", "own", mode=0)
    before = fingerprint(locked.parent)
    assert printed(debian.sh(f"cat {locked}", "--read", locked.parent)) == "own"
    assert debian.attempt(f"open('{locked}', 'w')", "--read", locked.parent) == "EROFS"
    assert fingerprint(locked.parent) == before
    for path in "/proc/sys/kernel/shmmax", "/proc/sys/fs/mqueue/msg_max":
        assert debian.attempt(f"open('{path}').read(); open('{path}', 'w')") == "EROFS"


@pytest.mark.parametrize("mode", [0o000, 0o100, 0o400])
@pytest.mark.parametrize("root", ["image", "host"])
def test_a_locked_folder_in_a_read_grant_shows_no_secret(shutfast, scratch, root, mode):
    box = small_image(shutfast) if root == "image" else shutfast
    secret, plain = scratch.file("data/locked/.env", unique() + "\n"), scratch.file("data/plain", "shown\n")
    value = secret.read_text().strip()
    script = f"for file in {secret} {plain}; do read -r line <$file && echo $line; done"
    secret.parent.chmod(mode)
    try:
        result = box.sh(script, "--read", plain.parent)
        assert "shown" in result["stdout"]
        assert value not in result["stdout"]
        # Only root can search a locked folder that is itself the grant.
        done = box.run("--read", secret.parent, "--", "sh", "-c", script)
        assert value not in done.stdout
        assert ("may not read" in done.stderr) != shutfast.user.is_root
        assert secret.parent.stat().st_mode & 0o777 == mode
    finally:
        secret.parent.chmod(0o700)


@pytest.mark.parametrize("grant", ["--read", "--write"])
def test_another_users_folder_that_cannot_be_listed_shows_no_secret(shutfast, scratch, grant):
    need(os.geteuid() == 0, "root, to give a folder to another user")
    secret, plain = scratch.file("data/theirs/.env", unique() + "\n"), scratch.file("data/plain", "shown\n")
    secret.chmod(0o644)
    secret.parent.chmod(0o711)
    os.chown(secret.parent, 4242, 4242)
    result = shutfast.sh(f"cat {secret} {plain}", grant, plain.parent)
    assert "shown" in result["stdout"]
    assert secret.read_text() not in result["stdout"]


def test_a_file_that_is_made_with_setid_bits_gets_the_rest_of_its_mode(debian, workspace):
    """apk and BusyBox's tar give a file its mode as they create it."""
    source = """
        import os
        os.umask(0o027)
        for path in "/opt/made", "made":
            os.write(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o106755), b"text")
            print(oct(os.stat(path).st_mode), open(path).read())
    """
    assert printed(debian.python(source, "--workspace", workspace)).splitlines() == ["0o100750 text"] * 2
    assert (workspace / "made").stat().st_mode == 0o100750


def test_the_images_own_packages_are_found(debian, shutfast):
    script = "echo $PYTHONUSERBASE $NPM_CONFIG_PREFIX"
    box = small_image(shutfast, Env=["PYTHONUSERBASE=/deps", "NPM_CONFIG_PREFIX=/node"])
    assert printed(box.sh(script, "--allow-host", "other.invalid")) == "/deps /node"
    assert printed(debian.python("import site; print(site.getuserbase())")) == "/root/.local"


def test_code_keeps_the_images_search_path(shutfast, scratch):
    python = entry("bin/python3", "#!/bin/sh\necho $PYTHONPATH", mode=0o755)
    box = small_image(shutfast, python, Env=["PYTHONPATH=/app/src"])
    assert printed(box.result("--code", scratch.file("a.py", "pass"))) == "/workspace:/app/src"


@pytest.mark.parametrize(
    ("name", "home"), [("app", "/home/app"), ("7:7", "/home/app"), ("8", "/root"), ("", "/root")]
)
def test_home_is_that_of_the_images_user(shutfast, name, home):
    passwd = entry("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:7:7::/home/app:/bin/sh\n")
    box = small_image(shutfast, passwd, entry("home/app/file"), User=name)
    assert printed(box.sh("cd && echo $PWD")) == home


def test_a_file_beside_a_granted_database_is_not_lost_in_silence(shutfast, scratch):
    path = scratch.file("other/a.db", "")
    with closing(sqlite3.connect(path)) as database:
        database.executescript("create table t(a)")
    box = small_image(shutfast).with_options("--write", path)
    assert box.sh(":")["notes"] == []
    assert "a.db-wal` " in notes(box.sh(f"echo rows >{path}-wal"))


def test_root_that_cannot_idmap_is_refused(shutfast):
    def drop_sys_admin():
        capbset_drop, sys_admin = 24, 21
        assert ctypes.CDLL(None).prctl(capbset_drop, sys_admin, 0, 0, 0) == 0

    box = small_image(shutfast)
    if shutfast.user.is_root:
        refusal = box.under(drop_sys_admin).refusal("--", "sh", "-c", ":", code="isolation_unavailable")
        assert "cannot make idmapped mounts" in refusal
        assert not list(store_of(shutfast).glob("running/*"))
    assert ending(box.sh(":")) == ("exited", 0)


def test_nothing_of_the_hosts_system_is_shown(shutfast, scratch):
    script = "echo /usr/* /opt/* /etc/*; while read -r line; do echo $line; done </proc/self/mountinfo"
    names, *mounts = printed(small_image(shutfast).sh(script)).splitlines()
    own = "gitconfig group hostname hosts mtab passwd profile.d resolv.conf sudoers.d"
    assert names.split() == ["/usr/*", "/opt/*", *(f"/etc/{name}" for name in own.split())]
    assert mounts
    assert str(scratch.path) not in str(mounts)


def test_links_in_an_image_do_not_lead_set_up_to_the_host(shutfast, scratch, workspace):
    outside = scratch.canary().path.parent
    before = fingerprint(outside)
    box = small_image(shutfast, *(symlink(name, outside) for name in OWN_PLACES), symlink("out", outside))
    script = f"""
        for name in {" ".join(OWN_PLACES)}; do test -d /$name && test ! -L /$name || exit; done
        echo >/tmp/a >/etc/a >/run/a >/dev/null; test -e /proc/self/status && test ! -e /out/canary
    """
    assert ending(box.sh(script)) == ("exited", 0)
    assert ending(box.sh("echo >/workspace/made", "--workspace", workspace)) == ("exited", 0)
    assert (workspace / "made").exists()
    assert fingerprint(outside) == before


def test_a_link_on_the_way_to_a_grant_is_a_refusal(shutfast, workspace):
    box = small_image(shutfast, symlink("usr", "/lib"), entry("lib/share/file"))
    words = ["--workspace", workspace, "--", "sh", "-c", "echo >ran"]
    box.refusal("--read", "/usr/share", *words, code="isolation_unavailable")
    assert not (workspace / "ran").exists()
    assert ending(box.result(*words)) == ("exited", 0)


def test_an_image_cannot_run_shutfasts_own_binary(shutfast):
    box = small_image(shutfast, symlink("bin/ours", "/proc/self/exe"))
    assert ending(box.result("--", "/bin/ours", "--version")) == ("exited", 126)
    refusal = box.under(answering(NO_LANDLOCK)).refusal("--", "sh", "-c", ":", code="isolation_unavailable")
    assert "needs Landlock" in refusal


def test_the_images_environment_and_working_folder_apply(shutfast, workspace):
    variables = ["PATH=/bin:/own", "WORD=image", "HOME=/app", "http_proxy=http://old.invalid"]
    box = small_image(shutfast, Env=variables, WorkingDir="/app/src")
    script = "echo $PWD $WORD $HOME ${PATH%%:/run*} $http_proxy"
    assert printed(box.sh(script)) == "/app/src image /app /bin:/own"
    assert printed(box.sh("echo $PWD $WORD", "--cwd", "/tmp", "--env", "WORD=own")) == "/tmp own"
    assert printed(box.sh("echo $PWD", "--workspace", workspace)) == str(workspace)


def test_what_an_image_has_in_its_workspace_is_there(shutfast):
    box = small_image(shutfast, entry("workspace/task", "solve\n"))
    assert printed(box.sh("read -r line <task; echo $line")) == "solve"


def test_the_root_is_thrown_away_even_after_shutfast_is_killed(shutfast):
    box, running = small_image(shutfast), store_of(shutfast) / "running"
    image = fingerprint(store_of(shutfast) / "layers")
    with box.start("--", "sh", "-c", "echo >/made >/lib/made; echo began; read -r _") as process:
        assert process.stdout.readline() == b"began\n"
        # Another run leaves a layer that is in use alone.
        assert ending(box.sh("test -e /made")) == ("exited", 1)
        assert len(list(running.glob("*/upper/made"))) == 1
    wait_until(lambda: box.sh(":") and not list(running.iterdir()), "the abandoned layer is removed")
    assert fingerprint(store_of(shutfast) / "layers") == image


def test_collect_removes_the_root_of_a_killed_run_and_of_no_other(shutfast):
    running = store_of(shutfast) / "running"
    with small_image(shutfast).start("--", "sh", "-c", "echo >/made; echo began; read -r _") as process:
        assert process.stdout.readline() == b"began\n"
        assert shutfast.call("image", "collect").output
        assert len(list(running.glob("*/upper/made"))) == 1
        process.kill()
    wait_until(
        lambda: shutfast.call("image", "collect") and not list(running.iterdir()), "the layer is removed"
    )


def test_no_writable_grant_may_reach_the_store(shutfast):
    box = small_image(shutfast)
    assert "the image store" in box.refusal("--write", store_of(shutfast).parent, "--", "sh", "-c", ":")


@pytest.mark.parametrize("named", [True, False], ids=["named", "deleted"])
def test_the_disk_limit_holds_for_the_root(debian, named):
    source = f"""
        import os, time
        files = [open(f"/opt/{{number}}", "wb", buffering=0) for number in range(4)]
        for file in files:
            {named} or os.unlink(file.name)
            file.write(bytes(8 << 20))
        time.sleep(%d)
    """
    assert debian.python(source % 30, "--disk", "16M")["outcome"] == "out_of_disk"
    assert ending(debian.python(source % 0, "--disk", "64M")) == ("exited", 0)


def test_files_in_the_root_take_no_memory(debian):
    script = "head -c 150M /dev/zero >/opt/large && sleep 0.2"
    assert ending(debian.sh(script, "--memory", "100M")) == ("exited", 0)


@pytest.mark.parametrize(
    "step", ["mount", "move_mount", "mount_setattr", "umount2", "capset", "bounding-set"]
)
@pytest.mark.parametrize("answer", ANSWERS)
def test_a_broken_step_is_a_refusal_in_an_image(debian, scratch, step, answer):
    check_refused(debian, scratch, answering(dict.fromkeys(STEPS[step], ANSWERS[answer])))


def test_a_terminal_and_a_secret_work_in_an_image(debian, scratch):
    with on_terminal(debian, "--", "sudo", "sh", "-c", "test -t 0 && echo on-$((1 + 1))") as terminal:
        terminal.expect("on-2")
        assert terminal.exit_status() == 0
    certificate, value = certify(scratch, "site"), unique("value")
    with web.site(certificate) as site:
        box = debian.with_env(SSL_CERT_FILE=certificate[0], KEY=value)
        source = web.fetching(site.url, headers="{'Authorization': os.environ['KEY']}")
        assert printed(box.python(source, "--secret", f"KEY@{site.host}")) == "hello"
    assert site.seen[0].headers["Authorization"] == value


def test_a_server_runs_cells_and_keeps_each_sandboxs_root_apart(with_debian, scratch):
    with Server(with_debian, scratch) as server:
        api = server.start(f'backend = "native"\nimage = "{DEBIAN}"').client()
        sandbox = api.sandbox()
        printed(sandbox.python("kept = 41; open('/opt/own', 'w').close()"))
        assert printed(sandbox.python("import os; print(kept + 1, os.path.exists('/opt/own'))")) == "42 True"
        for other in api.sandbox(), api.fresh:
            assert printed(other.sh("ls /opt; id -u")) == "0"


def test_a_folder_of_the_image_can_be_renamed(debian):
    source = """
        import os
        listing = lambda top: sorted((folder[len(top):], sorted(files)) for folder, _, files in os.walk(top))
        before = listing("/usr/share/perl5")
        os.rename("/usr/share/perl5", "/opt/moved")
        print(len(before) > 1, listing("/opt/moved") == before, os.path.exists("/usr/share/perl5"))
    """
    assert printed(debian.python(source)) == "True True False"
