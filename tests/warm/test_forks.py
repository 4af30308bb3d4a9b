"""A fork of the template behaves as a new interpreter, and shares nothing with the next."""

import os
import signal
import textwrap

import pytest

from support.command import ending, printed
from support.host import descendants, is_alive, status, wait_until
from support.server import one_user

PROGRAMS = {
    "main": "import sys; print(__name__, sorted(globals()), sys.argv[1:], sys.path, sys.flags, __spec__)",
    "environment": "import os; print(sorted(os.environ.items()), os.getcwd(), os.getuid(), os.umask(0))",
    "streams": """
        import sys
        for s in sys.stdin, sys.stdout, sys.stderr: print(s, s.errors, s.seekable(), type(s.buffer))
        print(sys.stdin.read(), end="é"); sys.stderr.write("no newline"); sys.stdout.buffer.write(b"raw")
    """,
    "descriptors": "import os; print(sorted(os.listdir('/proc/self/fd')))",
    "signals": "from signal import *; print(*map(getsignal, (2, 13, 15, 17)), pthread_sigmask(0, []))",
    "traceback": "def f():\n    return 1 / 0\nf()",
    "syntax": "print(1)\nif",
    "status": "raise SystemExit(259)",
    "huge": "raise SystemExit(2 ** 70)",
    "hook": "import sys; sys.excepthook = lambda *_: sys.exit(7); 1 / 0",
    "message": "raise SystemExit('why')",
    "interrupt": "raise KeyboardInterrupt",
    "abort": "import os; os.abort()",
    "ending": """
        import atexit, ctypes, sys, threading, time
        class Kept:
            def __del__(self): defined_later()
        kept, unclosed = Kept(), open(2, "w", closefd=False)
        def defined_later(): print("finalised", time.__name__)
        unclosed.write("never flushed")
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
    """,
    "multiprocessing": """
        import multiprocessing
        def double(n): return 2 * n
        if __name__ == "__main__":
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(2) as pool: print(pool.map(double, [1, 2]))
    """,
    "blas": "import numpy; square = numpy.ones((300, 300)); print((square @ square).sum())",
    "children": "import os; print(os.system('exit 3'), os.memfd_create('a'))",
}


def outcome(result):
    return ending(result), result["stdout"], result["stderr"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_warm_run_does_what_a_cold_one_does(api, name):
    fields = {"code": textwrap.dedent(PROGRAMS[name]), "args": ["a b"], "stdin": "in", "env": {"MINE": "1"}}
    warm, cold = api.fresh.run(**fields), api.fresh.run(**fields, profile="cold")
    assert (warm["enforcement"]["warm"], cold["enforcement"]["warm"]) == (True, False)
    assert outcome(warm) == outcome(cold)
    assert warm["enforcement"]["guarantees"] == cold["enforcement"]["guarantees"]


def test_nothing_that_a_run_leaves_is_seen_by_the_next(api):
    code = """
        import os, random, subprocess, sys, multiprocessing
        assert "pandas" in sys.modules
        import numpy, pandas
        others = [name for name in os.listdir("/proc") if name.isdigit() and int(name) > os.getpid()]
        print(hasattr(pandas, "left"), os.path.exists("/tmp/left"), os.listdir(), others, os.getenv("LEFT"))
        print(random.random(), numpy.random.rand(), bytes(multiprocessing.current_process().authkey).hex())
        pandas.left = os.environ["LEFT"] = "yes"
        random.seed(1), numpy.random.seed(1), open("/tmp/left", "w"), open("left", "w")
        subprocess.Popen(["sleep", "100"])
    """
    runs = [printed(api.fresh.python(code)).splitlines() for _ in range(4)]
    assert {found for found, _ in runs} == {"False False [] [] None"}
    assert len({number for _, numbers in runs for number in numbers.split()}) == 12


@one_user
def test_each_tenant_has_a_template_of_its_own(api, stranger):
    first, second, others = (printed(each.fresh.python("print(hash('a'))")) for each in (api, api, stranger))
    assert first == second != others


@one_user
def test_what_only_a_real_start_can_do_gets_one(api):
    files = [{"path": "json.py", "content": "print('mine')"}]
    hidden = api.fresh.python("import json", files=files)
    assert (printed(hidden), hidden["enforcement"]["warm"]) == ("mine", False)
    seeded = api.fresh.python("import sys; print(sys.flags.hash_randomization)", env={"PYTHONHASHSEED": "0"})
    assert (printed(seeded), seeded["enforcement"]["warm"]) == ("0", False)


def test_a_persistent_sandbox_forks_its_interpreter_and_its_scripts(api):
    box, loaded = api.sandbox(), "import sys; print('pandas' in sys.modules)"
    assert box.processes() == []
    cell = box.python(
        f"{loaded}; import socket; server = socket.socket(socket.AF_UNIX); server.bind('/tmp/s')"
    )
    assert (printed(cell), cell["enforcement"]["warm"]) == ("True", True)
    box.python("server.listen()")
    script = f"{loaded}; import socket; socket.socket(socket.AF_UNIX).connect('/tmp/s')"
    for _ in range(3):
        wait_until(lambda: printed(box.python(script, stateful=False)) == "True", "a script is forked")
    assert ending(box.python("while True: pass", limits={"timeout": "200ms"}))[0] == "timeout"
    assert box.python("server.fileno() > 2")["results"] == [{"text/plain": "True"}]
    box.sh("kill -KILL -1")
    assert printed(box.python("print('still works')")) == "still works"


def test_a_fork_has_its_own_limits(api):
    assert ending(api.fresh.python("b'x' * (400 << 20)", limits={"memory": "200M"}))[0] == "out_of_memory"
    assert ending(api.fresh.python("b'x' * (400 << 20)")) == ("exited", 0)
    assert printed(api.fresh.python("print(1)", limits={"pids": 1})) == "1"


def test_a_template_that_dies_is_replaced(own_server):
    api = own_server.start('python.preload = ["decimal"]').client()
    box = api.sandbox()
    box.python("kept = 1")
    assert api.fresh.python("")["enforcement"]["warm"]
    on_host = len(status(own_server.process.pid)["NSpid"].split())
    pythons = [pid for pid in descendants(own_server.process.pid) if "python" in status(pid).get("Name", "")]
    [template] = [pid for pid in pythons if len(status(pid).get("NSpid", "").split()) == on_host]
    os.kill(template, signal.SIGKILL)
    for _ in range(8):
        assert printed(api.fresh.python("print(1)")) == "1"
    assert api.fresh.python("")["enforcement"]["warm"]
    assert printed(box.python("print(kept)")) == "1"
    left = descendants(own_server.process.pid)
    own_server.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, left)), "the template and its forks have ended")


