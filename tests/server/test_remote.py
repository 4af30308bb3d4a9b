"""The `remote` back end, against a second server."""

import io
import signal
import ssl
import tarfile

import pytest

from server.test_snapshots import tree
from support.certificates import certify
from support.client import Reply
from support.command import ending, printed
from support.files import Scratch
from support.host import wait_until
from support.proxies import knowing_the_server, proxy_to
from support.server import Server, one_user

pytestmark = one_user


@pytest.fixture
def far(shutfast, scratch):
    with Server(shutfast, Scratch(scratch.folder("far"), scratch.owner)) as server:
        yield server


def config(scratch, client):
    token = scratch.file("etc/token", f"\ufeff{client.token}\r\n")
    return f'backend = "remote"\nremote = {{ url = "{client.url}/", token_file = "{token}" }}\n'


def through(shutfast, client):
    return shutfast.with_env(SHUTFAST_URL=client.url, SHUTFAST_TOKEN=client.token).with_options(
        "--backend", "remote"
    )


def test_named_interpreters_and_their_details_reach_the_other_server(own_server, scratch, far):
    box = own_server.start(config(scratch, far.start().client())).client().sandbox()
    box.python("x = 1", interpreter="one", interpreter_cwd="/tmp")
    shown = box.python("import os; [x, os.getcwd()]", interpreter="one", detailed_results=True)
    assert shown["results"][0]["application/json"] == '[1, "/tmp"]'
    assert box.call("DELETE", "/interpreters/one").status == 204
    assert "NameError" in box.python("x", interpreter="one")["stderr"]


def test_idleness_does_not_stop_a_sandbox_that_holds_its_only_workspace(own_server, scratch, far):
    remote = config(scratch, far.start().client())
    settings = (
        f'server.sandbox_idle = "1s"\ntenants.acme.profiles = ["far", "default"]\n[profiles.far]\n{remote}'
    )
    api = own_server.start(settings).client("acme")
    box = api.sandbox()
    box.put("file", b"kept").ok()
    control = api.sandbox(profile="default")
    wait_until(lambda: control.info()["status"] == "stopped", "a local sandbox is stopped")
    assert box.info()["status"] == "running"
    assert box.get("file").content == b"kept"


def test_snapshots_are_carried_whole_to_and_from_the_other_server(own_server, scratch, far):
    remote = config(scratch, far.start().client())
    api = own_server.start(f'tenants.acme.profiles = ["default", "far"]\n[profiles.far]\n{remote}').client(
        "acme"
    )
    local = api.sandbox()
    first = tree(local, "here", 150)
    box = api.sandbox(profile="far", snapshot=local.snapshot()["id"])
    assert tree(box) == first
    second = tree(box, "there", 50)
    snapshot = box.snapshot()
    assert snapshot["format"] == "archive"
    assert tree(box.fork(1)[0]) == second
    tree(box, "lost", 20)
    for each in box, local:
        assert each.rollback(snapshot["id"]).ok()["restored_by"] == "copy"
        assert tree(each) == second


def test_a_run_passes_the_other_servers_gate_and_log(shutfast, far):
    api = far.start('gate.deny = ["rm -r"]').client()
    result = through(shutfast, api).result("--code", "-", "--lang", "bash", stdin="echo ran; exit 3")
    assert (ending(result), result["stdout"], result["enforcement"]["backend"]) == (
        ("exited", 3),
        "ran\n",
        "remote",
    )
    assert [entry["kind"] for entry in far.details("run_started")] == ["bash"]
    assert "`rm -r`" in through(shutfast, api).refusal("--", "rm", "-rf", "x", code="denied")
    assert api.sandbox_ids() == []


@pytest.mark.parametrize(
    ("theirs", "named"),
    [
        ('waive = ["network"]', "`network`"),
        ('backend = "host"\ngate.default = "allow"', "confines nothing"),
        ('filesystem.write = ["{}"]', "write its host"),
    ],
)
def test_a_remote_that_holds_less_than_we_require_is_refused(shutfast, scratch, far, theirs, named):
    api = far.start(theirs.format(scratch.folder("shared")), "--unsafe-host").client()
    assert named in through(shutfast, api).refusal("--", "true", code="isolation_unavailable")
    assert (far.details("run_started"), api.sandbox_ids()) == ([], [])
    if "waive" in theirs:
        assert through(shutfast, api).enforcement("--waive", "network")["isolation"] == "partial"


