"""Web servers on loopback, which remember what they were asked."""

import base64
import hashlib
import io
import json
import ssl
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MEBIBYTE = bytes(range(256)) * 4096


@dataclass(frozen=True)
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.command, self.path, self.headers, body))
        page, _, query = self.path.partition("?")
        content, copies = self.server.pages.get(page, b"hello"), 1
        if page == "/mebibytes":
            content, copies = MEBIBYTE, int(query)
        self.send_response(302 if page == "/redirect" else 200)
        self.send_header("Location", query)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(content) * copies))
        self.end_headers()
        with suppress(OSError):
            for _ in range(0 if self.command == "HEAD" else copies):
                self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_TRACE = answer

    def log_message(self, *_: object) -> None:
        pass


class Site(ThreadingHTTPServer):
    """Any page is `hello`, but for `pages`, /redirect?URL and /mebibytes?N."""

    request_queue_size = 512

    def __init__(self, handler: type[BaseHTTPRequestHandler] = Handler) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.seen: list[Seen] = []
        self.pages: dict[str, bytes] = {}
        self.port = self.server_port
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"

    def handle_error(self, *_: object) -> None:
        """A client that hangs up is not the test's concern."""


@contextmanager
def site(certificate: tuple[Path, Path] | None = None, handler=Handler) -> Iterator[Site]:
    with Site(handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
            server.url = f"https://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def publish_wheel(index: Site) -> None:
    """`greeting` 1.0, with a module and a command of that name, under /simple."""
    info, wheel = "greeting-1.0.dist-info", io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("greeting.py", "WORD = 'from pip'\ndef main(): print(WORD)\n")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", "[console_scripts]\ngreeting = greeting:main\n")
        archive.writestr(f"{info}/RECORD", "")
    name = "greeting-1.0-py3-none-any.whl"
    index.pages[f"/{name}"] = wheel.getvalue()
    index.pages["/simple/greeting/"] = f'<!DOCTYPE html><a href="/{name}">{name}</a>'.encode()


def publish_npm_package(registry: Site) -> None:
    """`greeting` 1.0.0, under /npm."""
    described, packed = {"name": "greeting", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in ("package.json", json.dumps(described)), ("index.js", "exports.word = 'from npm'"):
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
    described["dist"] = {"tarball": f"{registry.url}/npm/greeting.tgz", "integrity": integrity}
    listing = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": described}}
    registry.pages |= {"/npm/greeting.tgz": packed.getvalue(), "/npm/greeting": json.dumps(listing).encode()}


def asking_the_proxy(*requests: str) -> str:
    """Python that sends each raw request to the sandbox's proxy, and prints the answer's first line."""
    return (
        "import os, socket\n"
        "host, port = os.environ['http_proxy'].removeprefix('http://').split(':')\n"
        f"for request in {requests!r}:\n"
        "    with socket.create_connection((host, port)) as proxy:\n"
        "        proxy.sendall(request.encode() + b'\\r\\n\\r\\n')\n"
        "        print(proxy.makefile().readline().strip())\n"
    )


def fetching(*urls: str, headers: str = "{}") -> str:
    """Python that prints each URL's content, or the error. `headers` is an expression."""
    return (
        "import os, urllib.request as web\n"
        f"for url in {urls!r}:\n"
        f"    try: print(web.urlopen(web.Request(url, headers={headers})).read().decode())\n"
        "    except OSError as error: print(error)\n"
    )
