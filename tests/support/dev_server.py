"""A dev server to run in a sandbox, and a client for its URL. Like Vite, it uses absolute paths, refuses a
`Host` or a WebSocket's `Origin` that is not its own, and can listen on ::1 alone."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from support.client import Client, Reply, Sandbox
from support.host import wait_until

PORT = 5173
SOURCE = r'''
import base64, hashlib, http.server, json, socket, sys, time, urllib.parse

address, port = sys.argv[1], int(sys.argv[2])
PAGE = b"<!doctype html><title>dev</title><p id=out>loading</p><script type=module src=/src/main.js></script>"
SCRIPT = b"""
const socket = new WebSocket(location.origin.replace('http', 'ws') + '/hmr');
socket.onopen = () => socket.send('hot');
socket.onmessage = (event) => {
    out.innerText = 'reloaded ' + event.data;
    if (parent !== window) parent.postMessage(out.innerText, '*');
};
"""
seen = []

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_): pass

    def answer(self, body, kind="text/plain", status=200, headers=()):
        self.send_response(status)
        for name, value in [("Content-Type", kind), ("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path, _, query = self.path.partition("?")
        seen.append({"path": self.path, "headers": {k.lower(): v for k, v in self.headers.items()}})
        if self.headers["Host"] != f"localhost:{port}":
            self.answer(b"this host is not allowed", status=403)
        elif path == "/hmr":
            self.echo_frames()
        elif path == "/src/main.js":
            self.answer(SCRIPT, "text/javascript")
        elif path == "/seen":
            self.answer(json.dumps(seen).encode(), "application/json")
        elif path == "/headers":
            self.answer(b"", headers=urllib.parse.parse_qsl(query))
        elif path == "/garbage":
            self.wfile.write(b"this is not HTTP\r\n\r\n")
            self.close_connection = True
        elif path in ("/drip", "/flood"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            while path == "/flood":
                self.wfile.write(b"10000\r\n" + bytes(1 << 16) + b"\r\n")
            time.sleep(120)
        else:
            self.answer(PAGE, "text/html")

    def do_POST(self):
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def echo_frames(self):
        if self.headers["Origin"] not in (None, f"http://localhost:{port}"):
            return self.answer(b"this origin is not allowed", status=400)
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: " + base64.b64encode(hashlib.sha1(key.encode()).digest()) + b"\r\n\r\n"
        )
        self.close_connection = True
        while head := self.rfile.read(6):
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(text)]) + text)

class DevServer(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
    request_queue_size = 512

    def handle_error(self, *_): pass

DevServer((address, port), Handler).serve_forever()
'''


@dataclass(frozen=True)
class Site:
    """Where a port is reached: by a connection to `client`, with `prefix` before each path."""

    url: str
    client: Client
    prefix: str = ""
    headers: dict = field(default_factory=dict)

    @staticmethod
    def at(url: str, server: Client | None = None) -> "Site":
        """With `server`, the URL's host is only named, and is not looked up."""
        parts = urlsplit(url)
        client = server.with_token(None) if server else Client(f"{parts.scheme}://{parts.netloc}")
        return Site(url, client, parts.path.rstrip("/"), {"Host": parts.netloc})

    @property
    def origin(self) -> str:
        return self.url.removesuffix(f"{self.prefix}/")

    @property
    def without_secret(self) -> "Site":
        return replace(self, prefix="")

    def open(self, path: str, headers: dict | None = None, method: str = "GET", body: object = None):
        return self.client.open(method, self.prefix + path, body, self.headers | (headers or {}))

    def call(self, path: str, headers: dict | None = None, **options: object) -> Reply:
        with self.open(path, headers, **options) as response:
            return Reply.of(response)

    def seen(self) -> list[dict]:
        """The path and headers of each request that has reached the dev server, apart from these looks."""
        return [request for request in self.call("/seen").ok() if request["path"] != "/seen"]

    def when_ready(self) -> "Site":
        wait_until(lambda: self.call("/seen").status == 200, "the dev server answers")
        return self

    @contextmanager
    def websocket(self) -> Iterator[socket.socket]:
        headers = {
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": "a2V5",
        } | self.headers
        lines = [f"GET {self.prefix}/hmr HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        connection = self.client.connect()
        if self.client.tls:
            connection = self.client.tls.wrap_socket(connection, server_hostname=self.client.address[0])
        with connection:
            connection.sendall("\r\n".join([*lines, "", ""]).encode())
            head = b""
            while not head.endswith(b"\r\n\r\n"):
                byte = connection.recv(1)
                assert byte, head
                head += byte
            assert head.startswith(b"HTTP/1.1 101"), head
            yield connection


def echoes(websocket: socket.socket) -> bool:
    websocket.sendall(b"\x81\x82\0\0\0\0hi")
    with websocket.makefile("rb") as answer:
        return answer.read(4) == b"\x81\x02hi"


def url_for(box: Sandbox, port: int = PORT) -> str:
    answer = box.call("POST", "/ports", {"port": port}).ok()
    assert answer["port"] == port
    return answer["url"]


def run_dev_server(box: Sandbox, address: str = "127.0.0.1") -> None:
    """It is detached, so that no run keeps its sandbox from going idle."""
    box.put("dev.py", SOURCE.encode()).ok()
    assert box.sh(f"setsid python3 dev.py {address} {PORT} >/dev/null 2>&1 &")["exit_code"] == 0


def start_dev_server(box: Sandbox, address: str = "127.0.0.1", by_name: bool = False) -> Site:
    site = Site.at(url_for(box), box.client if by_name else None)
    run_dev_server(box, address)
    return site.when_ready()
