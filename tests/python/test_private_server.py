"""The server that the package starts when it is given none."""

import gc
import os
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shutfast
from shutfast import InvalidRequestError, Sandbox, ServerUnavailableError
from support.host import descendants, is_alive, read_until, status, wait_until
from support.syscalls import without_any_back_end
from support.users import USERS


def servers(parent=None):
    def is_server(pid):
        try:
            return b"\0serve\0--private\0" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    parent = parent or os.getpid()
    return {pid for pid in descendants(parent) if is_server(pid) and status(pid).get("PPid") == str(parent)}


@pytest.fixture
def temporary(scratch, monkeypatch):
    """Where new servers keep their state. The folder is also a grant that makes a policy new."""
    monkeypatch.setenv("TMPDIR", str(scratch.folder("t")))
    return scratch.folder("t")


def test_one_policy_has_one_server(workspace):
    before = servers()
    with Sandbox(workspace=workspace, timeout=5):
        shutfast.run(command=["true"], workspace=workspace, gate={"deny": ["rm"]})
        assert len(servers() - before) == 1


def test_servers_that_are_not_in_use_do_not_pile_up(box):
    for pids in range(100, 112):
        shutfast.run(command=["true"], pids=pids)
    gc.collect()
    wait_until(lambda: len(servers()) <= 5, "the others have ended")
    assert box.run(command=["true"]).ok


def test_no_other_user_can_reach_it(temporary, workspace):
    with Sandbox(workspace=workspace):
        [address] = temporary.glob("*/socket")
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
        dial = f"import socket; socket.socket(socket.AF_UNIX).connect({str(address)!r})"
        for user in USERS:
            tried = subprocess.run(["/usr/bin/python3", "-c", dial], capture_output=True, **user.credentials)
            assert (b"PermissionError" in tried.stderr) == (user.uid != os.geteuid())


def test_it_wants_its_token_even_from_its_own_user(temporary, workspace):
    with Sandbox(workspace=workspace) as box, socket.socket(socket.AF_UNIX) as wire:
        wire.connect(str(next(temporary.glob("*/socket"))))
        wire.sendall(b"GET /v1/sandboxes HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert wire.recv(12) == b"HTTP/1.1 401"
        assert box.list_files() == []


@pytest.mark.parametrize("ending", ["exit", "kill", "kill beside a fork"])
def test_it_dies_with_its_parent_and_leaves_nothing(program, temporary, sleeper, ending):
    source = f"""if True:
        import os, sys, shutfast
        box = shutfast.Sandbox()
        box.run("setsid {sleeper} > /dev/null 2>&1 &", language="sh")
        if {"fork" in ending} and os.fork() == 0:
            sys.exit(sys.stdin.read())
        print("ready", flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        read_until(parent.stdout, b"ready\n")
        sleeper.wait_for(1)
        [server] = servers(parent.pid)
        assert list(temporary.iterdir())
        parent.stdin.close() if ending == "exit" else parent.kill()
        wait_until(lambda: not is_alive(server), "the server has gone")
        sleeper.wait_for(0)
        assert list(temporary.iterdir()) == []


def test_a_forked_child_can_run_code_and_harms_nothing_of_its_parents(program):
    printed = program("""
        import os, sys, shutfast
        box = shutfast.Sandbox()
        box.run("x = 'parent'")
        if os.fork() == 0:
            print(shutfast.run("print('child')").stdout, end="")
            del box
            sys.exit()
        os.wait()
        print(box.run("print(x)").stdout, end="")
    """)
    assert printed == "child\nparent\n"


def test_a_forked_child_that_leaves_the_with_block_keeps_its_parents_sandbox(program):
    printed = program("""
        import os, sys, shutfast
        with shutfast.Sandbox() as box:
            box.run("x = 'kept'")
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(box.run("print(x)").stdout, end="")
    """)
    assert printed == "kept\n"


def test_ctrl_c_ends_the_run_and_spares_the_sandbox(program, sleeper):
    source = f"""if True:
        import signal, shutfast
        signal.signal(signal.SIGINT, signal.default_int_handler)
        box = shutfast.Sandbox()
        box.run("x = 42")
        try:
            box.run(command={sleeper.argv})
        except KeyboardInterrupt:
            input()
            print(box.run("print(x)").stdout, end="")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], start_new_session=True, **pipes) as caller:
        sleeper.wait_for(1)
        os.killpg(caller.pid, signal.SIGINT)
        sleeper.wait_for(0)
        assert caller.communicate(b"\n")[0] == b"42\n"


