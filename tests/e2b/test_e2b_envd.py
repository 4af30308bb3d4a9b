"""envd's routes as bytes: the gate, the audit log, others' tokens, bad input, and the user `user`."""

import base64
import gzip
import json
import re
import struct
from contextlib import closing, contextmanager
from http.client import HTTPResponse

import pytest

from support import REPOSITORY
from support.command import printed
from support.e2b import E2bApi, E2bBox, e2b_error
from support.host import descriptors_of, wait_until
from support.oci import entry
from support.server import one_user
from support.small_image import program_files, small_image

START = "/process.Process/Start"
FRAMED = {"Content-Type": "application/connect+json"}


def frame(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def messages(response):
    while header := response.read(5):
        yield json.loads(response.read(struct.unpack(">BI", header)[1]))


def bash(script, **fields):
    return {"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}, **fields}


@contextmanager
def stream(box, route, *sent, headers=None):
    with box.open("POST", route, b"".join(map(frame, sent)), FRAMED | (headers or {})) as response:
        assert response.status == 200
        yield messages(response)


def output(events):
    """The standard output of a command that must succeed."""
    *events, end, last = events
    assert (end["event"]["end"]["exitCode"], last) == (0, {}), events
    chunks = [event["event"].get("data", {}).get("stdout", "") for event in events]
    return b"".join(map(base64.b64decode, chunks)).decode().strip()


def sh(box, script, **headers):
    with stream(box, START, bash(script), headers=headers) as events:
        return output(events)


def stream_error(box, route, *sent, headers=None):
    with stream(box, route, *sent, headers=headers) as events:
        return list(events)[-1]["error"]


def spawn(box, script, **fields):
    with stream(box, START, bash(script, **fields)) as events:
        return next(events)["event"]["start"]["pid"]


def form(*names):
    part = '--edge\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\nnew\r\n'
    body = "".join(map(part.format, names)) + "--edge--\r\n"
    return {"body": body.encode(), "headers": {"Content-Type": "multipart/form-data; boundary=edge"}}


@one_user
def test_every_route_takes_only_its_own_sandboxs_token(stranger, e2b_api, e2b_box):
    source = "".join(path.read_text() for path in REPOSITORY.glob("crates/server/src/compat/e2b/envd/*.rs"))
    routes = re.findall(r'route\(\s*"/e2b([^"]+)",\s*(get|post)', source)
    assert len(routes) > 20
    for other in e2b_api.create(), E2bApi(stranger).create():
        thief = E2bBox(e2b_api, e2b_box.created | {"envdAccessToken": other.created["envdAccessToken"]})
        for route, method in routes:
            assert thief.call(method.upper(), route, {}).status == 401, route


@one_user
def test_a_sandboxs_processes_and_watches_are_not_found_from_another(stranger, e2b_api, e2b_box):
    pid = spawn(e2b_box, "cat", tag="ours")
    watcher = e2b_box.call("POST", "/filesystem.Filesystem/CreateWatcher", {}).ok()
    calls = [("filesystem.Filesystem/GetWatcherEvents", watcher)]
    calls += [("filesystem.Filesystem/RemoveWatcher", watcher)]
    calls += [("process.Process/Update", {"process": {"pid": pid}})]
    calls += [("process.Process/SendInput", {"process": {"tag": "ours"}})]
    calls += [("process.Process/SendSignal", {"process": {"pid": pid}, "signal": "SIGNAL_SIGKILL"})]
    for other in e2b_api.create(), E2bApi(stranger).create():
        assert other.call("POST", "/process.Process/List", {}).ok() == {"processes": []}
        assert (
            stream_error(other, "/process.Process/Connect", {"process": {"pid": pid}})["code"] == "not_found"
        )
        for route, body in calls:
            assert other.call("POST", f"/{route}", body).json["code"] == "not_found", route
    for route, body in calls:
        e2b_box.call("POST", f"/{route}", body).ok()


@one_user
def test_the_gate_judges_the_script_and_the_log_records_it(own_server):
    server = own_server.start('gate = { deny = ["rm -r"], ask = ["touch"] }')
    api = server.client()
    box, person = E2bApi(api).create(), server.client(api.tenant, "--role", "approve")

    def approvals(status):
        return person.get("/v1/approvals", status=status).ok()["approvals"]

    assert sh(box, 'mkdir x; echo "rm -rf x"') == "rm -rf x"
    for fields in {}, {"pty": {}}:
        refusal = stream_error(box, START, bash("true; /bin/rm -fR x", **fields))
        assert (refusal["code"], "rm -r" in refusal["message"]) == ("permission_denied", True)

    def send(script):
        body = frame(bash(script))
        connection = api.connect()
        head = f"POST /e2b{START} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}X-Access-Token: {box.created['envdAccessToken']}\r\n\r\n".encode() + body)
        wait_until(lambda: approvals("pending"), "a person is asked")
        return connection

    send("touch never").close()
    wait_until(lambda: approvals("withdrawn"), "the approval is withdrawn")
    with send("touch approved; ls") as connection, closing(HTTPResponse(connection)) as response:
        person.post(f"/v1/approvals/{approvals('pending')[0]['id']}/approve", {}).ok()
        response.begin()
        assert output(messages(response)).split() == ["approved", "x"]

    selector = {"process": {"pid": spawn(box, "cat")}}
    box.call("POST", "/process.Process/SendSignal", selector | {"signal": 9}).ok()
    events = [entry["event"] for entry in server.audit("--tenant", api.tenant)]
    names = "run_denied", "refused", "run_started", "run_signaled"
    assert [events.count(name) for name in names] == [2, 2, 3, 1]


@one_user
def test_a_gate_that_denies_by_default_denies_a_login_shell(own_server):
    own_server.start('gate = { default = "deny", allow = ["echo", "/bin/bash"] }')
    box = E2bApi(own_server.client()).create()
    box.call("POST", "/files", b"touch ran", path=".bash_profile").ok()
    assert stream_error(box, START, bash("echo a"))["code"] == "permission_denied"
    with stream(box, START, {"process": {"cmd": "/bin/bash", "args": ["-c", "echo a"]}}) as events:
        assert output(events) == "a"
    assert box.native.names() == [".bash_profile"]


@one_user
def test_input_can_be_streamed_and_a_timeout_ends_the_command(e2b_box):
    with stream(e2b_box, START, bash("cat", tag="reader")) as events:
        next(events)
        sent = [{"start": {"process": {"tag": "reader"}}}, {"keepalive": {}}]
        sent += [{"data": {"input": {"stdin": base64.b64encode(word).decode()}}} for word in (b"a", b"b")]
        with stream(e2b_box, "/process.Process/StreamInput", *sent) as replies:
            assert list(replies) == [{}, {}]
        e2b_box.call("POST", "/process.Process/CloseStdin", {"process": {"tag": "reader"}}).ok()
        assert output(events) == "ab"
    ending = stream_error(e2b_box, START, bash("sleep 600"), headers={"Connect-Timeout-Ms": "200"})
    assert ending["code"] == "deadline_exceeded"
    assert e2b_box.native.in_progress() == []


@one_user
def test_bad_frames_are_refused(e2b_box):
    whole = frame(bash("touch ran"))
    for body in b"", whole[:-1], whole * 2, b"\x01" + whole[1:], whole[5:], b"\0\xff\xff\xff\xff", frame({}):
        with e2b_box.open("POST", START, body, FRAMED) as response:
            assert [last["error"]["code"] for last in messages(response)] == ["invalid_argument"], body
    assert e2b_box.native.names() == []


@one_user
def test_a_bad_upload_changes_nothing(own_server):
    box = E2bApi(own_server.start('limits.disk = "8M"').client()).create()
    packed = gzip.compress(b"old")

    def upload(body, **headers):
        return box.call("POST", "/files", body, headers={"Content-Encoding": "gzip"} | headers, path="file")

    upload(packed).ok()
    for damaged in b"", b"plain", gzip.compress(b"new")[:-4], gzip.compress(b"new")[:-8] + bytes(8):
        e2b_error(upload(damaged), 400)
    e2b_error(upload(gzip.compress(bytes(32 << 20))), 507)
    e2b_error(upload(packed, **{"X-Metadata-Key": "x" * 5000}), 400)
    e2b_error(upload(packed, **{"Content-Encoding": "br"}), 400)
    assert box.call("POST", "/filesystem.Filesystem/Remove", {}).status == 400
    assert (box.native.names(), box.call("GET", "/files", path="file").content) == (["file"], b"old")


@one_user
def test_a_path_in_the_url_is_the_only_one_that_a_form_can_write(e2b_box):
    e2b_error(e2b_box.call("POST", "/files", **form("first", "second"), path="named"), 400)
    assert e2b_box.native.names() == ["named"]
    e2b_box.call("POST", "/files", **form("first", "second")).ok()
    assert e2b_box.native.names() == ["first", "named", "second"]


@one_user
def test_a_watch_that_is_left_behind_goes_with_its_sandbox(own_server):
    server = own_server.start("server.pool = 0")
    api = E2bApi(server.client())
    api.create().control("DELETE").ok(204)
    before = descriptors_of(server.process.pid)[0]
    for _ in range(8):
        box = api.create()
        box.call("POST", "/filesystem.Filesystem/CreateWatcher", {}).ok()
        box.control("DELETE").ok(204)
    # Each watch holds two, and the store may have opened a few more.
    wait_until(lambda: descriptors_of(server.process.pid)[0] < before + 8, "the watches are forgotten")


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_the_users_home_is_the_workspace_and_lasts_as_it_does(own_server, backend):
    server = own_server.start(f'backend = "{backend}"')
    client = server.client()
    box = E2bApi(client).create()
    assert sh(box, "id -un; id -gn; echo $USER ~user; git config user.name").split() == [
        *("user", "user", "user", "/home/user", "sandbox")
    ]
    sh(box, "mkdir -p /home/user/a; echo 1 >/home/user/a/b; echo 2 >~/c; echo 3 >/workspace/d")
    box.call("POST", "/files", b"4\n", headers={"X-Metadata-Key": "kept"}, path="/home/user/e").ok()
    (fork,) = box.native.fork(1)
    assert printed(fork.sh("cat a/b c d e")).split() == ["1", "2", "3", "4"]
    server.restart()
    box = E2bBox(E2bApi(server.again(client)), box.created)
    assert sh(box, "cd /home/user; cat a/b c d e").split() == ["1", "2", "3", "4"]
    found = box.call("POST", "/filesystem.Filesystem/Stat", {"path": "e"}).ok()["entry"]
    assert (found["owner"], found["metadata"]) == ("user", {"key": "kept"})
    assert printed(box.api.client.sandbox().sh("id -un; test ! -e /home/user")) == "sandbox"


def test_the_home_is_the_real_working_folder_in_a_fork_too(e2b_box):
    sh(e2b_box, "echo kept >file")
    (forked,) = e2b_box.control("POST", "/fork", {}).ok(201)
    fork = E2bBox(e2b_box.api, forked["sandbox"])
    assert sh(fork, "pwd -P; cat /home/user/file").split() == ["/home/user", "kept"]


def test_a_granted_workspace_is_reached_from_the_home_and_gets_no_settings(own_server, scratch):
    folder = scratch.folder("project")
    box = E2bApi(own_server.start(f'filesystem.workspace = "{folder}"').client()).create()
    sh(box, "touch /home/user/made ~/.settings")
    box.call("POST", "/files", b"", path="/home/user/uploaded").ok()
    assert sorted(path.name for path in folder.iterdir()) == ["made", "uploaded"]


def test_in_an_image_the_home_lasts_and_a_login_shell_keeps_its_path(own_server):
    profile = 'PATH=/bin:/usr/bin; for part in /etc/profile.d/*.sh; do . "$part"; done'
    files = [entry("etc/profile", profile, mode=0o644), entry("home/user/shipped", "1\n", mode=0o644)]
    files += [file for name in ("/bin/bash", "/bin/sed", "/usr/bin/tr") for file in program_files(name)]
    small_image(own_server.shutfast, *files)
    client = own_server.start('backend = "native"\nimage = "localhost/small"').client()
    box = E2bApi(client).create(envVars={"PATH": "/own"})
    script = "echo ${PATH%%:*} $HOME $PWD $USER $(<shipped); echo 2 >file"
    assert sh(box, script) == "/own /home/user /home/user root 1"
    assert sh(box, "echo $HOME $PWD", Authorization="Basic cm9vdDo=") == "/root /root"
    own_server.restart()
    box = E2bBox(E2bApi(own_server.again(client)), box.created)
    assert box.call("GET", "/files", path="/home/user/file").content == b"2\n"
