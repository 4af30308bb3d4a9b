"""Builds of E2B's templates, as raw requests. clients/test_templates.py has those of the real client."""

import hmac
import os
import signal
import time
from urllib.parse import urlsplit

import pytest

from support.e2b import E2bApi, e2b_error
from support.host import wait_until
from support.oci import entry, symlink, tar
from support.server import one_user


def run(script):
    return {"type": "RUN", "args": [script]}


def start(api, name, *steps, **fields):
    """Returns the route of the build's status."""
    made = api.call("POST", "/v3/templates", {"name": name}).ok(202)
    route = f"/templates/{made['templateID']}/builds/{made['buildID']}"
    base = {} if "fromImage" in fields else {"fromTemplate": "base"}
    assert api.call("POST", f"/v2{route}", base | {"steps": steps, **fields}).status == 202
    return f"{route}/status"


def ending(api, status):
    wait_until(lambda: api.call("GET", status).ok()["status"] != "building", "the build ends")
    return api.call("GET", status).ok()


def build(api, name, *steps, **fields):
    return ending(api, start(api, name, *steps, **fields))


def upload(api, name, archive):
    url = urlsplit(api.call("GET", f"/templates/app/files/{name}").ok(201)["url"])
    return api.client.with_token(None).call("PUT", url.path, archive, key=url.query.removeprefix("key="))


def is_uploaded(api, name):
    return api.call("GET", f"/templates/app/files/{name}").ok(201)["present"]


def copy_step(source, target, mode=""):
    return {"type": "COPY", "args": [source, target, "", mode], "filesHash": "abc"}


def snapshots(api):
    return api.client.get("/v1/snapshots").ok()["snapshots"]


def test_a_log_is_read_in_pages(e2b_api):
    status = start(e2b_api, "logs", run(r"seq 150; printf '50%%\rno\033end'"))
    assert ending(e2b_api, status)["status"] == "ready"
    messages = []
    while page := e2b_api.call("GET", status, logsOffset=len(messages)).ok()["logEntries"]:
        assert len(page) <= 100
        messages += [each["message"] for each in page]
    assert messages[-152:] == [*map(str, range(1, 151)), r"no\u{1b}end", "The template is built"]


def test_a_failed_build_names_its_step_and_leaves_the_earlier_one(e2b_api):
    build(e2b_api, "app", run("echo first > mark"))
    failed = build(e2b_api, "app", run("echo second > mark"), run("echo why >&2; exit 3"))
    assert (failed["status"], failed["reason"]["step"]) == ("error", "2")
    assert "exit code 3: why" in failed["reason"]["message"]
    never_ready = build(e2b_api, "app", startCmd="echo broken >&2; exit 4", readyCmd="false")
    assert "start command failed with exit code 4: broken" in never_ready["reason"]["message"]
    assert (len(snapshots(e2b_api)), e2b_api.client.sandbox_ids()) == (1, [])
    assert e2b_api.create(templateID="app").native.get("mark").content == b"first\n"


def test_a_build_fails_rather_than_lose_files_outside_the_workspace(e2b_api):
    for path in "/app", "/home/other", "/var/lib/app":
        assert f"would lack `{path}`" in build(e2b_api, "app", run(f"mkdir {path}"))["reason"]["message"]


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_a_template_cannot_depend_on_temporary_files(own_server, backend):
    api = E2bApi(own_server.start(f'backend = "{backend}"').client())
    assert upload(api, "abc", tar(entry("a", "true"))).status == 200
    to_tmp = copy_step("a", "/tmp/a")
    assert "would lack `/tmp/a`" in build(api, "app", to_tmp)["reason"]["message"]
    in_tmp = {"type": "WORKDIR", "args": ["/tmp/work"]}
    assert "working folder `/tmp/work`" in build(api, "app", in_tmp)["reason"]["message"]
    steps = to_tmp, run("cp /tmp/a kept")
    broken = build(api, "app", *steps, startCmd="sh /tmp/a && touch ready", readyCmd="test -e ready")
    assert "the start command failed" in broken["reason"]["message"]
    built = build(api, "app", *steps, startCmd="sh kept && touch ready", readyCmd="test -e ready")
    assert built["status"] == "ready", built
    assert "/tmp is not saved, so the template lacks `/tmp/a`" in built["logs"]
    assert api.create(templateID="app").native.names() == ["kept", "ready"]


