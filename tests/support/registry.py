"""Debian's registry server on loopback, with a login, and a server in front of it that can misbehave."""

import base64
import http.client
import json
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from support import web
from support.command import PATIENCE
from support.files import Scratch, unique
from support.host import wait_until
from support.needs import need_program
from support.oci import Layout
from support.users import CURRENT

USER, PASSWORD = "ada", "pass:wörd"
ENCODED = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
BASIC = f"Basic {ENCODED}"


@dataclass
class Answer:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    # The connection is closed after this much of the body, once `before_cut` has returned.
    cut_at: int | None = None
    before_cut: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Registry:
    host: str
    folder: Path

    def push(self, layout: Layout, top: dict, name: str | None = None, *options: str) -> str:
        """Returns the image's name without the host."""
        name = name or f"team/{unique('image')}:1"
        source = layout.write(Scratch(self.folder, CURRENT), unique("layout"), top=top)
        command = [need_program("skopeo"), "--insecure-policy", "copy", "--all", "--dest-tls-verify=false"]
        command += [*(options or ["--preserve-digests"]), "--dest-creds", f"{USER}:{PASSWORD}"]
        command += [f"oci:{source}:top", f"docker://{self.host}/{name}"]
        done = subprocess.run(command, env={"HOME": str(self.folder)}, capture_output=True)
        assert done.returncode == 0, done.stderr
        return name

    def answer(self, request: web.Seen) -> Answer:
        """What the registry answers to a request, once that has the login."""
        passed = {name: request.headers[name] for name in ("Accept", "Range") if name in request.headers}
        with closing(http.client.HTTPConnection(self.host, timeout=PATIENCE)) as connection:
            connection.request("GET", request.path, headers=passed | {"Authorization": BASIC})
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Content-Length"}
            return Answer(response.status, headers, response.read())


@contextmanager
def running(folder: Path) -> Iterator[Registry]:
    logins, config, log = folder / "htpasswd", folder / "config.yml", folder / "log"
    subprocess.run(
        [need_program("htpasswd"), "-cbBC4", logins, USER, PASSWORD], check=True, capture_output=True
    )
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0"},
        "auth": {"htpasswd": {"realm": "tests", "path": str(logins)}},
    }
    config.write_text(json.dumps(settings))
    command = [need_program("docker-registry"), "serve", config]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env={}) as server:
        try:
            listening = re.compile(r'listening on (127\.0\.0\.1:\d+)"')
            wait_until(lambda: listening.search(log.read_text()), "the registry listens")
            yield Registry(listening.search(log.read_text())[1], folder)
        finally:
            server.kill()


@contextmanager
def answering(answer: Callable[[web.Seen], Answer], certificate: tuple | None = None) -> Iterator[web.Site]:
    class Handler(web.Handler):
        disable_nagle_algorithm = True

        def respond(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = web.Seen(self.command, self.path, self.headers, body)
            self.server.seen.append(request)
            reply = answer(request)
            self.send_response(reply.status)
            for name, value in (reply.headers | {"Content-Length": str(len(reply.body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body[: reply.cut_at])
            if reply.cut_at is not None:
                reply.before_cut()
                self.close_connection = True

        do_GET = do_POST = respond

    with web.site(certificate, Handler) as site:
        yield site


def logins_for(*hosts: str) -> str:
    """What `docker login` writes."""
    return json.dumps({"auths": {host: {"auth": ENCODED} for host in hosts}}, indent="\t")
