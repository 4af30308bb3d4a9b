"""A network of the sandbox's own, with no namespace. Every address dialled is the test's own listener."""

import socket

import pytest

from support import web
from support.command import printed
from support.listeners import listen
from support.needs import need_program
from support.server import one_user


@one_user
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_both_ends_of_a_connection_know_their_addresses(box, host):
    statements = f"""
        server = socket.create_server(({host!r}, 8000), family=socket.getaddrinfo({host!r}, 0)[0][0])
        client = socket.create_connection(({host!r}, 8000), timeout=30)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        served, peer = server.accept()
        assert peer == client.getsockname() == served.getpeername()
        assert client.getpeername()[:2] == served.getsockname()[:2] == ({host!r}, 8000)
        client.sendall(b"hello")
        assert served.recv(9) == b"hello"
    """
    assert box.attempt(statements) == "ok"


@one_user
def test_ports_behave_as_tcps_do(box):
    serve = "server = socket.create_server(('', 8000))\n"
    assert box.attempt(f"{serve}socket.create_server(('', 8000))") == "EADDRINUSE"
    assert box.attempt(f"{serve}server.close()\n{serve}") == "ok"
    assert (
        box.attempt(f"{serve}server.close()\nsocket.socket().connect(('127.0.0.1', 8000))") == "ECONNREFUSED"
    )
    assert box.attempt("for _ in range(600): socket.create_server(('', 0)).close()") == "ok"


@one_user
def test_node_serves_and_calls_itself(box):
    need_program("node")
    source = """
        const server = require("http").createServer((got, reply) => reply.end(got.socket.remoteAddress));
        server.listen(0, async () => {
            console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
            process.exit();
        })"""
    assert printed(box.result("--lang", "javascript", "--code", "-", stdin=source)) in {"127.0.0.1", "::1"}


def test_nothing_on_the_host_reaches_a_listener_inside(box, workspace):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    name = f"\0shutfast-test-{port}"
    source = f"""if 1:
        import socket, sys
        servers = [socket.create_server(("", {port}))]
        for address in {name!r}, "own.socket":
            servers.append(socket.socket(socket.AF_UNIX))
            servers[-1].bind(address)
            servers[-1].listen()
        for server in servers:
            socket.socket(server.family).connect(server.getsockname())
        print("listening", flush=True)
        sys.stdin.read()
    """
    with box.start("--workspace", workspace, "--", "python3", "-c", source) as process:
        assert process.stdout.readline() == b"listening\n"
        places = [("127.0.0.1", port), name, str(workspace / "own.socket")]
        for family, address in zip([socket.AF_INET, socket.AF_UNIX, socket.AF_UNIX], places, strict=True):
            with socket.socket(family) as client, pytest.raises(ConnectionRefusedError):
                client.connect(address)
        # Another sandbox has the same port to itself.
        assert box.attempt(f"socket.socket().connect(('127.0.0.1', {port}))") == "ECONNREFUSED"
        assert box.attempt(f"socket.create_server(('', {port}))") == "ok"


@one_user
def test_no_socket_is_of_a_kind_that_could_reach_the_host(box):
    real_family = "socket.socket().getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)"
    assert box.attempt(f"assert {real_family} == socket.AF_UNIX") == "ok"
    for kind in "socket(type=socket.SOCK_DGRAM)", "socket(socket.AF_UNIX, socket.SOCK_DGRAM)":
        assert box.attempt(f"socket.{kind}") == "EACCES"
    assert box.attempt("socket.socketpair(type=socket.SOCK_DGRAM)") == "EACCES"


@one_user
def test_an_address_that_changes_while_it_is_checked_reaches_no_socket_of_the_host(box, scratch, workspace):
    with listen("unix-path", workspace) as listener:
        source = f"""
            import ctypes, itertools, socket, threading
            server = socket.socket(socket.AF_UNIX)
            server.bind("/tmp/own")
            server.listen()
            libc, address = ctypes.CDLL(None), ctypes.create_string_buffer(110)
            def swap():
                for path in itertools.cycle([b"{listener.server.getsockname()}", b"/tmp/own"]):
                    ctypes.memmove(address, (b"\\1\\0" + path).ljust(110, b"\\0"), 110)
            threading.Thread(target=swap, daemon=True).start()
            def connect():
                with socket.socket(socket.AF_UNIX) as client:
                    return libc.connect(client.fileno(), address, 110)
            print(*sorted({{connect() for _ in range(300)}}))
        """
        assert printed(box.python(source, "--workspace", workspace)) == "-1 0"
        assert not listener.was_reached()


@one_user
def test_a_socket_cannot_be_made_where_the_sandbox_cannot_write(box, scratch):
    folder = scratch.folder("outside")
    bind = f"socket.socket(socket.AF_UNIX).bind('/usr/..{folder}/made')"
    assert [box.attempt(bind), box.attempt(bind, "--read", folder)] == ["EACCES", "EROFS"]
    assert list(folder.iterdir()) == []
    assert box.attempt(bind, "--write", folder) == "ok"


@one_user
def test_the_folder_of_sockets_is_closed_to_the_workload(box):
    sockets = "os.environ['HOME'] + '/../sockets'"
    assert box.attempt(f"os.stat({sockets})") == "ok"
    assert box.attempt(f"os.symlink('/run', {sockets} + '/tcp4-80')") == "EACCES"
    assert box.attempt("os.chmod(os.environ['HOME'] + '/..', 0o777)") == "EPERM"


def test_an_allowed_host_is_reached_through_the_proxy_and_no_other_way(box):
    with web.site() as site, web.site() as other:
        box = box.with_options("--allow-host", site.host)
        assert printed(box.python(web.fetching(site.url))) == "hello"
        assert box.python(web.fetching(other.url))["blocked_hosts"][0]["port"] == other.port
        assert box.attempt(f"socket.socket().connect(('127.0.0.1', {site.port}))") == "ECONNREFUSED"
    assert (len(site.seen), other.seen) == (1, [])


@one_user
def test_each_end_sees_addresses_of_its_own_family(box):
    statements = """
        server = socket.create_server(("::", 8000), family=socket.AF_INET6)
        client = socket.create_connection(("127.0.0.1", 8000))
        served, peer = server.accept()
        assert (client.getpeername(), peer[0]) == (("127.0.0.1", 8000), "::ffff:127.0.0.1")
        assert (server.getsockname()[0], served.getsockname()[0]) == ("::", "::1")
    """
    assert box.attempt(statements) == "ok"