@one_user
def test_nothing_is_built_in_a_host_folder(own_server, scratch):
    folder = scratch.folder("project")
    api = E2bApi(own_server.start(f'filesystem.workspace = "{folder}"').client())
    assert "is a host folder" in build(api, "app", run("touch made"))["reason"]["message"]
    assert list(folder.iterdir()) == []


@one_user
def test_a_copys_mode_does_not_follow_links(e2b_api):
    link = symlink("src/link", "/home/user/private")
    assert upload(e2b_api, "abc", tar(entry("src/tool", "a"), link)).status == 200
    steps = run("touch private; chmod 600 private"), copy_step("src", ".", "0755")
    assert "600 755" in build(e2b_api, "app", *steps, run("echo $(stat -c %a private tool)"))["logs"]


@one_user
def test_a_start_command_that_needs_approval_is_waited_for(own_server):
    api = E2bApi(own_server.start('gate.ask = ["touch"]').client("acme"))
    person = own_server.client("acme", "--role", "approve")

    def pending():
        return person.get("/v1/approvals", status="pending").ok()["approvals"]

    for decision, expected in ("deny", "error"), ("approve", "ready"):
        status = start(api, "app", startCmd="touch started")
        wait_until(pending, "a person is asked")
        assert api.call("GET", status).ok()["status"] == "building"
        person.post(f"/v1/approvals/{pending()[0]['id']}/{decision}", {}).ok()
        assert ending(api, status)["status"] == expected


@one_user
def test_an_uploads_url_expires(server, e2b_api):
    url = urlsplit(e2b_api.call("GET", "/templates/app/files/abc").ok(201)["url"])
    purpose, subject, token, _ = url.query.removeprefix("key=").split(".")
    expiry = int(subject.removesuffix("-abc"))
    assert expiry <= time.time() + 3600
    for signed_expiry, status in (int(time.time()) - 1, 401), (expiry, 200):
        claim = f"{purpose}.{signed_expiry}-abc.{token}"
        signature = hmac.digest((server.state / "signing.key").read_bytes(), claim.encode(), "sha256").hex()
        reply = e2b_api.client.with_token(None).call("PUT", url.path, b"a", key=f"{claim}.{signature}")
        assert reply.status == status


@one_user
def test_uploads_go_when_they_are_old_or_their_room_is_needed(own_server):
    api = E2bApi(own_server.start('limits.disk = "1M"').client())

    def files():
        return set(own_server.state.glob("uploads/*/*"))

    def set_last_use(path, hours_ago):
        os.utime(path, (time.time() - hours_ago * 3600,) * 2)

    paths = {}
    for position, name in enumerate("abcde"):
        before = files()
        assert upload(api, name, bytes(2**20)).status == 200
        (paths[name],) = files() - before
        set_last_use(paths[name], 2 - position / 10)
    assert files() == {paths[name] for name in "bcde"}
    set_last_use(paths["c"], 3.1)
    wait_until(lambda: not paths["c"].exists(), "the old upload is removed")
    assert [name for name in paths if is_uploaded(api, name)] == ["b", "d", "e"]


def test_a_build_keeps_its_snapshot_only_while_it_has_a_tag(e2b_api):
    first = build(e2b_api, "app:v1", run("echo 1 > mark"))["buildID"]
    e2b_api.call("POST", "/templates/tags", {"target": "app:v1", "tags": ["stable"]}).ok(201)
    for mark in "23":
        build(e2b_api, "app:v1", run(f"echo {mark} > mark"))
    assert len(snapshots(e2b_api)) == 2
    old, new = (e2b_api.create(templateID=name).native for name in (f"app:{first}", "App:v1"))
    assert e2b_api.call("DELETE", "/templates/tags", {"name": "app", "tags": ["stable"]}).status == 204
    assert len(snapshots(e2b_api)) == 1
    assert e2b_api.call("DELETE", "/templates/app").status == 204
    assert snapshots(e2b_api) == []
    e2b_error(e2b_api.submit(templateID="app:v1"), 404)
    assert (old.get("mark").content, new.get("mark").content) == (b"1\n", b"3\n")