def test_one_that_was_killed_is_an_error_and_is_then_replaced(temporary, workspace):
    before = servers()
    with Sandbox(workspace=workspace) as box:
        [server] = servers() - before
        os.kill(server, signal.SIGKILL)
        os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
        with pytest.raises(ServerUnavailableError, match="make a new sandbox"):
            box.run("1")
    assert shutfast.run("1", workspace=workspace).ok


def test_without_isolation_nothing_runs(program, workspace):
    source = f"""
        import shutfast
        try:
            shutfast.run(command=["touch", "ran"], workspace="{workspace}", backend="native")
        except shutfast.IsolationUnavailableError as error:
            print(error.code, bool(error.remedy))
    """
    assert program(source, under=without_any_back_end()) == "isolation_unavailable True\n"
    assert not (workspace / "ran").exists()
    assert program(source) == ""
    assert (workspace / "ran").exists()


def test_the_host_back_end_cannot_be_had():
    with pytest.raises(InvalidRequestError, match="confines nothing"):
        shutfast.run(command=["true"], backend="host")


@pytest.mark.parametrize(
    ("path", "said"), [("/absent/shutfast", "cannot be started"), ("/bin/false", "status 1")]
)
def test_a_binary_that_does_not_serve_is_named(monkeypatch, workspace, path, said):
    monkeypatch.setenv("SHUTFAST_BIN", path)
    with pytest.raises(ServerUnavailableError, match=f"{path}.*{said}"):
        shutfast.run("1", workspace=workspace)


def test_packages_installed_for_the_user_are_seen(scratch, program, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(scratch.path / "local"))
    # A venv has no user's folder.
    ask = ["/usr/bin/python3", "-c", "import site; print(site.getusersitepackages(), end='')"]
    scratch.file(Path(subprocess.check_output(ask, text=True), "mine.py"), "print('imported')")
    # The system's Python takes httpx from this environment.
    packages = sysconfig.get_path("purelib")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], packages]))
    use = ["/usr/bin/python3", "-c", "import shutfast; print(shutfast.run('import mine').stdout, end='')"]
    assert subprocess.check_output(use, text=True) == "imported\n"


def test_the_client_imports_nothing_once_code_has_run(program):
    printed = program("""
        import sys, shutfast
        with shutfast.Sandbox(gate={"ask": ["id"]}) as box:
            before = set(sys.modules)
            box.run("open('f', 'w'); print(1)", on_stdout=len)
            box.download("f", "f")
            box.download_folder(".", "results")
            box.upload_folder("results")
            box.watch().close()
            box.spawn("print(1)").read_until("1")
            "localhost".encode("idna")
            for mistake in {"comand": ["id"]}, {"command": ["id"]}:
                try:
                    box.run(**mistake)
                except shutfast.ShutfastError:
                    print("refused")
        print(*set(sys.modules) - before)
    """)
    assert printed.split() == ["refused", "refused"]


def test_a_bare_python_is_looked_up_on_the_path(monkeypatch):
    folder, name = os.path.split(sys.executable)
    monkeypatch.setenv("PATH", folder)
    assert shutfast.run("import sys; print(sys.executable)", python=name).stdout.strip() == sys.executable
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", ".")
    with pytest.raises(shutfast.InvalidRequestError, match="not on the PATH"):
        shutfast.run("1", python=name)


def test_the_version_is_the_binarys(binary):
    assert shutfast.__version__ in subprocess.check_output([binary, "--version"], text=True).split()


def test_the_callers_toolchains_run_and_a_shared_server_shows_none(scratch, program, serving, monkeypatch):
    node = scratch.file("nvm/bin/node", "#!/bin/sh\necho own-node\n", mode=0o755)
    scratch.folder("nvm/lib/node_modules/npm")
    monkeypatch.setenv("PATH", f"{node.parent}:{os.environ['PATH']}")
    use = """
        import shutfast
        print(shutfast.run("node -p 1", language="bash").stdout, end="")
        print(shutfast.run("console.log(1)", language="javascript").stdout, end="")
    """
    assert program(use) == "own-node\nown-node\n"
    serving()
    assert program(use) == "1\n1\n"
