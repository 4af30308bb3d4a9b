"""A full disk, a damaged database, and callers that vanish."""

import os
import random
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from endurance.sizes import SEED
from support.command import notes, printed
from support.e2b import E2bApi, e2b_error
from support.host import descriptors_of, read_until, wait_until
from support.needs import need
from support.server import Server, one_user
from support.users import CURRENT

as_current_user = pytest.mark.parametrize("user", [CURRENT], ids=str)


@pytest.fixture
def cramped(shutfast, scratch):
    """A server with a disk of 8 MiB, in a new mount namespace; and its state folder as seen from outside."""
    need(CURRENT.is_root, "root, to mount a small disk")
    folder = scratch.folder("state")
    script = f"mount -t tmpfs -o size=8m,mode=700 small {folder} && echo mounted && read end"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes) as holder:
        read_until(holder.stdout, b"mounted\n")
        enter = f'#!/bin/sh\nexec nsenter --target {holder.pid} --mount {shutfast.binary} "$@"'
        (wrapper := scratch.file("wrapper", enter)).chmod(0o755)
        with Server(replace(shutfast, binary=wrapper), scratch) as server:
            yield server, Path(f"/proc/{holder.pid}/root{folder}")


def fill(state: Path) -> None:
    with suppress(OSError):
        (state / "ballast").write_bytes(bytes(9 << 20))


@as_current_user
def test_a_full_disk_stops_work_and_loses_nothing(cramped, scratch):
    (server, state), marks = cramped, scratch.folder("marks")
    api = server.start(f'filesystem.write = ["{marks}"]').client()
    box = api.sandbox()
    box.put("kept", b"old").ok()
    results = [api.fresh.sh("echo before")]
    fill(state)
    box.put("kept", bytes(1 << 20)).refusal("too_large")
    assert api.get("/readyz").status == 503
    # The log's file may have room left from earlier, and a checkpoint may free some of it at any time.
    for number in range(2000):
        if (reply := api.fresh.submit(command=["touch", f"{marks}/{number}"])).status != 200:
            break
        # The room may run out between a run's start and its end.
        if "was not recorded" not in notes(reply.json):
            results.append(reply.json)
    reply.refusal("audit_unavailable")
    assert sorted(map(int, os.listdir(marks))) == list(range(number))
    assert api.get("/readyz").status == 503

    (state / "ballast").unlink()
    printed(api.fresh.sh(f"touch {marks}/ran"))
    assert (marks / "ran").exists()
    wait_until(lambda: api.get("/readyz").status == 200, "it is ready again")
    server.restart()
    api = server.again(api)
    assert api.attach(box.id).get("kept").content == b"old"
    assert [api.get(f"/v1/runs/{result['id']}").ok() for result in results] == results
    assert server.command("audit", "verify").status == 0


@as_current_user
def test_results_expire_even_from_a_full_disk(cramped):
    server, state = cramped
    api = server.start('server.result_retention = "2s"').client()

    def fill_while_a_result_is_kept() -> list[Path]:
        (state / "ballast").unlink(missing_ok=True)
        printed(api.fresh.sh("yes | head -c 1M"))
        fill(state)
        return list((state / "results").iterdir())

    wait_until(fill_while_a_result_is_kept, "the disk is full before the result has expired")
    while api.fresh.submit(command=["true"]).status == 200 and shutil.disk_usage(state).free == 0:
        pass
    wait_until(lambda: api.fresh.submit(command=["true"]).status == 200, "the result's room is free again")


@as_current_user
def test_a_templates_upload_leaves_room_for_the_audit_log(cramped):
    server, state = cramped
    api = server.start("").client()
    url = urlsplit(E2bApi(api).call("GET", "/templates/app/files/abc").ok(201)["url"])
    refused = api.call("PUT", url.path, b"archive", key=url.query.removeprefix("key="))
    assert "would leave less than 256M" in e2b_error(refused, 503)
    assert list(state.glob("uploads/*/*")) == []


DAMAGE = {
    "emptied": lambda data, _: b"",
    "not a database": lambda data, _: b"notes\n" * 2000,
    "cut short": lambda data, _: data[: len(data) // 2],
    "pages zeroed": lambda data, _: data[:8192] + bytes(len(data) - 8192),
    "pages overwritten": lambda data, chance: data[:8192] + chance.randbytes(len(data) - 8192),
    "a sandbox's id": lambda data, _: data.replace(b"sbx_", b"sbx-", 1),
    "removed": None,
}


@one_user
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_stops_the_start_and_spares_the_workspaces(own_server, scratch, damage):
    api = own_server.start().client()
    box = api.sandbox()
    box.put("kept", b"old").ok()
    own_server.stop()
    backup = shutil.copytree(own_server.state, scratch.path / "backup")
    database = own_server.state / "shutfast.db"
    for file in own_server.state.glob("shutfast.db-*"):
        assert file.name.endswith("shm") or file.stat().st_size == 0, (
            "a stopped server leaves a whole database"
        )
    if DAMAGE[damage]:
        database.write_bytes(DAMAGE[damage](database.read_bytes(), random.Random(SEED)))
    else:
        database.unlink()
    assert "backup" in own_server.refusal()
    assert [file.read_bytes() for file in own_server.holds("kept")] == [b"old"]

    scratch.own(Path(shutil.copy(backup / "shutfast.db", database)))
    assert own_server.start().again(api).attach(box.id).get("kept").content == b"old"


@one_user
def test_a_log_that_has_lost_its_database_is_kept(own_server):
    own_server.start().client()
    own_server.stop(signal.SIGKILL)
    log = (own_server.state / "shutfast.db-wal").read_bytes()
    (own_server.state / "shutfast.db").unlink()
    assert "backup" in own_server.refusal()
    assert "backup" in own_server.command("token", "create", "--tenant", "new").stderr
    assert (own_server.state / "shutfast.db-wal").read_bytes() == log


@one_user
def test_callers_that_vanish_leave_nothing_behind(own_server, sleeper):
    api = own_server.start("server.pool = 0").client()
    box, pid = api.sandbox(), own_server.process.pid
    printed(box.sh("head -c 20M /dev/zero > big"))
    printed(api.fresh.sh("true"))
    before = descriptors_of(pid)[0]
    callers = [api.begin("PUT", f"{box.route}/files?path=big", 1 << 20, b"x") for _ in range(4)]
    callers += [api.begin("GET", f"{box.route}/{what}", 0) for what in ("files?path=big", "archive")]
    for runner in api.fresh, box:
        for stream in "true", "false":
            body = f'{{"command": ["sh", "-c", "{sleeper}"], "stream": {stream}}}'.encode()
            callers.append(api.begin("POST", f"{runner.route}/runs", len(body), body))
    sleeper.wait_for(4)
    for caller in callers:
        # A reset, as from a machine that has restarted.
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        caller.close()
    sleeper.wait_for(0)
    wait_until(lambda: descriptors_of(pid)[0] <= before, "its descriptors are closed")
    wait_until(lambda: box.names() == ["big"] and not box.processes(), "the calls have ended")
    assert box.stat("big").ok()["size"] == 20 << 20