def test_templates_and_uploads_are_their_tenants_alone(e2b_api, stranger):
    other = E2bApi(stranger)
    url = urlsplit(e2b_api.call("GET", "/templates/app/files/abc").ok(201)["url"])
    anyone = e2b_api.client.with_token(None)
    key = url.query.removeprefix("key=")
    archive = tar(entry("a", "secret"))
    for path, wrong in (url.path, key[:-1]), (url.path + "d", key), (url.path, e2b_api.client.token):
        e2b_error(anyone.call("PUT", path, archive, key=wrong), 401)
    e2b_error(anyone.call("GET", url.path, key=key), 401)
    assert anyone.call("PUT", url.path, archive, key=key).status == 200

    copy = copy_step("a", "b")
    assert not is_uploaded(other, "abc")
    assert "not uploaded" in build(other, "theirs", copy)["reason"]["message"]
    status = start(e2b_api, "app", copy)
    assert ending(e2b_api, status)["status"] == "ready"
    for method, route, body in [
        ("GET", status, None),
        ("POST", f"/v2{status.removesuffix('/status')}", {"fromTemplate": "base"}),
        ("GET", "/templates/aliases/app", None),
        ("GET", "/templates/app/tags", None),
        ("POST", "/templates/tags", {"target": "app", "tags": ["x"]}),
        ("DELETE", "/templates/tags", {"name": "app", "tags": ["default"]}),
        ("DELETE", "/templates/app", None),
        ("POST", "/v2/sandboxes", {"templateID": "app"}),
    ]:
        e2b_error(other.call(method, route, body), 404)
    assert e2b_api.create(templateID="app").native.get("b").content == b"secret"


def test_builds_meet_the_gate_the_profile_the_quotas_and_the_audit_log(own_server):
    own_server.start('gate.deny = ["rm -r"]\nlimits.disk = "1M"\ntenants.acme.snapshots = 1')
    api = E2bApi(own_server.client("acme"))
    for fields in {"steps": [run("rm -r x")]}, {"startCmd": "rm -r x"}, {"readyCmd": "rm -r x"}:
        assert "rm -r" in build(api, "app", **fields)["reason"]["message"]
    assert len(own_server.details("run_denied")) == 3
    assert "images" in build(api, "app", fromImage="localhost/absent:1")["reason"]["message"]
    assert "limit of 1M" in e2b_error(upload(api, "abc", bytes(2**20 + 1)), 413)

    built = build(api, "app", run("true"))
    assert len(own_server.details("run_started")) == 1
    finished = {"template": "app", "build": built["buildID"], "status": "ready"}
    assert own_server.details("template_build_finished")[-1] == finished
    assert "snapshots" in build(api, "another")["reason"]["message"]


def test_a_restart_keeps_templates_and_fails_the_build_that_it_cut_off(own_server):
    api = E2bApi(own_server.start("").client())
    build(api, "app", run("echo kept > mark"))
    status = start(api, "app", run("echo begun; sleep 600"))
    wait_until(lambda: "begun" in api.call("GET", status).ok()["logs"], "the step runs")
    own_server.restart(number=signal.SIGKILL)
    api = E2bApi(own_server.again(api.client))
    cut = api.call("GET", status).ok()
    assert (cut["status"], "server stopped" in cut["reason"]["message"]) == ("error", True)
    assert api.client.sandbox_ids() == []
    assert api.create(templateID="app").native.get("mark").content == b"kept\n"


def test_bad_requests_are_refused_before_anything_is_built(e2b_api):
    for name, status in ("", 400), ("a/b", 400), ("a:", 400), ("base", 409), ("tags", 409):
        e2b_error(e2b_api.call("POST", "/v3/templates", {"name": name}), status)
    made = e2b_api.call("POST", "/v3/templates", {"name": "app"}).ok(202)
    route = f"/v2/templates/app/builds/{made['buildID']}"
    for body in (
        {},
        {"fromImage": "a", "fromImageRegistry": {"type": "registry"}},
        {"fromTemplate": "base", "steps": [{"type": "ENV", "args": ["odd"]}]},
        {"fromTemplate": "base", "steps": [{"type": "EXPOSE", "args": ["80"]}]},
    ):
        e2b_error(e2b_api.call("POST", route, body), 400)
    assert e2b_api.call("POST", route, {"fromTemplate": "base"}).status == 202
    e2b_error(e2b_api.call("POST", route, {"fromTemplate": "base"}), 409)
    assert ending(e2b_api, f"{route.removeprefix('/v2')}/status")["status"] == "ready"
