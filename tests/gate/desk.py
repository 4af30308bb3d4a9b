"""A gated server, with one tenant's caller and approver, and a host folder that shows what ran."""

from support.client import Client, Runner
from support.server import Server

GATE = """
[gate]
sources = ["coder"]
deny = ["rm -r"]
ask = ["tee"]
"""


class Desk:
    def __init__(self, server: Server, gate: str) -> None:
        self.server = server
        self.folder = server.scratch.folder("marks")
        self.base = f'filesystem.write = ["{self.folder}"]\n'
        self.api = server.start(self.base + gate).client()
        self.approver = server.client(self.api.tenant, "--role", "approve")
        self.script = f"echo ran | tee -a {self.folder}/log"

    @property
    def runs(self) -> int:
        """How many times `script` has run."""
        log = self.folder / "log"
        return len(log.read_text().splitlines()) if log.exists() else 0

    def ask(self, runner: Runner | None = None, **fields: object) -> tuple[str, str]:
        """Sends a run that must wait. Returns its id and its approval's."""
        fields = fields if "message" in fields else {"code": self.script, "language": "sh"} | fields
        pending = (runner or self.api.fresh).submit(**fields).ok(202)
        assert pending["outcome"] == "pending"
        return pending["id"], pending["approval"]["id"]

    def decide(self, approval: str, verb: str = "approve", by: Client | None = None, **body: object):
        return (by or self.approver).post(f"/v1/approvals/{approval}/{verb}", body)

    def status(self, approval: str) -> str:
        return self.approver.get(f"/v1/approvals/{approval}").ok()["status"]

    def pending(self) -> list[str]:
        return [approval["id"] for approval in self.approver.get("/v1/approvals").ok()["approvals"]]

    def denial(self, run: str) -> str:
        return self.api.get(f"/v1/runs/{run}", wait="30s").refusal("denied")

    def reconnect(self) -> None:
        self.api, self.approver = self.server.again(self.api), self.server.again(self.approver)
