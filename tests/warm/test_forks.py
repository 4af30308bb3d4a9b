"""A fork of the template behaves as a new interpreter, and shares nothing with the next."""

import os
import signal
import subprocess
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import ending, printed
from support.host import descendants, is_alive, wait_until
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
    "threads": """
        import signal, threading, time
        signal.signal(signal.SIGUSR1, lambda *_: print("signalled"))
        other = threading.Thread(target=signal.pthread_kill, args=[threading.get_ident(), signal.SIGUSR1])
        other.start(), other.join(), time.sleep(0.01)
    """,
    "cpu": """
        import ctypes, os
        for cpu in sorted(os.sched_getaffinity(0))[:2]:
            os.sched_setaffinity(0, [cpu]); print(ctypes.CDLL(None).sched_getcpu() == cpu)
    """,
    "recursion": """
        import sys, threading
        def depth():
            try: return 1 + depth()
            except RecursionError: return 0
        print(sys.getrecursionlimit(), depth())
        sys.setrecursionlimit(2000)
        print(depth())
        thread = threading.Thread(target=lambda: print(depth()))
        thread.start(), thread.join()
        sys.setrecursionlimit(2 ** 31 - 1)
        unclosed = open(1, "w", closefd=False); unclosed.write("never flushed")
    """,
    "broken-hook": "import sys\nsys.excepthook = lambda *_: [][print(sys.exc_info()) or 0]\n1 / 0",
    "last-error": "import atexit, sys; atexit.register(lambda: print(sys.last_value)); 1 / 0",
    "disabled": """
        import builtins, os
        os._exit = os.kill = builtins.getattr = builtins.type = None
        raise SystemExit(3)
    """,
    "dead-proxy": """
        import weakref
        proxy, unclosed = weakref.proxy(set()), open(1, "w", closefd=False)
        unclosed.write("never flushed")
    """,
    "daemon": """
        import threading, time
        class Slow:
            def __del__(self, sleep=time.sleep): sleep(0.05)
        def spin():
            while going: time.sleep(0.001)
        slow, going = Slow(), True
        threading.Thread(target=spin, daemon=True).start()
    """,
    "stack": "import sys, json; sys.setrecursionlimit(9999); print(len(json.loads('[' * 1400 + ']' * 1400)))",
    "parent": "import os; print(os.getppid(), os.getsid(0) == os.getpid())",
}


