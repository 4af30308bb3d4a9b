"""Ordinary programs need no grants and no tuning."""

from pathlib import Path

import pytest

from support.command import printed
from support.files import unique
from support.needs import need_program

POOL = """
import multiprocessing, sys

def square(n):
    return n * n

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool, context.Manager() as manager:
        print(sum(manager.list(pool.map(square, range(10)))))
"""

CHART = """
import matplotlib.pyplot as plt
import pandas as pd

totals = pd.read_csv("sales.csv").groupby("region")["amount"].sum()
totals.plot.bar(title="Sales")
plt.savefig("chart.png")
print(totals["north"])
"""

TOOLS = {
    "git": (
        "git init -q -b main . && echo x > file && git add -A"
        " && git -c user.name=Ada -c user.email=ada@example.com commit -qm first && git log --format=%s",
        "first",
    ),
    "gcc": ("echo 'int main(void) { return 42; }' > a.c && gcc a.c -o a && { ./a; echo $?; }", "42"),
    "mktemp": ('file=$(mktemp) && mktemp -d > "$file" && test -d "$(cat "$file")" && echo made', "made"),
    "node": ("""node -p 'require("child_process").execSync("echo 42").toString()'""", "42"),
    "java": (
        "echo 'class A { public static void main(String[] a) { System.out.println(42); } }' > A.java"
        " && java A.java",
        "42",
    ),
    "awk": ("echo 6 7 | awk '{ print $1 * $2 }'", "42"),
    "tar": ("echo 42 > a && tar czf a.tgz a && rm a && tar xpf a.tgz && cp -a a b && cat b", "42"),
    "bash": ("bash -c 'cat <(echo 42)'", "42"),
}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_pool_and_manager(box, uses, scratch, method):
    uses("private_tmp", "unix_sockets")
    result = box.result("--code", scratch.file("pool.py", POOL), "--", method)
    assert (printed(result), result["stderr"]) == ("285", "")


def test_pandas_reads_a_csv_and_matplotlib_saves_a_chart(box, scratch, workspace, venv_python):
    scratch.file("ws/sales.csv", "region,amount\nnorth,40\nsouth,5\nnorth,2\n")
    script = scratch.file("chart.py", CHART)
    result = box.result("--workspace", workspace, "--python", venv_python, "--code", script)
    assert (printed(result), result["stderr"]) == ("42", "")
    assert (workspace / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_works_without_a_warning(box, tool):
    need_program(tool)
    script, output = TOOLS[tool]
    result = box.sh(script)
    assert (printed(result), result["stderr"]) == (output, "")


@pytest.mark.parametrize("tool", ["git", "gcc", "tar"])
def test_a_tool_works_in_a_host_workspace(box, workspace, tool):
    need_program(tool)
    script, output = TOOLS[tool]
    result = box.sh(script, "--workspace", workspace)
    assert (printed(result), result["stderr"]) == (output, "")


def test_the_standard_library_works(box, uses):
    uses("terminal", "loopback")
    source = """
        import asyncio, getpass, os, secrets, socket, sqlite3, ssl, subprocess, uuid
        ssl.create_default_context(), secrets.token_hex(), uuid.uuid4(), getpass.getuser()
        sqlite3.connect("db").executescript("pragma journal_mode = wal; create table t (x)")
        asyncio.run(asyncio.to_thread(subprocess.check_call, ["true"]))
        assert socket.gethostbyname(socket.gethostname()).startswith("127.")
        keyboard, device = os.openpty()
        os.write(keyboard, b"typed\\n")
        print(os.read(device, 99).decode())
    """
    assert printed(box.python(source)) == "typed"


def test_the_user_has_a_name_and_a_home(box, in_image):
    name, home, listed_home = printed(box.sh("id -un; echo $HOME; getent passwd $USER | cut -d: -f6")).split()
    assert (name, home) == ("root" if in_image else "sandbox", listed_home)


def test_the_user_and_its_folders_are_the_same_on_every_host(box, uses, in_image):
    uses("private_root")
    output = printed(box.sh("id -un; id -u; echo $HOME; pwd; getent passwd $USER | cut -d: -f6"))
    name, uid, home = ("root", "0", "/root") if in_image else ("sandbox", "1000", "/home/sandbox")
    assert output.split() == [name, uid, home, "/workspace", home]


def test_the_environment_is_utf8_whatever_the_callers_is(box):
    box = box.with_env(LANG="C", LC_ALL="C")
    assert printed(box.sh("locale charmap; echo $PYTHONUNBUFFERED")).split() == ["UTF-8", "1"]


def test_python_answers_to_both_names(box):
    assert printed(box.sh("python -c 'print(1)' && python3 -c 'print(2)'")).split() == ["1", "2"]


def test_signals_start_with_their_default_actions(box):
    result = box.sh("yes | head -n 1")
    assert (printed(result), result["stderr"]) == ("y", "")
    assert (
        printed(box.python("import signal; print(signal.pthread_sigmask(signal.SIG_BLOCK, []))")) == "set()"
    )


def test_a_lock_in_the_usual_folder_is_private(box, uses):
    uses("private_root")
    lock = Path("/var/lock", unique("lock"))
    assert printed(box.sh(f"flock {lock} ls /run/lock")) == lock.name
    assert not lock.exists()


def test_message_queues_work_and_are_private(box, uses):
    uses("private_root")
    source = """
        import ctypes, os
        print(os.listdir("/dev/mqueue"))
        assert ctypes.CDLL(None).mq_open(b"/jobs", os.O_CREAT | os.O_RDWR, 0o600, None) >= 0
        print(*os.listdir("/dev/mqueue"))
    """
    assert [printed(box.python(source)) for _ in range(2)] == ["[]\njobs"] * 2


def test_a_memfd_is_usable_after_the_seals_that_firefox_adds(box, uses):
    uses("private_root")
    source = """
        import fcntl, os
        file = os.memfd_create("shared", os.MFD_ALLOW_SEALING)
        os.write(file, b"frozen")
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SEAL | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        print(os.pread(file, 99, 0).decode())
    """
    assert printed(box.python(source)) == "frozen"
