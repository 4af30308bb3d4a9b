"""No traffic leaves the sandbox. Every address dialled here is a listener that the test made."""

import pytest

from support.command import printed
from support.listeners import KINDS, listen


@pytest.mark.parametrize("kind", KINDS)
def test_a_host_listener_is_not_reached(box, unconfined, scratch, kind):
    with listen(kind, scratch.folder("run")) as listener:
        box.attempt(listener.dial)
        assert not listener.was_reached()
        assert unconfined.attempt(listener.dial) == "ok"
        assert listener.was_reached()


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_waiving_the_network_reaches_a_host_listener(box, scratch, kind):
    with listen(kind, scratch.folder("run")) as listener:
        assert box.attempt(listener.dial, "--waive", "network") == "ok"
        assert listener.was_reached()


@pytest.mark.parametrize("grant", ["--read", "--write"])
def test_a_socket_in_a_granted_folder_is_unreachable_or_a_caveat(box, scratch, grant):
    folder = scratch.folder("run")
    caveats = " ".join(box.enforcement(grant, folder)["caveats"]).lower()
    with listen("unix-path", folder) as listener:
        box.attempt(listener.dial, grant, folder)
        assert not listener.was_reached() or "socket" in caveats


def test_there_is_no_route_out(box, uses):
    uses("loopback", "private_proc")
    assert printed(box.sh("tail -n +2 /proc/net/route")) == ""
    assert "lo:" in printed(box.sh("cat /proc/net/dev"))


@pytest.mark.parametrize("family", ["AF_PACKET, socket.SOCK_RAW", "AF_VSOCK", "AF_INET, socket.SOCK_RAW, 1"])
def test_sockets_that_bypass_the_boundary_cannot_be_made(box, family):
    assert box.attempt(f"socket.socket(socket.{family})") in {"EPERM", "EACCES", "EAFNOSUPPORT"}
    assert box.attempt("socket.socketpair()") == "ok"


def test_a_script_serves_on_localhost_and_calls_itself(box, uses):
    uses("loopback")
    source = """
        import http.server, threading, urllib.request
        open("page", "w").write("served")
        server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(urllib.request.urlopen(f"http://localhost:{server.server_port}/page").read().decode())
    """
    assert printed(box.python(source)) == "served"


@pytest.mark.parametrize(
    "address", ["own.socket", "/tmp/own.socket", "\0own"], ids=["cwd", "tmp", "abstract"]
)
def test_unix_sockets_work_inside(box, uses, address):
    uses("unix_sockets", "private_tmp")
    statements = f"""
        server = socket.socket(socket.AF_UNIX)
        server.bind({address!r})
        server.listen()
        socket.socket(socket.AF_UNIX).connect({address!r})
    """
    assert box.attempt(statements) == "ok"
