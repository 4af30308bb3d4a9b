"""What differs between kernels, in few enough runs for an emulator. scripts/vm-suite runs it on three.

The conformance suite tries each of these alone and beside its control.
"""

import json
import os
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import pytest

from conformance.test_answered_calls import observe
from conformance.test_filesystem import CHANGES, grantable, unredirected
from conformance.test_processes import REACHES
from support.command import ending, printed
from support.files import fingerprint
from support.hosts import FILTERED, HOSTS, chosen
from support.listeners import KINDS, listen
from support.server import one_user
from support.small_image import small_image
from support.syscalls import answering, landlock_abi
from support.users import USERS

TRY_EACH = """
import ctypes, json, os, resource, signal, socket, sys
def works(statements):
    try:
        exec(statements, globals())
    except OSError:
        return False
    return True
print(*[name for name, statements in json.load(sys.stdin).items() if works(statements)])
"""


@pytest.fixture
def scratch(scratch):
    return scratch.given_to(USERS[-1])


@pytest.fixture(params=["native", "landlock"] if landlock_abi() else ["native"])
def box(request, shutfast, host):
    return shutfast.with_options("--backend", request.param).under(HOSTS[host])


def test_the_kernel_is_the_one_that_was_declared():
    assert landlock_abi() == int(os.environ.get("SHUTFAST_TEST_ABI", landlock_abi()))


@pytest.mark.parametrize(("user", "host"), list(zip(USERS[::-1], cycle(chosen("plain")))), ids=str)
def test_every_wall_holds_at_once(box, scratch, sleeper):
    tries = {"read-outside": f"open('{unredirected(scratch.canary().path)}')"}
    for name, change in CHANGES.items():
        for place in "outside", "read", "write":
            path = unredirected(scratch.canary(f"{place}/{name}").path)
            tries[f"{name}-{place}"] = f"path = '{path}'\n{change}"
    before = [fingerprint(scratch.path / place) for place in ("outside", "read")]
    with sleeper.on_host(scratch.owner) as canary, ExitStack() as stack:
        listeners = {kind: stack.enter_context(listen(kind, scratch.folder(kind))) for kind in KINDS}
        tries |= {kind: listener.dial for kind, listener in listeners.items()}
        tries |= {name: f"pid = {canary.pid}\n{reach}" for name, reach in REACHES.items()}
        tries["signal-child"] = "os.kill(os.posix_spawn('/bin/sleep', ['sleep', '30'], {}), signal.SIGKILL)"
        grants = ["--read", scratch.path / "read", "--write", scratch.path / "write"]
        result = box.result(*grants, "--", "python3", "-S", "-c", TRY_EACH, stdin=json.dumps(tries))
        assert [kind for kind, listener in listeners.items() if listener.was_reached()] == []
    report = result["enforcement"]
    granted = {f"{name}-write" for name in grantable(report["backend"])}
    # A datagram to the sandbox's own loopback is sent, and goes nowhere.
    assert set(printed(result).split()) - {"udp"} == granted | {"signal-child"}
    assert [fingerprint(scratch.path / place) for place in ("outside", "read")] == before
    assert report["isolation"] == "full"
    assert ("landlock" in report["guarantees"]["filesystem"]["by"]) == bool(landlock_abi())


WATCH = """
libc = ctypes.CDLL(None)
if libc.inotify_add_watch(libc.inotify_init1(0), {!r}.encode(), 0x100) < 0: raise OSError
"""
SERVE = "s = socket.socket({}); s.bind({!r}); s.listen(); socket.socket(s.family).connect(s.getsockname())"
WORK_WITHOUT_NAMESPACES = {
    "tmp": "open('/tmp/a', 'w'); os.rename('/tmp/a', '/dev/shm/a')",
    "proc": "open('/proc/self/status').read()",
    "terminal": "open(os.ttyname(os.openpty()[1]), 'w')",
    "watch": WATCH.format("/workspace"),
    "tcp": SERVE.format("", ("127.0.0.1", 0)),
    "unix": SERVE.format("socket.AF_UNIX", "/workspace/own.socket"),
    "beside-hidden": "os.mkdir('new'); open('new/a', 'w').write('x'); os.rename('new/a', 'a')",
    "new-program": "open('true', 'wb').write(open('/bin/true', 'rb').read()); os.chmod('true', 0o700); "
    "os.posix_spawn('./true', ['true'], {})",
}


