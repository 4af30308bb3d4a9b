"""A bare client of `shutfast mcp`."""

import json

from support.host import read_until

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


class Stdio:
    def __init__(self, process):
        self.process = process
        self.send(id=0, method="initialize", params=HELLO)
        assert self.answer()["serverInfo"]["name"] == "shutfast"
        self.send(method="notifications/initialized")

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def start(self, number, script):
        call = {"name": "run_code", "arguments": {"code": script, "language": "bash"}}
        self.send(id=number, method="tools/call", params=call)

    def reply(self):
        return json.loads(read_until(self.process.stdout, b"\n"))

    def answer(self):
        return self.reply()["result"]

    def call(self, tool, **arguments):
        self.send(id=1, method="tools/call", params={"name": tool, "arguments": arguments})
        return self.answer()
