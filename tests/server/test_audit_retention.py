"""Trimming and exporting the audit log, which both leave a chain that can be verified."""

import hashlib
import json
import sqlite3
from contextlib import closing

import pytest

from support.command import REFUSED, printed
from support.host import wait_until
from support.server import one_user

pytestmark = one_user

OLD = 1200
RETAIN = 'server.audit_retention = "30d"'
UNGUARD = "DROP TRIGGER audit_is_never_changed; DROP TRIGGER audit_is_never_cut;"


def write_old_log(server):
    """Replaces the log with entries from 1970, and returns the head at each."""
    server.client()
    heads, previous = {}, "0" * 64
    with closing(sqlite3.connect(server.state / "shutfast.db")) as database, database:
        [(guard,)] = database.execute("SELECT sql FROM sqlite_master WHERE name = 'audit_is_never_cut'")
        database.executescript(f"DROP TRIGGER audit_is_never_cut; DELETE FROM audit; {guard}")
        for seq in range(1, OLD + 1):
            row = [seq, seq, "refused", None, None, '{"n":1.10}']
            previous = hashlib.sha256(json.dumps([previous, *row], separators=",:").encode()).hexdigest()
            database.execute("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?)", [*row, previous])
            heads[seq] = f"{seq}:{previous}"
    return heads


def trimmed_through(server):
    return max((trim["through"] for trim in server.details("audit_trimmed")), default=0)


def export(server, name, *options):
    done = server.command("audit", "export", *options)
    assert done.status == 0, done
    return server.scratch.file(name, done.stdout), done.stderr.split()[-1]


def verify_files(server, *words):
    return server.shutfast.call("audit", "verify", "--file", *words)


def test_old_entries_are_trimmed_on_the_record_and_heads_keep_their_meaning(own_server):
    server, heads = own_server, write_old_log(own_server)
    box = server.start().client().sandbox()
    archive, newer = export(server, "archive")
    assert server.audit()[0]["seq"] == 1
    server.reload(RETAIN).ok(204)
    wait_until(lambda: trimmed_through(server) == OLD, "the old entries have gone")
    assert server.audit()[0]["seq"] == OLD + 1
    assert heads[OLD] in server.command("audit", "verify").output
    for head in newer, heads[OLD]:
        assert server.command("audit", "verify", "--head", head).status == 0
    assert server.command("audit", "verify", "--head", f"{OLD}:{'a' * 64}").status == 1
    for words in ("verify", "--head"), ("export", "--after"):
        done = server.command("audit", *words, heads[7])
        assert (done.status, done.stdout) == (REFUSED, "")
        assert "trimmed" in done.stderr
    rest, _ = export(server, "rest", "--after", newer)
    assert verify_files(server, archive, rest, "--head", heads[7]).status == 0

    one_more = f"DELETE FROM audit WHERE seq = {OLD + 1}"
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        server.sql(one_more)
    server.sql(UNGUARD + one_more)
    done = server.command("audit", "verify")
    assert (done.status, done.stdout) == (1, f"broken: entry {OLD + 1} was removed\n")
    assert printed(box.sh("echo ran")) == "ran"


def test_a_retention_that_may_mean_days_or_months_is_refused(own_server):
    own_server.start("")
    for unclear in "90", '"365"', '"6M"', '"6 m"':
        refused = own_server.reload(f"server.audit_retention = {unclear}")
        assert "no clear unit" in refused.refusal("invalid_request")
    for typed, meant in ("1 year", "365d"), ("2w", "14d"), ("30min", "30m"), ("None", "36500d"):
        own_server.reload(f'server.audit_retention = "{typed}"').ok(204)
        assert own_server.details("config_changed")[-1]["changes"][0]["new"] == meant


def test_a_server_whose_start_was_trimmed_keeps_its_workspaces(own_server):
    api = own_server.start('server.audit_retention = "1ms"').client()
    box = api.sandbox()
    box.put("file", b"kept").ok()
    wait_until(lambda: not own_server.details("server_started"), "the start is trimmed")
    own_server.restart()
    assert own_server.again(api).attach(box.id).get("file").content == b"kept"
    assert own_server.command("audit", "verify").status == 0


@pytest.mark.parametrize(
    "change", ["UPDATE audit SET tenant = 'x' WHERE seq = 600", "DELETE FROM audit WHERE seq <= 600"]
)
def test_a_broken_log_is_not_trimmed_or_exported_into_a_sound_one(own_server, change):
    write_old_log(own_server)
    own_server.sql(UNGUARD + change)
    before = own_server.command("audit", "verify")
    own_server.start(RETAIN)
    wait_until(lambda: "no longer trimmed" in str(own_server.log()), "the trim has met the fault")
    after = own_server.command("audit", "verify")
    assert (after.status, after.stdout) == (1, before.stdout)
    exported = own_server.command("audit", "export")
    assert exported.status == 1
    assert verify_files(own_server, own_server.scratch.file("export", exported.stdout)).status == 1


def test_consecutive_exports_join_and_no_others_do(own_server):
    write_old_log(own_server)
    files, after = [], []
    for name in "abc":
        own_server.client("zoë")
        file, head = export(own_server, name, *after)
        files.append(file)
        after = ["--after", head]
    first, second, third = files
    empty, same_head = export(own_server, "empty", *after)
    assert (empty.read_text(), same_head) == ("", head)
    intact = own_server.command("audit", "verify").output
    assert verify_files(own_server, *files, empty, "--head", head).output == intact
    lines = [line for file in files for line in file.read_text().splitlines()]
    resaved = "\ufeff" + "\r\n".join(json.dumps(json.loads(line), sort_keys=True) for line in lines)
    assert verify_files(own_server, own_server.scratch.file("joined", resaved)).output == intact
    assert "not in the export" in verify_files(own_server, second, third).output
    for words in [first, third], [second, first], [first, first], [first, second, "--head", head]:
        assert verify_files(own_server, *words).status == 1
    edited = lines[5].replace("1.10", "1.1")
    for damaged in [*lines[:5], edited], lines[:5] + lines[6:], [*lines[:5], lines[5][:50]]:
        done = verify_files(own_server, own_server.scratch.file("damaged", "\n".join(damaged)))
        assert done.status == 1
        assert "line 6" in done.stdout
    for unusable in empty, "absent":
        assert verify_files(own_server, unusable).status == REFUSED
