"""The edges of both Shipyard protocols. AstrBot's own use of them is in clients/test_astrbot.py."""

import os
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta

from compat.protocols import BOUNDARY, FORM, Neo, Ship, both_shipyards, form
from support.host import peak_resident_bytes, wait_until
from support.server import one_user


@both_shipyards
def test_no_path_leads_out_of_a_shipyard_sandbox(api, scratch, protocol):
    canary, session = scratch.canary(), protocol(api)
    session.sh(f"echo own > file; ln -s file near; ln -s {canary.path} far")
    session.sh("mkdir /workspace-other; echo other > /workspace-other/file")
    assert session.download("near").content == b"own\n"
    assert protocol.refusal(session.download("far"))[0] == "not_found"
    for path in "/workspace-other/file", "../workspace-other/file", str(canary.path), "a\0b", "":
        for reply in session.download(path), session.upload(path, b"new"):
            assert protocol.refusal(reply)[0] in ("denied", "invalid_request"), path
            assert protocol is Ship or reply.json["error"]["code"] == "invalid_path"
    assert session.sh("ls -A; cat /workspace-other/file").split() == ["far", "file", "near", "other"]
    assert canary.path.read_text() == canary.secret


@one_user
def test_a_large_file_is_streamed_both_ways(own_server):
    session, content = Ship(own_server.start().client()), os.urandom(1 << 20) * 48
    before = peak_resident_bytes(own_server.process.pid)
    session.upload("/workspace/a/large", content).ok()
    assert session.download("a/large").content == content
    assert peak_resident_bytes(own_server.process.pid) - before < len(content) / 2


@one_user
def test_a_failed_upload_changes_nothing(own_server):
    session = Ship(own_server.start('limits = { disk = "2M" }').client())
    session.sh("printf old > file; mkdir folder")
    whole = form(file=b"new", file_path=b"file")
    faults = [
        (whole[:-20], FORM, "invalid_request"),
        (whole, {}, "invalid_request"),
        (form(file=b"new"), FORM, "invalid_request"),
        (form(file=b"new", file_path=b"folder"), FORM, "invalid_request"),
        (form(**{f"part{n}": b"" for n in range(17)}), FORM, "invalid_request"),
        (form(file=bytes(3 << 20), file_path=b"file"), FORM, "too_large"),
        (whole.replace(BOUNDARY.encode(), b"another") + bytes(2 << 20), FORM, "too_large"),
    ]
    for body, headers, code in faults:
        assert Ship.refusal(session.call("POST", f"{session.route}/upload", body, headers))[0] == code
    assert session.sh("ls -A; cat file").split() == ["file", "folder", "old"]
    session.upload("file", b"").ok()
    assert session.download("file").content == b""


@one_user
def test_a_ships_ttl_stops_it_and_keeps_its_files(api):
    session = Ship(api)
    session.sh("echo kept > file")
    (box,) = map(api.attach, api.sandbox_ids())
    first = session.call("POST", f"{session.route}/extend-ttl", {"ttl": 600}).ok()
    assert (first["ttl"], first["expires_at"]) == (600, box.info()["expires_at"])
    session.call("POST", f"{session.route}/extend-ttl", {"ttl": 0.1}).ok()
    wait_until(lambda: box.info()["status"] == "stopped", "the ship is stopped")
    assert session.call("GET", session.route).ok()["expires_at"] == first["expires_at"]
    assert Ship(api, session.name).route == session.route
    assert session.sh("cat file") == "kept"
    assert (
        session.call("POST", f"{session.route}/extend-ttl", {"ttl": 86400}).ok()["expires_at"]
        > first["expires_at"]
    )


@one_user
@both_shipyards
def test_a_form_that_is_cut_or_has_two_files_changes_nothing(api, protocol):
    session = protocol(api)
    session.upload("file", b"old").ok()
    route = session.route + ("/upload" if protocol is Ship else "/filesystem/upload")
    whole = form(path=b"file", file_path=b"file", file=b"new")
    ending = f"--{BOUNDARY}--\r\n".encode()
    for body in whole.removesuffix(ending), whole.removesuffix(ending) + form(file=b"other"):
        assert protocol.refusal(session.call("POST", route, body, FORM))[0] == "invalid_request"
        assert session.sh("ls -A; cat file") == "file\nold"


