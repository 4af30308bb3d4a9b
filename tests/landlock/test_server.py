"""Persistent sandboxes under `landlock`, and what a server with several tenants needs of it."""

import io
import tarfile

import pytest

from support.command import ending, printed
from support.hosts import HOSTS
from support.needs import need_program


@pytest.fixture
def server(own_server):
    own_server.shutfast = own_server.shutfast.under(HOSTS["filtered"])
    return own_server


def test_ordinary_work_in_a_persistent_sandbox(server, venv_python):
    api = server.start(f'python = {{ interpreter = "{venv_python}" }}').client("acme")
    box = api.sandbox()
    report = box.info()["enforcement"]
    assert (report["backend"], report["isolation"]) == ("landlock", "full")
    assert report["workspace"] == printed(box.sh("pwd")) == str(server.state / "workspaces" / box.id)
    assert box.put("data/sales.csv", b"amount\n40\n2\n", mode="640").ok()["mode"] in {"640", "0640", 0o640}
    printed(box.python("import asyncio, pandas; total = pandas.read_csv('data/sales.csv').amount.sum()"))
    assert printed(box.python("print(asyncio.run(asyncio.sleep(0, total)))")) == "42"
    for program in "git", "gcc", "node":
        need_program(program)
    script = (
        "echo 'int main() {}' > a.c && gcc a.c && ./a.out && git init -q . && git add -A && git commit -qm x"
    )
    assert printed(box.sh(f"{script} && node -p 6*7")) == "42"
    with tarfile.open(fileobj=io.BytesIO(box.call("GET", "/archive", path="data").content)) as archive:
        assert archive.getnames() == ["sales.csv"]
    assert box.call("DELETE", "/files", path=".", recursive="true").status >= 400

    server.restart()
    box = server.again(api).attach(box.id)
    assert printed(box.sh("echo 0 >> data/sales.csv && git diff --name-only")) == "data/sales.csv"


def test_jobs_in_a_persistent_sandbox(server, scratch, sleeper):
    box, canary = server.start("").client().sandbox(), scratch.canary()
    pid = int(printed(box.sh(f"{sleeper} >/dev/null 2>&1 & echo $!")))
    assert [process["pid"] for process in box.processes()] == [pid]
    assert ending(box.sh(f"setsid {sleeper} & {sleeper}", limits={"timeout": "300ms"})) == ("timeout", 124)
    assert sleeper.pids() == [pid]
    printed(box.sh(f"kill {pid}; {sleeper} >/dev/null 2>&1 &"))
    assert box.get(f"/usr/..{canary.path}").refusal("denied")
    assert box.get(f"/usr/..{server.state}/shutfast.db").refusal("denied")
    box.call("DELETE").ok(204)
    assert sleeper.pids() == []


def test_several_tenants_need_a_uid_each(server, user):
    first = server.start("").client("first")
    box = first.sandbox()
    printed(box.sh("echo secret > file"))
    second = server.client("second")
    if user.is_root:
        other = second.sandbox()
        assert len({"0", printed(box.sh("id -u")), printed(other.sh("id -u"))}) == 3
        assert "Permission denied" in other.sh(f"cat ../{box.id}/file")["stderr"]
        return
    for reply in (
        second.fresh.submit(command=["true"]),
        second.post("/v1/sandboxes", {}),
        box.submit(command=["true"]),
    ):
        assert "several tenants" in reply.refusal("isolation_unavailable")
    server.stop()
    assert "several tenants" in server.refusal()
