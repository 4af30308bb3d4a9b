"""Calls the HTTP API as a tenant would, with only the standard library."""

import http.client
import json
import socket
import ssl
import textwrap
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import quote, urlencode, urlsplit

from support.command import PATIENCE

STATUS_OF = {
    "invalid_request": 400,
    "unauthorized": 401,
    "denied": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "conflict": 409,
    "too_large": 413,
    "quota_exceeded": 429,
    "sandbox_lost": 500,
    "internal": 500,
    "isolation_unavailable": 503,
    "audit_unavailable": 503,
    "shutting_down": 503,
    "server_busy": 503,
}


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def __repr__(self) -> str:
        return f"<HTTP {self.status}, {self.body[:1500]!r}>"

    @staticmethod
    def of(response: http.client.HTTPResponse) -> "Reply":
        return Reply(response.status, response.headers, response.read())

    @staticmethod
    def read(connection: socket.socket) -> "Reply":
        """The next answer on a raw connection."""
        with closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            return Reply.of(response)

    @cached_property
    def json(self) -> dict:
        assert self.headers.get_content_type() == "application/json", repr(self)
        return json.loads(self.body)

    @property
    def content(self) -> bytes:
        """The bytes of an answer that must be a 200."""
        assert self.status == 200, repr(self)
        return self.body

    def ok(self, status: int = 200) -> dict:
        """The JSON of an answer that must have this status."""
        assert self.status == status, repr(self)
        return {} if status == 204 else self.json

    def refusal(self, *codes: str) -> str:
        """The message and remedy of a well-formed error, which must have one of these codes."""
        assert self.status >= 400, repr(self)
        assert list(self.json) == ["error"], repr(self)
        error = self.json["error"]
        assert error["code"] in codes, repr(self)
        assert self.status == STATUS_OF[error["code"]], repr(self)
        assert error["message"], error
        assert error["remedy"], error
        return f"{error['message']}; {error['remedy']}"


def post_privately(access: dict, route: str, **fields: object) -> Reply:
    """Calls a private server, given the line that it printed."""
    body = json.dumps(fields)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(access["socket"])
        head = f"POST {route} HTTP/1.1\r\nAuthorization: Bearer {access['token']}"
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return Reply.read(connection)


def _events(response: http.client.HTTPResponse) -> Iterator[tuple[str, dict]]:
    name, data = "", []
    while line := response.readline():
        key, _, value = line.decode().rstrip("\r\n").partition(":")
        if key == "event":
            name = value.strip()
        elif key == "data":
            data.append(value)
        elif not line.strip() and data:
            yield name, json.loads("\n".join(data))
            name, data = "", []


@dataclass(frozen=True)
class Client:
    """One token's view of a server. Each call has a connection of its own."""

    url: str
    token: str | None = field(default=None, repr=False)
    tenant: str | None = None
    tls: ssl.SSLContext | None = field(default=None, repr=False)

    def with_token(self, token: str | None) -> "Client":
        return replace(self, token=token)

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname, parts.port

    @contextmanager
    def open(
        self, method: str, route: str, body: object = None, headers: dict | None = None, **query: object
    ) -> Iterator[http.client.HTTPResponse]:
        """The answer, unread; the end of the block hangs up. A dict goes as JSON, an iterator in chunks."""
        sent = {} if self.token is None else {"Authorization": f"Bearer {self.token}"}
        if isinstance(body, dict):
            body, sent["Content-Type"] = json.dumps(body).encode(), "application/json"
        if query:
            route += "?" + urlencode(query, quote_via=quote)
        if self.tls:
            connection = http.client.HTTPSConnection(*self.address, timeout=PATIENCE, context=self.tls)
        else:
            connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        with closing(connection):
            connection.connect()
            # A server may answer and close before it has taken the whole body.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, route, body, sent | (headers or {}))
            with closing(connection.getresponse()) as response:
                yield response

    def call(self, method: str, route: str, body: object = None, **options: object) -> Reply:
        with self.open(method, route, body, **options) as response:
            return Reply.of(response)

    def get(self, route: str, **options: object) -> Reply:
        return self.call("GET", route, **options)

    def post(self, route: str, body: object = None, **options: object) -> Reply:
        return self.call("POST", route, body, **options)

    def delete(self, route: str, **options: object) -> Reply:
        return self.call("DELETE", route, **options)

    def connect(self) -> socket.socket:
        return socket.create_connection(self.address, timeout=PATIENCE)

    def begin(self, method: str, route: str, length: int, start: bytes = b"") -> socket.socket:
        """A raw connection that has promised a body of `length` bytes, and sent only `start`."""
        connection = self.connect()
        lines = [f"{method} {route} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
        if self.token is not None:
            lines.append(f"Authorization: Bearer {self.token}")
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + start)
        return connection

    @property
    def fresh(self) -> "Runner":
        """Runs that each get a new sandbox."""
        return Runner(self, "/v1")

    def sandbox(self, **fields: object) -> "Sandbox":
        return self.attach(self.post("/v1/sandboxes", fields).ok(201)["id"])

    def attach(self, sandbox_id: str) -> "Sandbox":
        return Sandbox(self, f"/v1/sandboxes/{sandbox_id}")

    def sandbox_ids(self) -> list[str]:
        return [sandbox["id"] for sandbox in self.get("/v1/sandboxes").ok()["sandboxes"]]

    @contextmanager
    def batch(self, runs: list, **fields: object) -> Iterator[Iterator[tuple[str, dict]]]:
        """Each event's name and data, as it comes."""
        with self.open("POST", "/v1/batches", {"runs": runs, **fields}) as response:
            assert response.headers.get_content_type() == "text/event-stream", Reply.of(response)
            yield _events(response)

    def batch_answers(self, runs: list, **fields: object) -> list[dict]:
        """Each run's result or refusal, in the order of `runs`."""
        with self.batch(runs, **fields) as events:
            *answers, end = events
        assert end[0] == "end", end
        by_index = {data["index"]: data[name] for name, data in answers}
        assert len(answers) == len(runs)
        return [by_index[index] for index in range(len(runs))]

    @contextmanager
    def follow(self, run_id: str, **query: object) -> Iterator[Iterator[tuple[str, dict]]]:
        """Each event's name and data, as it comes."""
        with self.open("GET", f"/v1/runs/{run_id}/events", **query) as response:
            assert response.headers.get_content_type() == "text/event-stream", Reply.of(response)
            yield _events(response)

    def wait(self, run_id: str) -> dict:
        return self.get(f"/v1/runs/{run_id}", wait="30s").ok()

    def cancel(self, run_id: str) -> dict:
        return self.post(f"/v1/runs/{run_id}/cancel").ok()


