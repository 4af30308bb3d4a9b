"""A write beside a grant fails and names the folder to grant, since it would never reach the host."""

import sqlite3
from contextlib import closing

import pytest

from cli.test_denials import fixed, flags_in, on_both, only_note
from compat.mcp_stdio import Stdio
from support.command import printed
from support.needs import need_program
from support.server import one_user
from support.users import USERS


@pytest.fixture
def scratch(scratch):
    return scratch.given_to(USERS[-1])


@pytest.fixture
def box(shutfast, backend):
    return shutfast.with_options("--backend", backend)


@pytest.fixture
def data(scratch):
    return scratch.file("other/x.csv", "a\n")


@pytest.mark.parametrize(
    "script", ["sort {0}/x.csv > {0}/new", 'python3 -c \'open("{0}/new", "w")\'', "mkdir -p {0}/new/sub"]
)
@on_both
def test_a_write_beside_a_granted_file_fails_until_its_folder_is_granted(box, data, script):
    note, _ = fixed(box.with_options("--read", data), script.format(data.parent))
    assert flags_in(note) == ["--write", str(data.parent)]
    assert data.with_name("new").exists()


@one_user
@on_both
def test_a_write_above_the_workspace_fails_and_the_sandboxes_own_folders_take_writes(box, scratch):
    project = scratch.folder("other/project")
    box = box.with_options("--workspace", project)
    assert flags_in(only_note(box.sh("echo > ../out.txt"))) == ["--write", str(project.parent)]
    assert printed(box.sh("touch a /a /tmp/a /var/tmp/a ~/a && echo made")) == "made"


@one_user
@on_both
def test_a_home_above_a_grant_takes_writes(box, scratch):
    model = scratch.file("other/.cache/model")
    words = ["--read", model, "--env", f"HOME={model.parents[1]}"]
    assert printed(box.sh("touch ~/a ~/.cache/a && echo made", *words)) == "made"


@one_user
@pytest.mark.parametrize("script", ["sed -i s/a/b/", "echo b > new; mv new"])
def test_replacing_a_file_that_is_granted_alone_names_its_folder(shutfast, data, script):
    note, _ = fixed(shutfast.with_options("--write", data), f"{script} {data}")
    assert (flags_in(note), data.read_text()) == (["--write", str(data.parent)], "b\n")


@one_user
@pytest.mark.parametrize(
    ("flag", "mode", "query"), [("--read", "wal", ""), ("--write", "delete", "drop table t;")]
)
def test_a_database_that_is_granted_alone_has_room_for_its_journal(shutfast, scratch, flag, mode, query):
    need_program("sqlite3")
    path = scratch.file("other/a.db", "")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"pragma journal_mode = {mode}; create table t(a); create table u(a)")
    assert printed(shutfast.sh(f"sqlite3 {path} '{query} select count(*) from u'", flag, path)) == "0"


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_file_beside_a_database_that_is_granted_alone_is_not_lost_in_silence(shutfast, scratch, backend):
    need_program("sqlite3")
    path = scratch.file("other/a.db", "")
    with closing(sqlite3.connect(path)) as database:
        database.executescript("create table t(a)")
    box = shutfast.with_options("--backend", backend, "--write", path)
    if backend == "landlock" and shutfast.user.is_root:
        box = box.with_options("--waive", "privileges")
    assert box.sh(f"sqlite3 {path} 'insert into t values (1)'")["notes"] == []
    export = f"sqlite3 {path} 'select * from t' > {path.parent}/out.csv"
    (note,) = box.sh(export)["notes"]
    assert "out.csv` is not saved" in note
    assert box.sh(export, *flags_in(note))["notes"] == []
    assert (path.parent / "out.csv").read_text() == "1\n"


@one_user
@pytest.mark.parametrize(
    ("script", "flag"),
    [
        ("touch s.py; cp s.py {0}/", "--write"),
        ("wc {0}/*.csv", "--read"),
        ("sqlite3 {0}/a.db 'create table t(a)'", "--write"),
        ("python3 -c 'import sqlite3; sqlite3.connect(\"{0}/a.db\")'", "--write"),
    ],
)
def test_a_host_folder_is_named_whatever_the_complaint(shutfast, data, script, flag):
    need_program(script.split()[0])
    assert flags_in(fixed(shutfast, script.format(data.parent))[0]) == [flag, str(data.parent)]


@one_user
def test_a_working_folder_outside_the_sandbox_names_its_grant(shutfast, data):
    words = ["--cwd", data.parent, "--", "ls"]
    assert f"--read {data.parent}" in shutfast.run(*words).stderr
    assert shutfast.run("--read", data.parent, *words).stdout == "x.csv\n"


@one_user
def test_mcp_refuses_a_write_that_would_be_lost(shutfast, data):
    with shutfast.spawn("mcp", "--read", data) as process:
        answer = Stdio(process).call("write_file", path=str(data.with_name("new")), content="x")
        process.stdin.close()
    assert answer["isError"]
    assert f"--write {data.parent}" in answer["content"][0]["text"]
