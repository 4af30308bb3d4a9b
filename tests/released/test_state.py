"""A state folder of each released schema opens whole. An archive here is never changed."""

import fcntl
import json
import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from support.client import Client
from support.command import printed
from support.server import Server, one_user

HERE = Path(__file__).parent
CONFIG = """
gate.ask = ["tee"]
[server]
sandbox_ttl = "3650d"
sandbox_idle = "3650d"
result_retention = "3650d"
approval_timeout = "3650d"
"""


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def record(server: Server, archive: Path) -> None:
    """Stores one of everything, with what the server said of it."""
    api, revoked = server.client("acme", "--role", "admin"), server.client("acme")
    assert server.command("token", "revoke", revoked.token).status == 0
    box = api.sandbox(limits={"pids": 50})
    box.put("notes/é.txt", b"kept").ok()
    results = [box.python("6 * 7"), api.fresh.sh("yes | head -c 200000")]
    asker = server.client("acme")
    denied, pending = (asker.fresh.submit(code="echo a | tee", language="sh").ok(202) for _ in range(2))
    api.post(f"/v1/approvals/{denied['approval']['id']}/deny", {"note": "not today"}).ok()
    said = {"token": api.token, "revoked": revoked.token, "sandbox": box.info(), "snapshot": box.snapshot()}
    said |= {"results": results, "denied": denied, "pending": pending}
    said["background"] = asker.attach(box.id).submit(command=["tee", "ran"], background=True).ok(202)
    server.stop()
    said |= {"audit": server.audit(), "head": server.command("audit", "head").output.strip()}
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(server.state, "state", filter=without_owner)
        tar.add(server.scratch.file("said.json", json.dumps(said)), "said.json", filter=without_owner)


@one_user
def test_this_schema_has_a_stored_folder(own_server):
    own_server.start(CONFIG)
    with closing(sqlite3.connect(own_server.state / "shutfast.db")) as database:
        [(schema,)] = database.execute("PRAGMA user_version")
    archive = HERE / f"state-{schema}.tar.xz"
    if os.environ.get("SHUTFAST_TEST_RECORD") and not archive.exists():
        record(own_server, archive)
    assert archive.exists(), "record it: see conftest.py"


@pytest.mark.parametrize("archive", sorted(HERE.glob("state-*.tar.xz")), ids=lambda path: path.name)
def test_a_released_state_folder_opens_whole(own_server, scratch, archive):
    with tarfile.open(archive) as tar:
        tar.extractall(scratch.path)
    scratch.own_tree(own_server.state)
    said = json.loads((scratch.path / "said.json").read_text())
    api = Client(own_server.start(CONFIG).url, said["token"])

    api.with_token(said["revoked"]).get("/v1/runtime").refusal("unauthorized")
    assert own_server.audit()[: len(said["audit"])] == said["audit"]
    assert own_server.command("audit", "verify", "--head", said["head"]).status == 0
    for result in said["results"]:
        assert api.get(f"/v1/runs/{result['id']}").ok().items() >= result.items()
    box = api.attach(said["sandbox"]["id"])
    for key in "profile", "limits", "created_at":
        assert box.info()[key] == said["sandbox"][key]
    assert printed(box.sh("cat notes/é.txt")) == "kept"
    assert api.sandbox(snapshot=said["snapshot"]["id"]).get("notes/é.txt").content == b"kept"
    assert "not today" in api.get(f"/v1/runs/{said['denied']['id']}").refusal("denied")
    api.post(f"/v1/approvals/{said['pending']['approval']['id']}/approve", {}).ok()
    assert printed(api.wait(said["pending"]["id"])) == "a"
    if "background" in said:
        api.post(f"/v1/approvals/{said['background']['approval']['id']}/approve", {}).ok()
        printed(api.wait(said["background"]["id"]))
        assert "ran" in box.names()


@one_user
def test_a_folder_is_not_migrated_beneath_an_older_server(own_server, scratch):
    with tarfile.open(HERE / "state-1.tar.xz") as tar:
        tar.extractall(scratch.path)
    scratch.own_tree(own_server.state)

    def schema():
        with closing(sqlite3.connect(own_server.state / "shutfast.db")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    # A server holds this lock for as long as it runs.
    lock = os.open(own_server.state, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    refused = own_server.command("token", "list")
    os.close(lock)
    assert (refused.status, schema()) == (125, 1)
    assert "an older server is using" in refused.stderr
    assert own_server.command("token", "list").status == 0
    assert schema() > 1
