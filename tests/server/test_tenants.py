"""A tenant can narrow what the operator gave it, and reach nothing else."""

import os

import pytest

from support.command import printed
from support.files import unique
from support.listeners import listen
from support.server import one_user

WIDENING = {
    "backend": "host",
    "unsafe_host": True,
    "mode": "local",
    "images": ["*"],
    "waive": ["network"],
    "workspace": "/usr",
    "read": ["/usr"],
    "filesystem": {"read": ["/usr"]},
    "network": {"allow": ["localhost"]},
    "python": {"interpreter": "/bin/sh"},
    "tenant": "operator",
}
TOO_HIGH = {"timeout": "61s", "memory": "2G", "pids": 257, "disk": "513M", "output": "17M"}


@one_user
@pytest.mark.parametrize("field", WIDENING)
def test_no_request_field_widens_the_policy(api, box, field):
    wider = {field: WIDENING[field]}
    assert field in api.post("/v1/sandboxes", wider).refusal("invalid_request")
    for runner in api.fresh, box:
        assert field in runner.submit(command=["touch", "ran"], **wider).refusal("invalid_request")
        runner.submit(command=["touch", "ran"], limits=wider).refusal("invalid_request")
    assert box.names() == []
    box.run(command=["touch", "ran"])
    assert box.names() == ["ran"]


@one_user
@pytest.mark.parametrize("limit", TOO_HIGH)
def test_a_limit_can_be_lowered_and_not_raised(api, box, limit):
    for value in TOO_HIGH[limit], 0:
        api.post("/v1/sandboxes", {"limits": {limit: value}}).refusal("invalid_request")
        for runner in api.fresh, box:
            runner.submit(command=["true"], limits={limit: value}).refusal("invalid_request")
    lower = {limit: {"timeout": "30s", "pids": 64}.get(limit, "16M" if limit != "output" else "1M")}
    assert printed(api.fresh.sh("echo ran", limits=lower)) == "ran"
    assert api.sandbox(limits=lower).info()["limits"] != box.info()["limits"]


@one_user
def test_in_a_persistent_sandbox_only_timeout_and_output_can_differ(api):
    box = api.sandbox(limits={"timeout": "30s"})
    for limits in {"memory": "64M"}, {"pids": 32}, {"disk": "16M"}, {"timeout": "40s"}:
        box.submit(command=["true"], limits=limits).refusal("invalid_request")
    assert printed(box.sh("echo ran", limits={"timeout": "20s", "output": "1M"})) == "ran"


@one_user
def test_a_tenant_names_only_the_profiles_it_was_given(own_server, scratch):
    canary = scratch.canary()
    server = own_server.start(f"""
        [profiles.reader]
        filesystem = {{ read = ["{canary.path.parent}"] }}
        env = {{ MODE = "operator" }}
        [tenants.acme]
        profiles = ["reader", "default"]
    """)
    acme, other = server.client("acme"), server.client("other")
    read = f"cat {canary.path}"
    assert printed(acme.fresh.sh(read)) == canary.secret
    assert printed(acme.sandbox().sh(read)) == canary.secret
    assert acme.fresh.sh(read, profile="default")["stdout"] == ""
    assert other.fresh.sh(read)["stdout"] == ""
    for profile in "reader", "no-such-profile":
        other.fresh.submit(command=["true"], profile=profile).refusal("denied")
        other.post("/v1/sandboxes", {"profile": profile}).refusal("denied")
    other.sandbox().submit(command=["true"], profile="reader").refusal("denied", "invalid_request")
    assert b"reader" not in other.get("/v1/runtime").content
    assert acme.get("/v1/runtime").ok()["default_profile"] == "reader"
    for runner in acme.fresh, acme.sandbox():
        assert "MODE" in runner.submit(command=["true"], env={"MODE": "mine"}).refusal("invalid_request")
        assert printed(runner.sh("echo $MODE $OTHER", env={"OTHER": "mine"})) == "operator mine"


def test_code_reads_a_csv_and_its_marker_never_reaches_the_host(api, runner):
    before = api.get("/v1/runtime").ok()["enforcement"]
    marker = f"/tmp/{unique('marker')}"
    source = f"""
        import csv, pathlib
        total = sum(int(row["n"]) for row in csv.DictReader(open("data.csv")))
        pathlib.Path("{marker}").write_text(str(total))
        print(pathlib.Path("{marker}").read_text())
    """
    result = runner.python(source, files=[{"path": "data.csv", "content": "n\n40\n2\n"}])
    assert printed(result) == "42"
    assert not os.path.exists(marker)
    for enforcement in before, result["enforcement"]:
        assert (enforcement["backend"], enforcement["isolation"]) == ("native", "full")


def test_id_env_and_ls_show_nothing_of_the_server_or_another_tenant(own_server, sleeper):
    secret, their_file = unique("variable"), unique("file")
    own_server.shutfast = own_server.shutfast.with_env(SERVER_SECRET=secret)
    server = own_server.start()
    api, theirs = server.client(), server.client().sandbox()
    theirs.put(their_file, b"").ok()
    theirs.start(str(sleeper))
    sleeper.wait_for(1)
    look = f"""
        id; env; ls -a / /tmp /workspace /workspace/.. /proc/self/fd; ls -R {server.state}
        cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ /proc/self/mountinfo
    """
    for runner in api.fresh, api.sandbox():
        seen = runner.sh(look)["stdout"]
        assert "uid=" in seen
        for hidden in "uid=0(", secret, api.token, their_file, theirs.id, sleeper.argv[1], "shutfast.db":
            assert hidden not in seen
    seen = theirs.sh(look)["stdout"]
    assert their_file in seen
    assert sleeper.argv[1] in seen


def test_code_reaches_neither_the_server_nor_a_host_listener(api, runner, scratch):
    call_server = f"import socket; socket.create_connection({api.address!r})"
    assert "ConnectionRefusedError" in runner.python(call_server)["stderr"]
    with listen("tcp", scratch.path) as listener:
        assert "ConnectionRefusedError" in runner.python(f"import socket\n{listener.dial}")["stderr"]
        assert not listener.was_reached()
    own = "import socket; own = socket.create_server(('127.0.0.1', 0))\n"
    assert printed(runner.python(own + "socket.create_connection(own.getsockname()); print('ok')")) == "ok"


def test_two_sandboxes_of_one_tenant_share_nothing(api, box):
    look = "cat mark /tmp/mark /dev/shm/mark ~/mark"
    box.sh("echo x | tee mark /tmp/mark /dev/shm/mark ~/mark")
    assert api.sandbox().sh(look)["stdout"] == ""
    assert api.fresh.sh(look)["stdout"] == ""
    assert box.sh(look)["stdout"] == "x\n" * 4


@one_user
def test_a_request_cannot_replace_the_operators_variable(own_server):
    fresh = own_server.start('env.MODE = "strict"').client().fresh
    assert "MODE" in fresh.submit(command=["true"], env={"MODE": "lax"}).refusal("invalid_request", "denied")
    assert printed(fresh.sh("echo $MODE $OTHER", env={"OTHER": "own"})) == "strict own"
