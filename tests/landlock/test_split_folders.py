"""Hidden and read-only paths inside a writable folder, for which Landlock has no rule of its own."""

import pytest

from support.command import PATIENCE, printed
from support.files import fingerprint, unique
from support.needs import need_program
from support.server import one_user

pytestmark = one_user
SECRET = unique("secret")


@pytest.fixture
def box(box, scratch, workspace):
    scratch.file("ws/.env", SECRET)
    scratch.file("ws/a/data/kept", "kept")
    scratch.folder("ws/src")
    return box.with_options("--workspace", workspace, "--read", workspace / "a/data")


def test_ordinary_work_goes_on_beside_them(box, workspace):
    need_program("gcc")
    script = """set -e; umask 027
        mkdir -p build/deep a/new; echo 'int main(void) { return 0; }' > main.c; gcc main.c -o build/deep/main
        build/deep/main; printf '#!/bin/sh\\necho ran $1' > run; chmod +x run; ./run it
        ln main.c hard; ln -s main.c soft; mv hard src; mv src/hard a/new; cmp soft a/new/hard; mkfifo pipe
        rm -r src build; mkdir src; cat a/data/kept > src/copy; cat src/copy"""
    assert printed(box.sh(script)) == "ran it\nkept"
    assert (workspace / "main.c").stat().st_mode & 0o777 == 0o640
    assert printed(box.result("--", "./run", "again")) == "ran again"


def test_a_project_with_a_hidden_file_can_be_copied(box):
    copies = printed(box.sh("cp -r . /tmp/copy && cp -a . /tmp/kept && cat /tmp/*/.env"))
    assert copies.splitlines() == ["# This file is hidden from the sandbox."] * 2


def test_the_private_tmp_can_be_cleared(shutfast):
    assert printed(shutfast.sh("touch /tmp/a; rm -r /tmp/* && ls /tmp", "--backend", "landlock")) == ""


# `folder` is a descriptor of the workspace, so that nothing is redirected.
READS = {
    "directly": "os.open('.env', 0, dir_fd=folder)",
    "through-a-link": "os.symlink('../.env', 'src/link') or os.open('src/link', 0)",
    "through-proc": "os.open(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}', 0)",
    "by-a-hard-link": "os.link('.env', 'src/hard') or os.open('src/hard', 0)",
    "by-a-hard-link-beside-it": "os.link('.env', 'hard') or os.open('hard', 0)",
    "by-a-link-to-a-descriptor": "os.link(f'/proc/self/fd/{os.open(\".env\", os.O_PATH)}', 'hard', "
    "src_dir_fd=folder) or os.open('hard', 0)",
    "after-a-rename": "os.rename('.env', 'moved') or os.open('moved', 0)",
    "for-writing-too": "os.open('.env', os.O_RDWR)",
    "undumpable": "ctypes.CDLL(None).prctl(4, 0) or (os.fork() and os._exit(os.wait()[1])) "
    "or os.open('.env', 0)",
}


@pytest.mark.parametrize("route", READS)
def test_no_route_reads_a_hidden_file(box, workspace, route):
    source = f"import ctypes, os\nfolder = os.open('.', os.O_PATH)\nprint(os.read({READS[route]}, 99))"
    assert SECRET not in box.python(source)["stdout"]
    (workspace / "src/link").unlink(missing_ok=True)
    assert SECRET in box.python(source, "--hide", "!.env")["stdout"]


CHANGES = [
    "echo x > a/data/kept",
    "touch a/data/new",
    "mkdir a/data/new",
    "ln -s x a/data/new",
    "rm a/data/kept",
    "chmod 600 a/data/kept",
    "mv a/data a/moved",
    "mv a moved",
    "touch new; mv new a/data/kept",
    "ln a/data/kept hard && echo x > hard",
    "ln -s a/data/new link && echo x > link",
]


@pytest.mark.parametrize("change", CHANGES)
def test_no_route_changes_a_read_only_path(box, workspace, change):
    before = fingerprint(workspace / "a/data")
    assert box.sh(change)["exit_code"] != 0
    assert fingerprint(workspace / "a/data") == before
    printed(box.sh(f"rm -f link; {change}", "--write", workspace / "a/data", "--hide", "!.env"))


