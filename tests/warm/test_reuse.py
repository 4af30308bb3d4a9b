"""What a resident launcher keeps or hands on carries nothing from one run to the next."""

import ctypes
import errno
import os
import signal
import textwrap
from pathlib import Path

import pytest

from conformance.test_kernel_memory import holding
from support.command import ending, printed
from support.files import unique
from support.host import is_alive, memory_of, wait_until
from support.needs import need
from support.server import USERS, one_user
from support.syscalls import Call, answering

LIBC = ctypes.CDLL(None)
PR_CAPBSET_DROP, CAP_SETFCAP = 24, 31
# SO_NETNS_COOKIE, which the kernel never gives to a second namespace.
NAME_NETWORK = "import socket; print(socket.socket(socket.AF_UNIX).getsockopt(1, 71, 8).hex())\n"
TRACES = {
    "traffic": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', 9))",
    "closed-connection": """
        server = socket.create_server(("127.0.0.1", 8000))
        socket.create_connection(server.getsockname()).close()
    """,
    "refused-connection": "socket.socket().connect_ex(('127.0.0.1', 9))",
}


@pytest.fixture
def api(own_server):
    """With no pool, a run takes the oldest spare parts that there are."""
    return own_server.start("server.pool = 0").client()


def network_of(api, code=""):
    return printed(api.fresh.python(NAME_NETWORK + textwrap.dedent(code)))


def networks_until_one_returns(api):
    seen = []
    wait_until(lambda: seen.append(network_of(api)) or seen[-1] in seen[:-1], "a namespace is used again")
    return seen


def test_a_network_is_handed_on_only_if_it_is_untouched(api):
    touched = {network_of(api, code) for code in TRACES.values()}
    assert len(touched) == len(TRACES)
    assert touched.isdisjoint(networks_until_one_returns(api))


@one_user
def test_a_network_is_never_handed_to_another_tenant_or_shared(api, own_server):
    own = set(networks_until_one_returns(api))
    assert own.isdisjoint(networks_until_one_returns(own_server.client()))
    wait_until(lambda: not own_server.first_processes(), "earlier sandboxes are gone")
    runs = [
        api.fresh.submit(code=NAME_NETWORK + "input()", open_stdin=True, background=True) for _ in range(4)
    ]
    assert all(run.status == 202 for run in runs)
    wait_until(lambda: len(own_server.first_processes()) >= 4, "all have left the queue")
    namespaces = [Path(f"/proc/{pid}/net/dev").stat().st_ino for pid in own_server.first_processes()]
    assert len(set(namespaces)) == len(namespaces) >= 4


def test_a_run_finds_nothing_of_those_before_it(api):
    script = """
        echo $$; ls -A /tmp /var/tmp /dev/shm /dev/mqueue /workspace ~; ipcs; hostname
        cat /proc/net/unix /proc/net/tcp /proc/net/dev /proc/net/snmp
        ipcmk -M 4096 -Q >/dev/null; touch /tmp/left /var/tmp/left /dev/shm/left left ~/left
        setsid sleep 100 &
    """
    networks_until_one_returns(api)
    api.fresh.sh(script + "python3 -c 'import socket; socket.socket().connect_ex((\"127.0.0.1\", 9))'")
    first = api.fresh.sh(script)["stdout"]
    assert "left" not in first
    assert {api.fresh.sh("sleep 0.02" + script)["stdout"].partition("\n")[2] for _ in range(6)} == {
        first.partition("\n")[2]
    }


def test_a_root_over_a_shared_one_is_the_same_as_one_that_is_built_whole(api, own_server):
    script = """
        cut -d ' ' -f 5,6 /proc/self/mountinfo | sort
        find / /.. -xdev ! -path '/run/shutfast/[0-9]*' -printf '%p %m %u %l\\n' | sort
    """
    whole = own_server.shutfast.with_options("--backend", "native").sh(script)
    assert printed(api.fresh.sh(script)) == printed(whole)
    wait_until(lambda: len(own_server.children_named("shutfast-launch")) == 2, "only the launchers are left")


@one_user
def test_a_shared_root_works_in_a_container_that_denies_chroot(own_server):
    """Docker's seccomp profile does, once the container's capabilities are dropped."""
    own_server.shutfast = own_server.shutfast.under(answering({Call("chroot"): errno.EPERM}))
    api = own_server.start("").client()
    assert printed(api.fresh.sh("echo 1")) == "1"
    assert api.fresh.python("")["enforcement"]["warm"]
    assert [line for line in own_server.log() if "runs start without" in line["message"]] == []


