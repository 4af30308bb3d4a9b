"""The sandbox's own names for files. They are a convenience: a path that goes around them reaches nothing."""

import os
import tempfile
from pathlib import Path

import pytest

from support.command import printed
from support.files import unique
from support.needs import need_program
from support.server import one_user

# Each reads the host's file at `path` by a route that the tracer does not redirect.
AROUND = {
    "a-descriptor": "os.open(path, os.O_RDONLY, dir_fd=os.open('.', os.O_PATH))",
    "a-relative-path": "os.chdir('/'); open(path[1:])",
    "dot-dot": "open('/usr/..' + path)",
    "a-link": "os.symlink('../' * 30 + path, 'link'); open('link')",
    "proc": "open('/proc/self/root' + path)",
    "undumpable": "ctypes.CDLL(None).prctl(4, 0); os.fork() and os._exit(os.wait()[1]); open(path)",
}


@pytest.mark.parametrize("route", AROUND)
@pytest.mark.parametrize("folder", ["/tmp", "/var/tmp", "/dev/shm"])
@one_user
def test_going_around_the_view_reaches_no_file_of_the_host(box, scratch, folder, route):
    with tempfile.NamedTemporaryFile(dir=folder) as canary:
        scratch.own(Path(canary.name))
        statements = f"path = {canary.name!r}\n{AROUND[route]}"
        assert box.attempt(statements) == "EACCES"
        assert box.attempt(statements, "--read", canary.name) == "ok"


@one_user
def test_a_path_that_changes_while_it_is_redirected_reads_nothing_outside(box, scratch):
    canary = scratch.canary()
    source = f"""
        import ctypes, itertools, os, threading
        open("/tmp/own", "w").write("own")
        libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(4096)
        def swap():
            for name in itertools.cycle([b"{canary.path}\\0", b"/tmp/own\\0", b"/etc/passwd\\0"]):
                ctypes.memmove(path, name, len(name))
        threading.Thread(target=swap, daemon=True).start()
        seen = set()
        for _ in range(2000):
            if (file := libc.open(path, 0)) >= 0:
                seen.add(os.read(file, 99))
                os.close(file)
        print(seen)
    """
    seen = printed(box.python(source))
    assert "own" in seen
    assert canary.secret not in seen


def test_a_new_folder_in_the_root_is_private(box):
    folder = Path("/", unique())
    assert printed(box.sh(f"mkdir -p {folder}/a && echo x > {folder}/a/f && cat {folder}/a/f")) == "x"
    assert not folder.exists()


@one_user
def test_scripts_links_and_long_paths_work_by_the_sandboxs_names(box):
    script = """set -e
        python3 -m venv --without-pip /tmp/venv
        printf '#!/tmp/venv/bin/python -u\\nimport sys; print(sys.prefix, *sys.argv)' > /workspace/tool
        chmod +x /workspace/tool; /workspace/tool a b
        ln -s /workspace/tool /tmp/link; cmp /tmp/link tool
        long=/tmp/$(printf '%0200d/' 1 2 3 4 5); mkdir -p $long; echo long > $long/f; mv $long/f $long/g
        cat $long/g; cd /dev/shm; touch made; ls /dev/shm"""
    assert printed(box.sh(script)).splitlines() == ["/tmp/venv /workspace/tool a b", "long", "made"]


@one_user
def test_a_static_program_with_small_stacks_is_redirected_too(box):
    need_program("go")
    source = """package main
        import ("fmt"; "os"; "strings"; "sync")
        func main() {
            var group sync.WaitGroup
            for n := 0; n < 200; n++ {
                group.Add(1)
                go func(n int) {
                    defer group.Done()
                    path := fmt.Sprint("/tmp/", n, strings.Repeat("x", n))
                    os.WriteFile(path, []byte(path), 0o600)
                    if text, _ := os.ReadFile(path); string(text) != path { panic(path) }
                }(n)
            }
            group.Wait()
            fmt.Print("done")
        }"""
    assert printed(box.result("--lang", "go", "--code", "-", stdin=source)) == "done"