def preloading(shutfast, scratch, source):
    module = scratch.file("lib/module.py", textwrap.dedent(source))
    return shutfast.with_options(
        "--read", module.parent, "--env", f"PYTHONPATH={module.parent}", "--preload", "module"
    )


def test_the_template_sees_no_more_than_a_sandbox_and_leaves_nothing(shutfast, scratch, workspace):
    canary, granted = scratch.canary(), scratch.canary("ws/granted")
    source = f"""
        import os, socket
        seen = [*map(os.path.exists, ["{canary.path}", "/workspace/granted", "{granted.path}"])]
        assert os.getuid() != 0
        seen += ["CANARY" in os.environ, len(socket.if_nameindex()), os.access(__file__, os.W_OK)]
        open("/tmp/{canary.secret}", "w").close()
    """
    box = preloading(shutfast, scratch, source).with_env(CANARY=1)
    result = box.python("import module, os; print(module.seen, os.listdir('.'))", "--workspace", workspace)
    assert printed(result) == "[False, False, False, False, 1, False] ['granted']"
    assert not os.path.exists(f"/tmp/{canary.secret}")


@one_user
@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("import absent", "No module named 'absent'"),
        ("import os; os._exit(0)", "Python ended"),
        ("kept = open(__file__)", "keeps a file"),
        ("import subprocess; subprocess.Popen(['sleep', '9'])", "starts a process"),
        ("import sys; print('no licence', file=sys.stderr); sys.exit(1)", "no licence"),
        ("import mmap; kept = mmap.mmap(-1, 1)", "shared memory"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[60]).start()", "starts a thread"),
    ],
)
def test_a_preload_that_fails_or_could_not_be_forked_is_refused(shutfast, scratch, source, named):
    assert named in preloading(shutfast, scratch, source).refusal("--", "python3", "-c", "")


def test_a_template_that_is_still_importing_dies_with_its_launcher(shutfast, scratch, sleeper):
    box = preloading(shutfast, scratch, f"import os; os.system('{sleeper}')")
    with box.start("--", "python3", "-c", "") as launcher:
        sleeper.wait_for(1)
        started = descendants(launcher.pid)
        launcher.kill()
        wait_until(lambda: not any(map(is_alive, started)), "the template and its children have gone")


@one_user
def test_nothing_is_preloaded_from_a_writable_path(shutfast, scratch, own_server):
    box = preloading(shutfast, scratch, "")
    assert box.python("")["enforcement"]["warm"]
    assert "No module named" in box.refusal("--write", scratch.folder("lib/inner"), "--", "python3", "-c", "")
    lib = scratch.path / "lib"
    own_server.configure(f"""
        profiles.writer.filesystem.write = ["{lib}"]
        [profiles.reader]
        filesystem.read = ["{lib}"]
        env.PYTHONPATH = "{lib}"
        python.preload = ["module"]
    """)
    assert "profile `reader`: nothing ran: python.preload failed" in own_server.refusal()


@pytest.mark.parametrize(
    ("sabotage", "named"),
    [
        ("skip(lambda name, given: name == 'capset')", "CapPrm"),
        ("skip(lambda name, given: name == 'syscall' and given[0] != 446)", "filter is not in force"),
        ("skip(lambda name, given: name == 'syscall' and given[0] == 446)", "Landlock is not in force"),
        ("skip(lambda name, given: name == 'setns' and kind(given[0]) == 0x40000000)", "net namespace"),
        ("skip(lambda name, given: name == 'setns' and kind(given[0]) == 0x08000000)", "ipc namespace"),
        ("resource.setrlimit = lambda *_: None", "limits"),
        ("skip(lambda name, given: name == 'setns' and kind(given[0]) == 0x04000000)", "uts namespace"),
        ("os.closerange = lambda *_: None", "no file of the template's"),
    ],
)
def test_a_fork_that_is_not_fully_confined_gets_no_code(shutfast, scratch, workspace, sabotage, named):
    source = """
        import __main__ as template, fcntl, os, resource
        def kind(namespace): return fcntl.ioctl(namespace, 0xB703)
        def skip(is_skipped, call=template.call):
            template.call = lambda name, *given: 0 if is_skipped(name, given) else call(name, *given)
    """
    box = preloading(shutfast, scratch, textwrap.dedent(source) + sabotage).with_options(
        "--workspace", workspace
    )
    said = box.refusal("--", "python3", "-c", "open('ran', 'w')", code="isolation_unavailable")
    assert named in said
    assert list(workspace.iterdir()) == []
