"""Calls E2B's protocol as its clients do, with only the standard library."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from http.client import HTTPResponse

from support.client import Client, Reply, Sandbox


def e2b_error(reply: Reply, status: int) -> str:
    """The message of an error that must have this status. Connect's routes have another shape."""
    assert (reply.status, reply.json["code"]) == (status, status), reply
    return reply.json["message"]


@dataclass(frozen=True)
class E2bApi:
    """One API key's view of /e2b. `client` is the same token on /v1."""

    client: Client

    def call(
        self, method: str, route: str, body: object = None, headers: dict | None = None, **query
    ) -> Reply:
        sent = {"X-API-Key": self.client.token} | (headers or {})
        return self.client.with_token(None).call(method, f"/e2b{route}", body, headers=sent, **query)

    def submit(self, **fields: object) -> Reply:
        return self.call("POST", "/v2/sandboxes", {"templateID": "base", **fields})

    def create(self, **fields: object) -> "E2bBox":
        return E2bBox(self, self.submit(**fields).ok(201))

    def environment(self) -> dict[str, str]:
        """The variables that point E2B's clients here, and nowhere else."""
        base = f"{self.client.url}/e2b"
        key = self.client.token.replace("sf_", "e2b_")
        return {"E2B_API_KEY": key, "E2B_API_URL": base, "E2B_SANDBOX_URL": base, "E2B_DOMAIN": "e2b.invalid"}

    def native(self, sandbox_id: str) -> Sandbox:
        """A sandbox on /v1, by its id in E2B's protocol."""
        return self.client.attach(f"sbx_{sandbox_id[:24]}")


@dataclass(frozen=True)
class E2bBox:
    """A sandbox, with the reply to its creation."""

    api: E2bApi
    created: dict

    @property
    def id(self) -> str:
        return self.created["sandboxID"]

    @property
    def native(self) -> Sandbox:
        return self.api.native(self.id)

    def control(self, method: str, suffix: str = "", body: object = None, **options: object) -> Reply:
        """A route of the API, beneath /sandboxes/ID."""
        return self.api.call(method, f"/sandboxes/{self.id}{suffix}", body, **options)

    def open(
        self, method: str, route: str, body: object = None, headers: dict | None = None, **query: object
    ) -> AbstractContextManager[HTTPResponse]:
        """A route of envd or the interpreter, with the sandbox's access token. The answer is unread."""
        sent = {"E2b-Sandbox-Id": self.id, "X-Access-Token": self.created["envdAccessToken"]} | (
            headers or {}
        )
        return self.api.client.with_token(None).open(method, f"/e2b{route}", body, sent, **query)

    def call(self, method: str, route: str, body: object = None, **options: object) -> Reply:
        with self.open(method, route, body, **options) as response:
            return Reply.of(response)