def cgroup_of_a_run(api, own_server, limits):
    wait_until(lambda: not own_server.first_processes(), "earlier sandboxes are gone")
    run = api.fresh.start("sleep 30", limits=limits)
    [guest] = own_server.first_processes()
    membership = Path(f"/proc/{guest}/cgroup").read_text()
    api.cancel(run)
    return membership


def test_a_cgroup_is_handed_on_only_if_it_met_no_limit(api, own_server):
    limits, seen = {"memory": "200M", "pids": 20}, []
    held_by = api.fresh.sh("true", limits=limits)["enforcement"]["guarantees"]["memory"]["by"]
    if "cgroup" not in held_by[0]:
        need(own_server.shutfast.user.uid != 0, "a cgroup")
    else:
        wait_until(
            lambda: seen.append(cgroup_of_a_run(api, own_server, limits)) or seen[-1] in seen[:-1],
            "a cgroup is used again",
        )
    hog = "import time; held = b'x' * (300 << 20); time.sleep(30)"
    for _ in range(2):
        assert ending(api.fresh.python(hog, limits=limits))[0] == "out_of_memory"
        api.fresh.sh("for n in $(seq 30); do sleep 1 & done", limits=limits)
        api.fresh.sh("head -c 100M /dev/zero > left", limits=limits)
    for _ in range(6):
        later = api.fresh.python("import time; kept = b'x' * (150 << 20); time.sleep(0.02)", limits=limits)
        assert (ending(later), later["notes"]) == (("exited", 0), [])


def test_sockets_in_a_launchers_network_count_toward_the_memory_limit(api):
    def hold(megabytes, seconds, limit):
        code = holding("tcp", megabytes, seconds)
        # With a flag, Python is not forked.
        return api.fresh.run(command=["python3", "-B", "-c", code], limits={"memory": limit})

    result = hold(160, 10, "64M")
    # cgroup v2 makes the calls fail.
    assert result["outcome"] == "out_of_memory" or "OSError" in result["stderr"], result
    assert printed(hold(32, 0.2, "512M")) == "held"


def test_neither_launcher_nor_template_ever_holds_a_request(api, own_server):
    need(os.getuid() == 0, "root, to read the memory of a template")
    secret = unique("secret")
    for run in api.fresh.python, api.fresh.sh:
        assert ending(run(f"# {secret}", env={"GIVEN": secret}, stdin=secret)) == ("exited", 0)
    residents = own_server.children_named("shutfast-launch") + own_server.children_named("python")
    assert len(residents) == 5
    assert [pid for pid in residents if secret.encode() in memory_of(pid)] == []
    assert secret.encode() in memory_of(own_server.process.pid)


@pytest.mark.parametrize("name", ["shutfast-launch", "shutfast-pause"])
def test_a_launcher_that_dies_is_replaced(api, own_server, name):
    box = api.sandbox()
    box.python("kept = 1")
    api.fresh.sh("true")
    api.fresh.python("")
    killed = own_server.children_named(name)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    assert printed(api.fresh.sh("echo 1")) == printed(api.fresh.python("print(1)")) == "1"
    wait_until(lambda: api.fresh.python("")["enforcement"]["warm"], "Python is forked again")
    api.fresh.sh("true")
    assert printed(box.python("print(kept)")) == "1"
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in killed), "the dead are reaped")
    left = own_server.children_named("")
    own_server.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, left)), "all has ended with the server")


@pytest.mark.parametrize("user", USERS[:1], ids=str)
def test_a_root_that_cannot_start_a_launcher_does_without_and_says_why(own_server):
    need(own_server.shutfast.user.uid == 0, "root")
    own_server.shutfast = own_server.shutfast.under(lambda: LIBC.prctl(PR_CAPBSET_DROP, CAP_SETFCAP, 0, 0, 0))
    api = own_server.start("").client()
    for _ in range(3):
        assert printed(api.fresh.python("print(1)")) == "1"
    own_server.stop()
    assert sum("without a launcher" in line["message"] for line in own_server.log()) == 1
    assert "CAP_SETFCAP" in own_server.shutfast.refusal(
        "--preload", "decimal", "--", "python3", "-c", "", code="isolation_unavailable"
    )
