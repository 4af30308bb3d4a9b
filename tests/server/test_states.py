"""A sandbox's states: what the store says of them, and what other calls do during a start."""

import os
import select
import signal
import sqlite3
from contextlib import closing

import pytest

from support.client import Reply
from support.command import notes, printed
from support.host import cgroups_of, descendants, is_alive, wait_until
from support.server import one_user

pytestmark = one_user

LOG_TRANSITIONS = """
    CREATE TABLE transitions (state, stop_reason);
    CREATE TRIGGER log AFTER UPDATE OF state ON sandboxes
    BEGIN INSERT INTO transitions VALUES (new.state, new.stop_reason); END
"""
# This holds a start for a few seconds, after its instance has been built.
SLOW_START = """
    CREATE VIEW slow AS
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000000) SELECT max(i) FROM n;
    CREATE TRIGGER slow_start BEFORE UPDATE OF state ON sandboxes WHEN new.state = 'running'
    BEGIN SELECT * FROM slow; END
"""
REFUSE = "CREATE TRIGGER broken BEFORE {} ON sandboxes {} BEGIN SELECT RAISE(ABORT, 'disk full'); END"


def rows(server, query):
    with closing(sqlite3.connect(server.state / "shutfast.db")) as database:
        return database.execute(query).fetchall()


def stored(server):
    return rows(server, "SELECT state, stop_reason FROM sandboxes")


def stopped_sandbox(server):
    """A sandbox with one file, which the server has taken over from an earlier one."""
    api = server.start().client()
    box = api.sandbox()
    box.put("file", b"kept").ok()
    server.restart()
    api = server.again(api)
    return api, api.attach(box.id)


def begin_slow_start(server, api, box):
    server.sql(SLOW_START)
    caller = api.begin("GET", f"{box.route}/files?path=file", 0)
    wait_until(server.first_processes, "the new instance exists")
    assert stored(server) == [("starting", None)]
    return caller


def test_each_transition_is_stored(own_server):
    api = own_server.start().client()
    box = api.sandbox(idle="1s")
    keeps_it_busy = box.start("sleep 300")
    own_server.sql(LOG_TRANSITIONS)
    api.cancel(keeps_it_busy)
    wait_until(lambda: stored(own_server) == [("stopped", "idle")], "it is stopped")
    box.start("sleep 300")
    own_server.stop()
    assert rows(own_server, "SELECT * FROM transitions") == [
        ("stopped", "idle"),
        ("starting", None),
        ("running", None),
        ("stopped", "server_stopped"),
    ]


def test_a_server_takes_over_what_a_crash_left_running(own_server):
    own_server.start().client().sandbox()
    own_server.stop(signal.SIGKILL)
    query = "SELECT state, stop_reason, owner FROM sandboxes"
    left = rows(own_server, query)
    own_server.start()
    first, second = (start["server"] for start in own_server.details("server_started"))
    assert first != second
    assert left == [("running", None, first)]
    assert rows(own_server, query) == [("stopped", "server_restarted", second)]


def test_an_instance_that_dies_unused_is_stored_as_stopped(own_server):
    box = own_server.start().client().sandbox()
    os.kill(own_server.first_processes()[0], signal.SIGKILL)
    wait_until(lambda: stored(own_server) == [("stopped", "unhealthy")], "it is stopped")
    assert "health check" in notes(box.sh("true"))


def test_readers_do_not_wait_for_a_start_and_users_share_it(own_server):
    api, box = stopped_sandbox(own_server)
    with begin_slow_start(own_server, api, box) as first:
        with api.begin("GET", f"{box.route}/files?path=file", 0) as second:
            assert (box.info()["status"], box.info()["enforcement"]) == ("stopped", None)
            assert api.sandbox_ids() == [box.id]
            assert select.select([first, second], [], [], 0)[0] == []
            assert Reply.read(second).content == b"kept"
        assert Reply.read(first).content == b"kept"
    assert len(own_server.details("sandbox_rebuilt")) == 1
    assert len(own_server.first_processes()) == 1
    assert box.info()["status"] == "running"


def test_a_delete_during_a_start_ends_the_new_instance(own_server):
    api, box = stopped_sandbox(own_server)
    with begin_slow_start(own_server, api, box) as caller:
        box.call("DELETE").ok(204)
        assert own_server.first_processes() == []
        Reply.read(caller).refusal("not_found")
    assert stored(own_server) == []
    assert own_server.holds(box.id) == []


def test_a_shutdown_during_a_start_ends_the_new_instance(own_server):
    api, box = stopped_sandbox(own_server)
    own_server.reload('server = { shutdown_grace = "1ms" }').ok(204)
    own_server.sql(SLOW_START.replace("10000000", "30000000"))
    with api.begin("GET", f"{box.route}/files?path=file", 0):
        wait_until(own_server.first_processes, "the new instance exists")
        tree = descendants(own_server.process.pid)
        assert own_server.stop() == 0
    assert not any(map(is_alive, tree))
    assert cgroups_of(own_server.process.pid) == []
    assert stored(own_server) == [("stopped", "server_stopped")]


@pytest.mark.parametrize("state", ["starting", "running"])
def test_a_start_that_cannot_be_stored_leaves_no_instance(own_server, state):
    _, box = stopped_sandbox(own_server)
    own_server.sql(REFUSE.format("UPDATE", f"WHEN new.state = '{state}'"))
    box.get("file").refusal("audit_unavailable")
    assert own_server.first_processes() == []
    assert stored(own_server) == [("stopped", "start_failed")]
    own_server.sql("DROP TRIGGER broken")
    assert "the server restarted" in notes(box.sh("true"))


def test_a_stop_that_cannot_be_stored_still_ends_the_instance(own_server, sleeper):
    box = own_server.start().client().sandbox(idle="1s")
    keeps_it_busy = box.start("sleep 300")
    own_server.sql(REFUSE.format("UPDATE", "WHEN new.state = 'stopped'"))
    printed(box.sh(f"setsid {sleeper} >/dev/null 2>&1 &"))
    sleeper.wait_for(1)
    box.client.cancel(keeps_it_busy)
    sleeper.wait_for(0)
    assert box.info()["status"] == "stopped"


def test_a_delete_that_cannot_be_stored_ends_the_instance_and_keeps_the_files(own_server):
    box = own_server.start().client().sandbox()
    box.put("file", b"kept").ok()
    own_server.sql(REFUSE.format("DELETE", ""))
    box.call("DELETE").refusal("audit_unavailable")
    assert own_server.first_processes() == []
    assert stored(own_server) == [("stopped", "deleted")]
    assert box.get("file").content == b"kept"
