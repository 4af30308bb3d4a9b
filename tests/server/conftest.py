"""Tests share one server for each user, unless they need a config or a fate of their own."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from compat.protocols import PROTOCOLS
from support.client import Client, Sandbox
from support.host import wait_until
from support.server import standing_server
from support.server_fixtures import *  # noqa: F403
from support.users import USERS


@dataclass(frozen=True)
class SlowCalls:
    """Calls that the server must give time to, or give up on. Other tests go on meanwhile."""

    api: Client
    box: Sandbox
    connections: dict[str, socket.socket]
    unread_run: str
    stranger_was_served: bool


@pytest.fixture(scope="session")
def slow_calls(binary: Path, public_folder: Path) -> Iterator[SlowCalls]:
    config = 'limits = { timeout = "10m" }'
    with standing_server(binary, USERS[-1], public_folder, config) as server, ExitStack() as stack:
        api = server.client()
        box, flooded = api.sandbox(), api.sandbox()
        box.put("kept", b"old").ok()
        endless = {"command": ["sh", "-c", "yes | head -c 200000000; sleep 300"], "stream": True}
        connections = {
            "silence": api.connect(),
            "headers": api.connect(),
            "json": api.begin("POST", "/v1/runs", 100, b'{"code": '),
            "upload": api.begin("PUT", f"{box.route}/files?path=kept", 100, b"new"),
            "archive": api.begin("PUT", f"{box.route}/archive?path=tree", 10240, b"x"),
            "unread": stack.enter_context(flooded.send(**endless)),
            "long run": stack.enter_context(api.fresh.send(command=["sh", "-c", "sleep 35; echo woke"])),
        }
        for protocol in PROTOCOLS:
            connections[protocol.__name__] = protocol(api).send("sleep 35; echo woke")
        for connection in connections.values():
            stack.enter_context(connection)
        connections["headers"].sendall(b"GET /healthz HTTP/1.1\r\nHost: loc")
        wait_until(flooded.in_progress, "the unread run has started")
        served = server.client().fresh.sh("echo served")["stdout"] == "served\n"
        yield SlowCalls(api, box, connections, flooded.in_progress()[0]["id"], served)


@pytest.fixture(scope="session", autouse=True)
def _start_slow_calls_early(request: pytest.FixtureRequest) -> None:
    if any(map(_awaits_slow_call, request.session.items)):
        request.getfixturevalue("slow_calls")


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items.sort(key=_awaits_slow_call)


def _awaits_slow_call(item: pytest.Function) -> bool:
    return "slow_calls" in item.fixturenames