def test_the_url_and_token_are_checked_at_the_start(own_server, scratch, far):
    api = far.start().client()
    own_server.configure(config(scratch, api.with_token("sf_wrong")))
    assert "token is unknown" in own_server.refusal()
    own_server.configure(config(scratch, api).replace("http://", "ftp://"))
    assert "remote.url" in own_server.refusal()
    own_server.configure(config(scratch, api))
    far.stop()
    assert "could not be reached" in own_server.refusal()


def test_a_sandbox_works_through_two_servers(own_server, scratch, far, sleeper):
    box = own_server.start(config(scratch, far.start().client())).client().sandbox()
    data = bytes(range(256)) * 20_000
    assert box.put(b"d/\xff name", data, mode="755").ok()["mode"] == "755"
    assert box.get(b"d/\xff name").content == data
    box.get("absent").refusal("not_found")
    box.call("POST", "/files/move", path=b"d/\xff name", to="d/moved").ok()
    with tarfile.open(fileobj=io.BytesIO(box.call("GET", "/archive").content)) as archive:
        assert archive.getnames() == ["d", "d/moved"]
    box.python("x = 41")
    assert box.python("x + 1")["results"] == [{"text/plain": "42"}]
    assert box.run(command=["wc", "-c"], stdin="x" * 3_000_000)["stdout"] == "3000000\n"
    assert box.sh(str(sleeper), limits={"timeout": "300ms"})["outcome"] == "timeout"
    assert (sleeper.pids(), box.python("x")["state_lost"]) == ([], False)
    assert box.client.sandbox(snapshot=box.snapshot()["id"]).names(path="d") == ["moved"]


def test_a_sandbox_whose_report_has_changed_is_discarded(own_server, scratch, far):
    box = own_server.start(config(scratch, far.start().client())).client().sandbox()
    printed(box.sh("true"))
    # A waiver alone would leave the sandbox running as it was proved.
    far.reload('waive = ["network"]\nenv.REBUILT = "1"').ok(204)
    assert "`network`" in box.submit(command=["true"]).refusal("isolation_unavailable")
    assert len(far.details("run_started")) == 1
    far.reload("").ok(204)
    assert box.sh("true")["state_lost"]


def test_a_remote_that_dies_in_a_run_is_an_error(own_server, scratch, far):
    api = own_server.start(config(scratch, far.start().client())).client()
    box = api.sandbox()
    with box.send(command=["sh", "-c", "touch began; sleep 100"]) as waiting:
        wait_until(box.names, "the run has begun")
        far.stop(signal.SIGKILL)
        assert "remote server" in Reply.read(waiting).refusal("sandbox_lost")
    api.fresh.submit(command=["true"]).refusal("isolation_unavailable")


def test_input_can_be_kept_open(api):
    run = api.fresh.start("cat", open_stdin=True)
    api.post(f"/v1/runs/{run}/stdin", b"one ").ok(204)
    api.post(f"/v1/runs/{run}/stdin", b"two", close="true").ok(204)
    assert printed(api.wait(run)) == "one two"
    api.post(f"/v1/runs/{api.fresh.start('sleep 100')}/stdin", b"x").refusal("conflict")


def test_the_other_server_is_reached_through_the_proxy(shutfast, scratch, far):
    chain, key = certify(far.scratch, "far")
    far.tls = ssl.create_default_context(cafile=chain)
    api = far.start(f'server = {{ tls_certificate = "{chain}", tls_key = "{key}" }}').client()
    host = f"server.invalid:{api.address[1]}"
    with proxy_to(api.address[1]) as proxy:
        box = through(knowing_the_server(shutfast, scratch), api)
        box = box.with_env(SHUTFAST_URL=f"https://{host}", SSL_CERT_FILE=chain, HTTPS_PROXY=proxy.url)
        assert printed(box.with_env(NO_PROXY="server.invalid").sh("echo ran")) == "ran"
        assert proxy.seen == []
        assert printed(box.sh("echo ran")) == "ran"
    assert {seen.path for seen in proxy.seen} == {host}


def test_what_cannot_be_relayed_is_refused_by_name(own_server, scratch, far):
    api = own_server.start(config(scratch, far.start().client())).client()
    box = api.sandbox()
    assert "`remote`" in box.submit(command=["true"], terminal={}).refusal("invalid_request")
    assert "`remote`" in box.submit(code="true", language="bash", shell="a").refusal("invalid_request")
    run = box.start("cat", open_stdin=True)
    assert "`remote`" in api.post(f"/v1/runs/{run}/signal", {"signal": "TERM"}).refusal("invalid_request")
    with api.follow(run) as events:
        api.post(f"/v1/runs/{run}/stdin", b"relayed", close=True).ok(204)
        assert dict(events)["stdout"] == {"text": "relayed"}