def outcome(result):
    return ending(result), result["stdout"], result["stderr"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_warm_run_does_what_a_cold_one_does(api, name):
    fields = {"code": textwrap.dedent(PROGRAMS[name]), "args": ["a b"], "stdin": "in", "env": {"MINE": "1"}}
    cold = api.fresh.run(**fields, profile="cold")
    assert not cold["enforcement"]["warm"]
    for profile in "default", "plain":
        warm = api.fresh.run(**fields, profile=profile)
        # With no preload, code that names /proc gets a new Python.
        assert warm["enforcement"]["warm"] == (profile == "default" or name != "descriptors")
        assert outcome(warm) == outcome(cold)
        assert warm["enforcement"]["guarantees"] == cold["enforcement"]["guarantees"]


COULD_TELL = {
    "stack": "import traceback; traceback.print_stack()",
    "tracing": "import sys; sys.settrace(lambda frame, *_: print(frame.f_code.co_name))",
    "loaded": "import sys; assert 'heapq' not in sys.modules",
    "banned": "import sys; sys.meta_path.clear(); import heapq",
    "submodule": "import collections; collections.abc.Mapping",
    "nul": "print(1)\0",
}


@one_user
@pytest.mark.parametrize("name", COULD_TELL)
def test_with_no_preload_code_that_could_tell_gets_a_new_python(api, name):
    as_file = {"command": ["python3", "a.py"], "files": [{"path": "a.py", "content": COULD_TELL[name]}]}
    for fields in {"code": COULD_TELL[name]}, as_file:
        plain, cold = (api.fresh.run(**fields, profile=profile) for profile in ("plain", "cold"))
        assert (outcome(plain), plain["enforcement"]["warm"]) == (outcome(cold), False)


@one_user
def test_a_job_gets_its_own_file_in_place_of_one_that_the_template_uses(api):
    files = [{"path": "ctypes.py", "content": "print('mine')"}]
    result = api.fresh.python("import ctypes", files=files, profile="plain")
    assert (printed(result), result["enforcement"]["warm"]) == ("mine", True)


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
    for code, is_warm in ("\npass", True), ("\n  pass", False):
        assert api.fresh.run(command=["python3", "-c", code])["enforcement"]["warm"] == is_warm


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


def test_a_fork_that_has_waited_has_its_pages_and_is_not_charged_for_them(api):
    code = """
        import resource, time
        faults, before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.process_time()
        print(faults > 5000, before)
        raise SystemExit(3)
    """

    def is_spared():
        time.sleep(0.3)
        result = api.fresh.python(code)
        assert (ending(result), result["notes"]) == (("exited", 3), [])
        has_copied, seconds_before = result["stdout"].split()
        return has_copied == "True" and result["usage"]["cpu_ms"] < float(seconds_before) * 1000

    wait_until(is_spared, "a fork has copied its pages while it waited")


def test_a_fork_has_its_own_limits(api):
    hog = "import time; held = b'x' * (400 << 20); time.sleep(30)"
    assert ending(api.fresh.python(hog, limits={"memory": "200M"}))[0] == "out_of_memory"
    assert ending(api.fresh.python("b'x' * (400 << 20)")) == ("exited", 0)
    assert printed(api.fresh.python("print(1)", limits={"pids": 1})) == "1"


def test_a_template_that_dies_is_replaced(own_server):
    api = own_server.start('python.preload = ["decimal"]').client()
    box = api.sandbox()
    box.python("kept = 1")
    assert api.fresh.python("")["enforcement"]["warm"]
    [template] = own_server.children_named("python")
    os.kill(template, signal.SIGKILL)
    for _ in range(8):
        assert printed(api.fresh.python("print(1)")) == "1"
    wait_until(lambda: api.fresh.python("")["enforcement"]["warm"], "Python is forked again")
    assert printed(box.python("print(kept)")) == "1"
    left = descendants(own_server.process.pid)
    own_server.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, left)), "the template and its forks have ended")


@one_user
def test_a_template_in_use_is_replaced_with_one_that_has_another_seed(own_server):
    api, seeds = own_server.start('server.template_lifetime = "200ms"').client(), set()

    def note_seed():
        result = api.fresh.python("print(hash('a'))")
        if result["enforcement"]["warm"]:
            seeds.add(printed(result))
        return len(seeds) > 1

    wait_until(note_seed, "a fork has another hash seed")
    wait_until(lambda: len(own_server.children_named("python")) == 1, "the old template has ended")


@one_user
def test_a_package_that_is_installed_meanwhile_is_found(own_server, scratch):
    venv = scratch.path / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    api = own_server.start(f'python.interpreter = "{venv}/bin/python"').client()
    code = "import sys; print(hasattr(sys, 'installed'))"
    assert printed(api.fresh.python(code)) == "False"
    wait_until(lambda: api.fresh.python(code)["pooled"], "the pool is in use")
    wait_until(lambda: len(own_server.first_processes()) > 0, "a sandbox waits")
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "new.pth").write_text("import sys; sys.installed = True\n")
    assert printed(api.fresh.python(code)) == "True"
    wait_until(lambda: api.fresh.python(code)["enforcement"]["warm"], "Python is forked again")


def serving_preloaded(own_server, scratch, source):
    module = scratch.file("lib/module.py", textwrap.dedent(source))
    config = f"""
        filesystem.read = ["{module.parent}"]
        env.PYTHONPATH = "{module.parent}"
        python.preload = ["module"]
        server.pool = 0
    """
    return own_server.start(config).client()