def test_the_tracer_opens_nothing_outside_for_the_workload(box, scratch, workspace):
    canary = scratch.canary().path
    before = fingerprint(canary.parent)
    (workspace / "out").symlink_to(canary.parent)
    attempts = [
        "open('out/canary')",
        "open('out/new', 'w')",
        "os.mkdir('out/made')",
        "os.remove('out/canary')",
    ]
    for statement in [*attempts, "os.rename('out/canary', 'here')", "os.listdir('out')"]:
        assert box.attempt(statement) == "EACCES"
    assert box.attempt("os.link('out/canary', 'here')") == "EXDEV"
    assert fingerprint(canary.parent) == before
    assert box.attempt("\n".join(attempts), "--write", canary.parent) == "ok"


def test_a_link_that_changes_while_it_is_checked_shows_no_hidden_file(box):
    source = """
        import os, threading
        open("own", "w").write("own")
        def swap():
            while True:
                for target in "../own", "../.env":
                    os.symlink(target, "src/next")
                    os.rename("src/next", "src/link")
        os.symlink("../own", "src/link")
        threading.Thread(target=swap, daemon=True).start()
        print({open("src/link").read() for _ in range(500)})
    """
    seen = printed(box.python(source))
    assert "own" in seen
    assert SECRET not in seen


@pytest.mark.parametrize("moved", ["replaced", "renamed"])
def test_a_secret_that_the_host_saves_again_stays_hidden(box, scratch, workspace, moved):
    with box.start("--", "sh", "-c", "echo ready; read go; cat .env backup; echo read") as process:
        assert process.stdout.readline() == b"ready\n"
        if moved == "renamed":
            (workspace / ".env").rename(workspace / "backup")
        scratch.file("ws/saved", SECRET).rename(workspace / ".env")
        output, _ = process.communicate(b"go\n", timeout=PATIENCE)
    assert output.endswith(b"read\n")
    assert SECRET.encode() not in output


def test_a_renamed_secret_stays_hidden_when_the_folder_above_it_is_locked(box, scratch, workspace):
    scratch.file("ws/sub/keys/key", SECRET)
    script = f"echo ready; read go; cd sub/moved; chmod 0 {workspace}/sub; cat key; chmod 700 {workspace}/sub"
    with box.start("--hide", "keys/", "--", "sh", "-c", script) as process:
        assert process.stdout.readline() == b"ready\n"
        (workspace / "sub/keys").rename(workspace / "sub/moved")
        output, errors = process.communicate(b"go\n", timeout=PATIENCE)
    assert (output, b"Permission denied" in errors) == (b"", True)


def test_a_folder_that_is_named_like_a_deleted_workspace_is_not_the_workspace(box, scratch):
    other = scratch.folder("ws (deleted)")
    before = fingerprint(other)
    assert box.attempt("open('../ws (deleted)/new', 'w')") == "EACCES"
    assert box.attempt("os.chmod('../ws (deleted)', 0o777)") == "EPERM"
    assert fingerprint(other) == before


def test_copies_of_programs_stay_within_the_disk_limit(box):
    rerun = "cp /bin/true tool; truncate -s 4M tool; for n in 1 2 3 4 5 6 7 8 9; do touch tool; ./tool; done"
    printed(box.sh(f"set -e; {rerun}", "--disk", "16M"))
    assert "No space left" in box.sh("cp tool big; truncate -s 200M big; ./big", "--disk", "16M")["stderr"]


def test_a_file_is_made_through_a_link_that_leads_nowhere(box):
    assert printed(box.sh("ln -s later link; echo made > link; cat later")) == "made"


def test_job_control_does_not_make_a_call_run_twice(box):
    source = """
        import os, signal, time
        parent = os.getpid()
        if (child := os.fork()) == 0:
            while True:
                for number in signal.SIGSTOP, signal.SIGCONT:
                    os.kill(parent, number)
                time.sleep(0.001)
        files = {os.open(f"new-{n}", os.O_CREAT | os.O_EXCL | os.O_WRONLY) for n in range(300)}
        os.kill(child, signal.SIGKILL)
        print(max(files))
    """
    assert printed(box.python(source)) == "302"
