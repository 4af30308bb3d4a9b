"""Names are found in /etc/hosts and DNS, whatever modules the host's nsswitch.conf lists."""

import os
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.command import printed
from support.hosts import covering, enter_empty_network
from support.needs import need, need_program
from support.users import USERS
from support.web import Site, fetching

A, CNAME, AAAA = 1, 5, 28
NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3
LOOPBACK = socket.inet_aton("127.0.0.1")


def encoded(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


# Each name's records, as owner, type and data.
ZONE = {
    "db.corp.test": [("db.corp.test", A, LOOPBACK)],
    "alias.test": [("alias.test", CNAME, encoded("db.corp.test")), ("DB.corp.test", A, LOOPBACK)],
    "stray.test": [("other.test", A, LOOPBACK)],
    "v6.test": [("v6.test", AAAA, socket.inet_pton(socket.AF_INET6, "::1"))],
    "v6.test.test": [("v6.test.test", A, LOOPBACK)],
}


def answer_queries(server):
    """A name server for ZONE, which fails for the domain `broken`. An empty message stops it."""
    zone = {encoded(name): records for name, records in ZONE.items()}
    while True:
        query, client = server.recvfrom(512)
        if not query:
            return
        name = query[12 : query.index(0, 12) + 1]
        question = query[12 : 12 + len(name) + 4]
        (asked,) = struct.unpack("!H", question[-4:-2])
        records = [
            encoded(owner) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data
            for owner, kind, data in zone.get(name, [])
            if kind in (asked, CNAME)
        ]
        code = NO_ERROR if name in zone else NO_SUCH_NAME
        if name.endswith(encoded("broken")):
            code = SERVER_FAILURE
        header = query[:2] + struct.pack("!5H", 0x8180 | code, 1, len(records), 0, 0)
        server.sendto(header + question + b"".join(records), client)


@pytest.mark.parametrize("user", USERS[:1], ids=str)
def test_names_are_found_in_the_hosts_file_and_in_dns(shutfast, scratch):
    need(os.geteuid() == 0, "root, to make a network namespace")
    files = {
        "/etc/hosts": "127.0.0.1 other Listed.test  # a comment\n",
        "/etc/resolv.conf": "nameserver 127.0.0.1\nsearch broken test\n",
        "/etc/nsswitch.conf": "hosts: myhostname compat files dns\n",
    }
    covers = [covering(path, scratch.file(path[1:], text)) for path, text in files.items()]
    known = ["listed.test", "db.corp.test", "db.corp", "alias.test"]
    # The site listens only on IPv4, so `v6.test` could reach it only as another host, `v6.test.test`.
    unreachable = ["unknown.test", "stray.test", "v6.test"]
    names = known + unreachable

    def fetch_with_no_route_out():
        enter_empty_network()
        with Site() as site, socket.socket(type=socket.SOCK_DGRAM) as name_server:
            name_server.bind(("127.0.0.1", 53))
            threading.Thread(target=answer_queries, args=[name_server], daemon=True).start()
            threading.Thread(target=site.serve_forever, daemon=True).start()
            hosts = [f"{name}:{site.port}" for name in names]
            result = shutfast.under(lambda: [cover() for cover in covers]).python(
                fetching(*(f"http://{host}" for host in hosts)), "--allow-host", ",".join([*hosts, site.host])
            )
            site.shutdown()
            name_server.sendto(b"", name_server.getsockname())
        return printed(result).splitlines()

    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(fetch_with_no_route_out).result()
    assert [answer == "hello" for answer in answers] == [name in known for name in names]
    assert "502" in answers[names.index("unknown.test")]


def test_the_binary_is_position_independent(binary):
    header = subprocess.check_output([need_program("readelf"), "--file-header", binary], text=True)
    assert "DYN" in header