@one_user
def test_a_signal_neither_breaks_nor_is_lost_in_a_call_that_the_tracer_makes(box):
    statements = """
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        libc, server = ctypes.CDLL(None), socket.create_server(("127.0.0.1", 0))
        for _ in range(100):
            for path in b"/proc/self/status", b"/etc/os-release", b"/tmp/" + b"./" * 300:
                os.close(libc.open(path, 0))
            socket.create_connection(server.getsockname()).close()
            server.accept()
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == set()
        os.mkfifo("/tmp/fifo")
        assert libc.open(b"/tmp/fifo", 0) == -1
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert box.attempt(statements) == "ok"


def test_a_process_reads_its_own_entries_in_proc_and_nothing_of_the_hosts(box):
    assert box.attempt("open('/proc/self/status').read(); os.listdir('/proc/self/fd')") == "ok"
    for name in "net/tcp", f"task/../../{os.getpid()}/cmdline", f"../{os.getpid()}/cmdline":
        assert box.attempt(f"open('/proc/self/{name}')") == "EACCES"
    through_folder = "os.open(f'../{os.getppid()}/cmdline', 0, dir_fd=os.open('/proc/self', os.O_RDONLY))"
    assert box.attempt(through_folder) == "EACCES"
    assert box.attempt("open(f'/proc/{os.getppid()}/cmdline')") == "EACCES"
    assert "/proc" not in printed(box.sh("cat /proc/self/mountinfo"))


@one_user
def test_ps_lists_the_sandboxs_processes_alone(box):
    need_program("ps")
    script = "sleep 30 & until read name < /proc/$!/comm && [ $name = sleep ]; do :; done; ps -eo comm=; true"
    assert sorted(printed(box.sh(script)).split()) == ["ps", "sh", "sleep"]


@one_user
def test_a_terminal_of_the_host_cannot_be_opened(box, scratch):
    keyboard, device = os.openpty()
    try:
        name = scratch.own(Path(os.ttyname(device)))
        own = "_, own = os.openpty()\n"
        assert box.attempt(f"{own}open(os.ttyname(own), 'w')") == "ok"
        assert box.attempt(f"{own}open('{name}', 'w')") == "EACCES"
    finally:
        os.close(keyboard)
        os.close(device)


@one_user
def test_a_closed_terminals_number_does_not_open_a_later_one(box, scratch):
    source = """
        import os, sys
        keyboard, device = os.openpty()
        name = os.ttyname(device)
        os.close(keyboard), os.close(device)
        print(name, flush=True)
        open(sys.stdin.readline().strip(), "w")
    """
    with box.start("--", "python3", "-c", source.replace("\n        ", "\n")) as process:
        process.stdout.readline()
        keyboard, device = os.openpty()
        name = scratch.own(Path(os.ttyname(device)))
        _, errors = process.communicate(f"{name}\n".encode())
        os.close(keyboard)
        os.close(device)
    assert b"PermissionError" in errors


WATCH = """
libc = ctypes.CDLL(None, use_errno=True)
queue = libc.inotify_init1(0)
if libc.inotify_add_watch(queue, {}.encode(), 0x100) < 0: raise OSError(ctypes.get_errno(), "")
"""


@one_user
def test_only_what_can_be_read_can_be_watched(box, scratch):
    folder = scratch.canary().path.parent
    seen = "open('/tmp/new', 'w')\nassert b'new' in os.read(queue, 99)"
    assert box.attempt(WATCH.format("'/tmp'") + seen) == "ok"
    outside = WATCH.format(repr(f"/usr/..{folder}"))
    assert box.attempt(outside) == "EACCES"
    assert box.attempt(outside, "--read", folder) == "ok"


@one_user
def test_etc_is_the_checked_copy(box):
    assert printed(box.sh("id -un; . /etc/os-release; echo ${ID:+read}")).split() == ["sandbox", "read"]
    # It is the host's own list of users that must not be read.
    assert box.attempt("os.chdir('/etc'); open('passwd')") == "EACCES"
    assert box.attempt("open('/etc/ssh/../passwd-')") == "ENOENT"