@one_user
def test_a_template_that_dies_while_it_forks_leaves_no_sandbox(own_server, scratch):
    flag = scratch.folder("lib/flags") / "wait"
    source = f"""
        import os, time
        def wait():
            while os.path.exists("{flag}"): time.sleep(0.01)
        os.register_at_fork(before=wait)
    """
    api = serving_preloaded(own_server, scratch, source)
    [template] = own_server.children_named("python")
    flag.touch()
    with ThreadPoolExecutor() as threads:
        run = threads.submit(api.fresh.python, "print(1)")
        wait_until(lambda: set(descendants(template)) - {template}, "the template has begun to fork")
        os.kill(template, signal.SIGKILL)
        flag.unlink()
        assert printed(run.result()) == "1"
    wait_until(lambda: not own_server.first_processes(), "the sandbox has ended")


@one_user
def test_a_template_whose_forks_fail_is_logged_once(own_server, scratch):
    flag = scratch.folder("lib/flags") / "fail"
    source = f"""
        import os
        os.register_at_fork(after_in_child=lambda: os.path.exists("{flag}") and os._exit(1))
    """
    api = serving_preloaded(own_server, scratch, source)
    flag.touch()
    for _ in range(3):
        result = api.fresh.python("print(1)")
        assert (printed(result), result["enforcement"]["warm"]) == ("1", False)
    own_server.stop()
    assert sum("forked Python" in line["message"] for line in own_server.log()) == 1


@one_user
def test_a_profile_that_can_write_to_the_host_starts_python_afresh(own_server, workspace):
    api = own_server.start(f'filesystem.workspace = "{workspace}"').client()
    assert not api.fresh.python("")["enforcement"]["warm"]
    assert own_server.children_named("python") == []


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


def test_the_template_sees_no_process_of_the_hosts(shutfast, scratch):
    source = f"""
        import os
        def exists(pid):
            try: os.kill(pid, 0)
            except OSError as error: return isinstance(error, PermissionError)
            return True
        listed = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        seen = [listed == [os.getpid()], exists(os.getpid()), exists({os.getpid()})]
    """
    result = preloading(shutfast, scratch, source).python("import module; print(module.seen)")
    assert printed(result) == "[True, True, False]"


def test_a_template_has_the_memory_limit(shutfast, scratch):
    box = preloading(shutfast, scratch, "kept = b'x' * (100 << 20)")
    assert box.python("", "--memory", "200M")["enforcement"]["warm"]
    assert "memory limit of 50M" in box.refusal("--memory", "50M", "--", "python3", "-c", "")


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
    ("skipped", "named"),
    [
        ("name == 'capset'", "CapPrm"),
        ("name == 'prctl' and given[0] == 24", "CapBnd"),
        ("name == 'syscall' and given[0] in (277, 317)", "filter is not in force"),
        ("name == 'syscall' and given[0] == 446", "Landlock is not in force"),
        ("name == 'setns' and kind(given[0]) == 0x40000000", "net namespace"),
        ("name == 'setns' and kind(given[0]) == 0x08000000", "ipc namespace"),
        ("name == 'prlimit'", "limits"),
        ("name == 'setns' and kind(given[0]) == 0x04000000", "uts namespace"),
        ("name == 'syscall' and given[0] == 436", "no file of the template's"),
    ],
)
def test_a_fork_that_is_not_fully_confined_gets_no_code(shutfast, scratch, workspace, skipped, named):
    source = f"""
        import __main__ as template, fcntl
        def kind(namespace): return fcntl.ioctl(namespace, 0xB703)
        def step(name, *given, real=template.confine.step):
            return real("getpid") if {skipped} else real(name, *given)
        template.confine.step = step
    """
    box = preloading(shutfast, scratch, source).with_options("--workspace", workspace)
    said = box.refusal("--", "python3", "-c", "open('ran', 'w')", code="isolation_unavailable")
    assert named in said
    assert list(workspace.iterdir()) == []
