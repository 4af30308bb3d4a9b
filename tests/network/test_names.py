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

A_RECORD = 1
KNOWN_TO_DNS = b"\x02db\x04corp\x04test\x00"


def answer_queries(server):
    """A name server that knows one name. An empty message stops it."""
    while True:
        query, client = server.recvfrom(512)
        if not query:
            return
        name = query[12 : query.index(0, 12) + 1]
        question = query[12 : 12 + len(name) + 4]
        (kind,) = struct.unpack("!H", question[-4:-2])
        is_known = name == KNOWN_TO_DNS
        records = []
        if is_known and kind == A_RECORD:
            records.append(struct.pack("!HHHIH4B", 0xC00C, A_RECORD, 1, 60, 4, 127, 0, 0, 1))
        header = query[:2] + struct.pack("!5H", 0x8180 if is_known else 0x8183, 1, len(records), 0, 0)
        server.sendto(header + question + b"".join(records), client)


@pytest.mark.parametrize("user", USERS[:1], ids=str)
def test_names_are_found_in_the_hosts_file_and_in_dns(shutfast, scratch):
    need(os.geteuid() == 0, "root, to make a network namespace")
    files = {
        "/etc/hosts": "127.0.0.1 other Listed.test  # a comment\n",
        "/etc/resolv.conf": "nameserver 127.0.0.1\nsearch test\n",
        "/etc/nsswitch.conf": "hosts: myhostname compat files dns\n",
    }
    covers = [covering(path, scratch.file(path[1:], text)) for path, text in files.items()]
    names = ["listed.test", "db.corp.test", "db.corp", "unknown.test"]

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
        *found, unknown = thread.submit(fetch_with_no_route_out).result()
    assert found == ["hello"] * 3
    assert "502" in unknown


def test_the_binary_is_position_independent(binary):
    header = subprocess.check_output([need_program("readelf"), "--file-header", binary], text=True)
    assert "DYN" in header
