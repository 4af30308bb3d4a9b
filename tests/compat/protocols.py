"""Each compatibility protocol over plain HTTP, behind the same few calls."""

import json
import socket

import pytest

from support.client import Client, Reply
from support.files import unique

BOUNDARY = "a-boundary"
FORM = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}


def form(**parts: bytes) -> bytes:
    start = '--{}\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    body = b"".join(start.format(BOUNDARY, name).encode() + part + b"\r\n" for name, part in parts.items())
    return body + f"--{BOUNDARY}--\r\n".encode()


class Session:
    """One session of a protocol. It is opened when it is made."""

    def __init__(self, client: Client, name: str | None = None) -> None:
        self.client, self.name = client, name or unique("session")
        self.headers = {}
        self.open()

    def call(self, method: str, route: str, body: object = None, headers=None, **query: object) -> Reply:
        return self.client.call(method, route, body, headers=self.headers | (headers or {}), **query)

    def submit(self, script: str) -> Reply:
        return self.call("POST", *self.request(script))

    def sh(self, script: str) -> str:
        """What a script that must succeed printed."""
        return self.printed(self.submit(script).ok()).strip()

    def send(self, script: str) -> socket.socket:
        """A run whose answer has not been waited for: see `Reply.read`."""
        route, fields = self.request(script)
        body, connection = json.dumps(fields), self.client.connect()
        headers = self.headers | {
            "Host": "localhost",
            "Authorization": f"Bearer {self.client.token}",
            "Content-Type": "application/json",
            "Content-Length": len(body),
        }
        lines = [f"POST {route} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body]
        connection.sendall("\r\n".join(lines).encode())
        return connection


class DbGpt(Session):
    def open(self) -> None:
        reply = self.post("connect", user_id="user", task_id=self.name, image_type="bash")
        assert reply.ok()["status"] == "success", reply

    def post(self, route: str, **fields: object) -> Reply:
        return self.call("POST", f"/dbgpt/api/{route}", fields)

    def request(self, script):
        fields = {"session_id": f"user_{self.name}", "code_type": "shell", "code_content": script}
        return "/dbgpt/api/execute", fields

    @staticmethod
    def printed(answer: dict) -> str:
        assert answer["status"] == "success", answer
        return answer["output"]

    @staticmethod
    def refusal(reply: Reply) -> tuple[str, str]:
        """The code and text of a refusal, which must have this protocol's shape."""
        assert (reply.json["status"], reply.json["output"]) == ("error", ""), reply
        return reply.json["code"], reply.json["error"]


class Neo(Session):
    def open(self, **fields: object) -> dict:
        created = self.call("POST", "/shipyard-neo/v1/sandboxes", fields).ok(201)
        self.route = f"/shipyard-neo/v1/sandboxes/{created['id']}"
        return created

    def request(self, script):
        return f"{self.route}/shell/exec", {"command": script, "timeout": 300}

    def upload(self, path: str, content: bytes) -> Reply:
        return self.call(
            "POST", f"{self.route}/filesystem/upload", form(path=path.encode(), file=content), FORM
        )

    def download(self, path: str) -> Reply:
        return self.call("GET", f"{self.route}/filesystem/download", path=path)

    @staticmethod
    def printed(answer: dict) -> str:
        assert answer["success"], answer
        return answer["output"]

    @staticmethod
    def refusal(reply: Reply) -> tuple[str, str]:
        assert reply.status >= 400, reply
        assert sorted(reply.json["error"]) == ["code", "details", "message"], reply
        return reply.json["error"]["details"]["code"], reply.json["error"]["message"]


class Ship(Session):
    def open(self, ttl: float = 3600, **fields: object) -> dict:
        self.headers = {"X-SESSION-ID": self.name}
        created = self.call("POST", "/shipyard/ship", {"ttl": ttl, **fields}).ok(201)
        self.route = f"/shipyard/ship/{created['id']}"
        return created

    def request(self, script):
        return f"{self.route}/exec", {"type": "shell/exec", "payload": {"command": script}}

    def perform(self, operation: str, **payload: object) -> Reply:
        return self.call("POST", f"{self.route}/exec", {"type": operation, "payload": payload})

    def upload(self, path: str, content: bytes) -> Reply:
        return self.call("POST", f"{self.route}/upload", form(file=content, file_path=path.encode()), FORM)

    def download(self, path: str) -> Reply:
        return self.call("GET", f"{self.route}/download", file_path=path)

    @staticmethod
    def printed(answer: dict) -> str:
        assert answer["data"]["success"], answer
        return answer["data"]["stdout"]

    @staticmethod
    def refusal(reply: Reply) -> tuple[str, str]:
        assert reply.status >= 400, reply
        return reply.json["code"], reply.json["detail"]


class Mcp(Session):
    def open(self) -> None:
        self.headers = {"Accept": "application/json, text/event-stream"}
        self.tool("list_files")

    def message(self, tool: str, **arguments: object) -> dict:
        call = {"name": tool, "arguments": {"sandbox": self.name, **arguments}}
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}

    def tool(self, tool: str, **arguments: object) -> Reply:
        return self.call("POST", "/mcp", self.message(tool, **arguments))

    def request(self, script):
        return "/mcp", self.message("run_code", code=script, language="bash")

    @staticmethod
    def printed(answer: dict) -> str:
        assert not answer["result"]["isError"], answer
        return answer["result"]["structuredContent"]["stdout"]

    @staticmethod
    def refusal(reply: Reply) -> tuple[str, str]:
        assert reply.json["jsonrpc"] == "2.0", reply
        if reply.status != 200:
            return reply.json["error"]["data"]["code"], reply.json["error"]["message"]
        result = reply.json["result"]
        assert result["isError"], reply
        return result["structuredContent"]["error"]["code"], result["content"][0]["text"]


PROTOCOLS = [DbGpt, Neo, Ship, Mcp]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
both_shipyards = pytest.mark.parametrize("protocol", [Neo, Ship])
