"""A stand-in for an operator's HTTP proxy."""

import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from support import web
from support.command import Shutfast
from support.files import Scratch
from support.hosts import covering

CREDENTIALS, AUTHORIZATION = "ada:p%40ssword", "Basic YWRhOnBAc3N3b3Jk"


def knowing_the_server(shutfast: Shutfast, scratch: Scratch) -> Shutfast:
    """server.invalid leads to loopback, so that a call that avoids the proxy arrives too, with no DNS."""
    return shutfast.under(covering("/etc/hosts", scratch.file("hosts", "127.0.0.1 server.invalid\n")))


@contextmanager
def proxy_to(port: int) -> Iterator[web.Site]:
    """Takes every request to this port on loopback, whatever host it names, and remembers the first of each
    connection."""

    class Handler(web.Handler):
        rbufsize = 0

        def relay(self) -> None:
            self.server.seen.append(web.Seen(self.command, self.path, self.headers, b""))
            self.close_connection = True
            with socket.create_connection(("127.0.0.1", port)) as server:
                if self.command == "CONNECT":
                    self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
                else:
                    lines = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items())]
                    server.sendall("\r\n".join([*lines, "", ""]).encode())
                other = {server: self.connection, self.connection: server}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

        do_CONNECT = do_GET = do_POST = do_PUT = do_DELETE = relay

    with web.site(handler=Handler) as proxy:
        yield proxy