@dataclass(frozen=True)
class Runner:
    """Somewhere to run code."""

    client: Client
    route: str

    def submit(self, **fields: object) -> Reply:
        return self.client.post(f"{self.route}/runs", fields)

    def run(self, **fields: object) -> dict:
        return self.submit(**fields).ok()

    def sh(self, script: str, **fields: object) -> dict:
        return self.run(command=["sh", "-c", script], **fields)

    def python(self, source: str, **fields: object) -> dict:
        return self.run(code=textwrap.dedent(source), **fields)

    def start(self, script: str, **fields: object) -> str:
        """Starts a shell script in the background, and returns the run's id."""
        return self.submit(command=["sh", "-c", script], background=True, **fields).ok(202)["id"]

    def in_progress(self) -> list[dict]:
        return self.client.get(f"{self.route}/runs").ok()["runs"]

    @contextmanager
    def stream(self, headers: dict | None = None, **fields: object) -> Iterator[Iterator[tuple[str, dict]]]:
        """Each event's name and data, as it comes. Without `headers`, asks by the `stream` field."""
        body = fields if headers else fields | {"stream": True}
        with self.client.open("POST", f"{self.route}/runs", body, headers) as response:
            assert response.headers.get_content_type() == "text/event-stream", Reply.of(response)
            assert response.headers["X-Accel-Buffering"] == "no"
            yield _events(response)

    @contextmanager
    def send(self, **fields: object) -> Iterator[socket.socket]:
        """A run whose answer has not been waited for: see `Reply.read`."""
        body = json.dumps(fields).encode()
        with self.client.begin("POST", f"{self.route}/runs", len(body), body) as connection:
            yield connection


@dataclass(frozen=True)
class Sandbox(Runner):
    """A persistent sandbox."""

    @property
    def id(self) -> str:
        return self.route.rpartition("/")[2]

    def call(self, method: str, suffix: str = "", body: object = None, **query: object) -> Reply:
        return self.client.call(method, self.route + suffix, body, **query)

    def info(self) -> dict:
        return self.call("GET").ok()

    def put(self, path: str | bytes, content: object, **query: object) -> Reply:
        return self.call("PUT", "/files", content, path=path, **query)

    def get(self, path: str | bytes) -> Reply:
        return self.call("GET", "/files", path=path)

    def stat(self, path: str | bytes) -> Reply:
        return self.call("GET", "/files/stat", path=path)

    def names(self, **query: object) -> list[str]:
        return [entry["name"] for entry in self.call("GET", "/files/list", **query).ok()["entries"]]

    @contextmanager
    def watch(self, **query: object) -> Iterator[Iterator[tuple[str, dict]]]:
        """Each event's name and data, from the one after `started`."""
        with self.client.open("GET", f"{self.route}/files/watch", **query) as response:
            assert response.headers.get_content_type() == "text/event-stream", Reply.of(response)
            events = _events(response)
            assert next(events) == ("started", {})
            yield events

    def processes(self) -> list[dict]:
        return self.call("GET", "/processes").ok()["processes"]

    def snapshot(self) -> dict:
        return self.call("POST", "/snapshots").ok(201)

    def rollback(self, snapshot: str) -> Reply:
        return self.call("POST", "/rollback", {"snapshot": snapshot})

    def fork(self, count: int) -> list["Sandbox"]:
        forks = self.call("POST", "/fork", {"count": count}).ok(201)["sandboxes"]
        return [self.client.attach(fork["id"]) for fork in forks]