@one_user
def test_a_neo_ttl_can_be_extended_and_is_kept(own_server):
    session = Neo(own_server.start().client())
    created = session.open(ttl=100)
    extended = session.call("POST", f"{session.route}/extend_ttl", {"extend_by": 50}).ok()
    start, end = (datetime.fromisoformat(extended[key]) for key in ("created_at", "expires_at"))
    assert (created["status"], extended["status"], end - start) == ("idle", "ready", timedelta(seconds=150))
    own_server.restart()
    session.client = own_server.again(session.client)
    assert session.call("GET", session.route).ok()["expires_at"] == extended["expires_at"]
    session.open(ttl=0.1)
    wait_until(lambda: session.call("GET", session.route).status == 404, "the sandbox expires")


@one_user
def test_a_repeated_idempotency_key_makes_no_second_sandbox(api):
    made = [api.post("/shipyard-neo/v1/sandboxes", {}, headers={"Idempotency-Key": key}) for key in "aab"]
    first, again, other = (reply.ok(201)["id"] for reply in made)
    assert first == again != other


@one_user
def test_a_ship_is_for_the_session_that_made_it(api):
    session = Ship(api)
    for headers, code in ({"X-SESSION-ID": "another"}, "denied"), ({"X-SESSION-ID": ""}, "invalid_request"):
        assert Ship.refusal(session.call("POST", *session.request("touch marker"), headers))[0] == code
    assert session.sh("ls") == ""


@one_user
def test_a_ships_file_operations(api):
    session = Ship(api)
    for content in "one\n", "two\ntwo\n":
        session.perform("fs/write_file", path="/workspace/a", content=content, mode="a").ok()
    refused = [
        ("fs/edit_file", {"path": "a", "old_string": "two", "new_string": "2"}, "2 times"),
        ("fs/edit_file", {"path": "a", "old_string": "three", "new_string": "3"}, "0 times"),
        ("fs/edit_file", {"path": "a", "old_string": "one", "new_string": "one"}, "the same"),
        ("fs/read_file", {"path": "a", "encoding": "gbk"}, "`gbk`"),
        ("fs/read_file", {"path": "absent"}, "No such file"),
        ("fs/read_file", {}, "`path`"),
        ("fs/format", {}, "no operation"),
        ("shell/exec", {"command": "rm a", "background": True}, "`background"),
    ]
    for operation, payload, cause in refused:
        assert cause in session.perform(operation, **payload).ok(400)["detail"]
    edited = session.perform("fs/edit_file", path="a", old_string="two", new_string="2", replace_all=True)
    assert edited.ok()["data"]["replacements"] == 2
    assert session.perform("fs/read_file", path="a", offset=2, limit=1).ok()["data"]["content"] == "2\n"
    session.perform("fs/create_file", path=".run", content="echo $A", mode=0o4755).ok()
    assert session.perform("shell/exec", command="./.run", env={"A": "set"}).ok()["data"]["stdout"] == "set"
    for hidden, names in (False, ["a"]), (True, [".run", "a"]):
        files = session.perform("fs/list_dir", show_hidden=hidden).ok()["data"]["files"]
        assert [file["name"] for file in files] == names


@one_user
def test_history_is_bounded_and_goes_with_its_sandbox(server, api):
    session = Neo(api)
    for _ in range(101):
        ran = session.call("POST", f"{session.route}/python/exec", {"code": "'x' * 20_000"}).ok()
    history = session.call("GET", f"{session.route}/history", limit=1).ok()
    assert (ran["data"]["execution_count"], len(ran["output"]), history["total"]) == (101, 20_002, 100)
    assert "bytes are left out" in history["entries"][0]["output"]
    entry = f"{session.route}/history/{ran['execution_id']}"
    assert Neo.refusal(session.call("PATCH", entry, {"notes": "x" * 5000}))[0] == "invalid_request"

    def kept():
        with closing(sqlite3.connect(f"file:{server.state}/shutfast.db?mode=ro", uri=True)) as database:
            return database.execute("SELECT 1 FROM history WHERE run = ?", [ran["execution_id"]]).fetchall()

    assert kept()
    session.call("DELETE", session.route).ok(204)
    assert not kept()