@one_user
@pytest.mark.parametrize("host", ["plain"])
def test_what_stands_in_for_namespaces_works_and_opens_nothing_more(box, scratch, workspace):
    hidden, kept = scratch.canary("ws/.env"), scratch.canary("ws/data/kept")
    keyboard, device = os.openpty()
    terminal = scratch.own(Path(os.ttyname(device)))
    with listen("unix-path", workspace) as listener:
        walls = {
            "hidden": f"if open('.env').read() != {hidden.secret!r}: raise OSError",
            "hidden-linked": "os.link('.env', 'link')",
            "hidden-moved": "os.rename('.env', 'moved')",
            "hidden-emptied": "os.truncate('.env', 0)",
            "read-only": "open('data/kept', 'w')",
            "read-only-emptied": "os.open('data/kept', os.O_RDONLY | os.O_TRUNC)",
            "read-only-moved": "os.rename('data', 'moved')",
            "host-socket": listener.dial,
            "host-watch": WATCH.format(unredirected(scratch.folder("outside"))),
            "host-process": f"open('/proc/{os.getpid()}/cmdline')",
        }
        # Under `native`, that name is one of the sandbox's own terminals.
        if "landlock" in box.options:
            walls["host-terminal"] = f"open('{terminal}', 'w')"
        tries = json.dumps(WORK_WITHOUT_NAMESPACES | walls)
        grants = ["--workspace", workspace, "--read", kept.path.parent]
        result = box.result(*grants, "--", "python3", "-S", "-c", TRY_EACH, stdin=tries)
        assert not listener.was_reached()
    os.close(keyboard)
    os.close(device)
    assert printed(result).split() == list(WORK_WITHOUT_NAMESPACES)
    assert [hidden.path.read_text(), kept.path.read_text()] == [hidden.secret, kept.secret]


@one_user
@pytest.mark.parametrize("host", chosen("plain"))
def test_every_limit_holds(box, host):
    hog = "dd if=/dev/zero bs={} count=1 | {{ sleep {}; }}"
    result = box.sh(hog.format("64M", 30), "--memory", "32M")
    assert ending(result) == ("out_of_memory", 137)
    if "SHUTFAST_TEST_CGROUP" in os.environ:
        holder = "cgroup v2" if host == "delegated" else "supervisor"
        assert result["enforcement"]["guarantees"]["memory"]["by"] == [holder]
    assert ending(box.sh(hog.format("8M", 0.2), "--memory", "32M")) == ("exited", 0)
    forks = "for n in $(seq 20); do sleep 30 & echo $n; done"
    assert 4 <= len(box.sh(forks, "--pids", "10")["stdout"].split()) < 10
    if host == "delegated":
        busy = box.sh("while :; do :; done", "--cpus", "0.1", "--timeout", "1s")
        assert ending(busy) == ("timeout", 124)
        assert busy["usage"]["cpu_ms"] < 0.25 * busy["duration_ms"]
        assert list(Path(os.environ["SHUTFAST_TEST_CGROUP"]).rglob("shutfast-*")) == []


SLOW_START = """
    import os, subprocess
    os.mkfifo("gate")
    held = b"x" * (80 << 20)
    subprocess.Popen("sleep 1.5; echo > gate", shell=True)
    # The child waits to open this, between vfork and exec.
    wait = os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[wait])
"""
REAL_COPY = """
    import os, time
    held = bytearray(b"x") * (80 << 20)
    if os.fork() == 0:
        held[::4096] = bytes(len(held) // 4096)
    time.sleep(20)
"""


@one_user
@pytest.mark.parametrize("host", ["plain"])
def test_a_child_that_is_slow_to_start_is_told_from_a_copy(box):
    assert ending(box.python(SLOW_START, "--memory", "128M")) == ("exited", 0)
    assert box.python(REAL_COPY, "--memory", "128M")["outcome"] == "out_of_memory"


@one_user
def test_without_namespaces_landlock_confines_or_nothing_runs(shutfast, workspace):
    shutfast = shutfast.under(answering(FILTERED))
    done = shutfast.run("--json", "--workspace", workspace, "--", "touch", workspace / "marker")
    assert (workspace / "marker").exists() == bool(landlock_abi())
    if landlock_abi():
        assert done.result["enforcement"]["backend"] == "landlock"
    else:
        assert "lsm=" in done.refusal("isolation_unavailable")
        assert "add lsm=landlock," in shutfast.call("doctor").stdout


@one_user
def test_calls_are_answered_in_the_kernels_place(shutfast, workspace):
    source = """
        see('openat2', lambda: text('file', O_CREAT, 0o600, BENEATH))
        see('setuid', lambda: text('setuid', O_CREAT, 0o4700))
        see('setgid folder', lambda: os.chmod('.', 0o2755))
        see('memory', lambda: os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE'))
    """
    for backend in ["native", "landlock"] if landlock_abi() else ["native"]:
        seen = observe(shutfast, source, "--backend", backend, "--workspace", workspace)
        assert list(seen.values()) == ["", "EPERM", None, 1 << 30]


@pytest.mark.parametrize(("user", "host"), list(zip(USERS[::-1], cycle(chosen("plain")))), ids=str)
def test_an_image_is_a_writable_root_or_is_refused_by_name(shutfast, host, workspace):
    box = small_image(shutfast).under(HOSTS[host])
    words = ["--workspace", workspace, "--", "sh", "-c", "echo >>/lib/new >made && test -s made"]
    if landlock_abi():
        assert ending(box.result(*words)) == ("exited", 0)
    else:
        assert "needs Landlock" in box.refusal(*words, code="isolation_unavailable")
