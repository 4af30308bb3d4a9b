"""Changing the config, at a start and by a reload."""

import signal

import pytest

from support.command import notes, printed
from support.host import wait_until
from support.server import one_user


def last_changes(server):
    entry = server.details("config_changed")[-1]
    return entry["on"], {change["key"]: (change["old"], change["new"]) for change in entry["changes"]}


@one_user
def test_each_change_is_recorded_with_its_old_and_new_value(own_server):
    server = own_server.start("limits = { pids = 100 }")
    server.reload("limits = { pids = 50 }").ok(204)
    occasion, changes = last_changes(server)
    assert (occasion, list(changes.values())) == ("reload", [(100, 50)])
    assert "pids" in next(iter(changes))
    server.reload("limits.pids = 50  # The same.").ok(204)
    assert server.audit()[-1]["event"] == "config_unchanged"
    server.restart('limits = { pids = 50 }\nwaive = ["syscalls"]')
    occasion, changes = last_changes(server)
    assert (occasion, list(changes.values())) == ("start", [([], ["syscalls"])])
    server.restart()
    assert server.details("config_unchanged")[-1]["on"] == "start"


@one_user
def test_a_syntax_error_is_recorded_by_its_line_number_alone(own_server):
    server = own_server.start("")
    server.reload("\nhunter2 is not toml").refusal("invalid_request")
    (rejected,) = server.details("config_rejected")
    assert rejected["message"].endswith(": line 2")
    assert "hunter2" not in str(server.log())


@one_user
def test_sighup_reloads(own_server):
    server = own_server.start("tenants.acme = { sandboxes = 1 }")
    api = server.client("acme")
    server.configure("not toml")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.details("config_rejected"), "the bad config is rejected")
    api.sandbox()
    api.post("/v1/sandboxes", {}).refusal("quota_exceeded")
    server.configure("tenants.acme = { sandboxes = 2 }")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: api.post("/v1/sandboxes", {}).status == 201, "the new quota holds")


@one_user
@pytest.mark.parametrize(
    "fault",
    [
        "not toml",
        "server = { unheard_of = 1 }",
        'tenants.acme = { profiles = ["absent"] }',
        'profiles.bare = { backend = "host" }',
        'profiles.lost = { filesystem = { read = ["no-such-folder"] } }',
        'profiles.nosy = { filesystem = { read = ["../state"] } }',
    ],
)
def test_an_invalid_reload_keeps_the_old_config(own_server, fault):
    server = own_server.start('env = { WHICH = "old" }')
    api = server.client("acme")
    server.reload(f'env = {{ WHICH = "new" }}\n{fault}').refusal("invalid_request", "isolation_unavailable")
    assert printed(api.fresh.sh("echo $WHICH")) == "old"
    (rejected,) = server.details("config_rejected")
    assert rejected["message"]
    server.reload('env = { WHICH = "new" }').ok(204)
    assert printed(api.fresh.sh("echo $WHICH")) == "new"


def test_a_withdrawn_grant_is_gone_from_a_running_sandbox(own_server, scratch, sleeper):
    canary = scratch.canary()
    config = """
        tenants.acme = {{ profiles = ["default", "reader"] }}
        profiles.reader = {{ filesystem = {{ read = [{}] }} }}
    """
    api = own_server.start(config.format(f'"{canary.path.parent}"')).client("acme")
    reader, untouched = api.sandbox(profile="reader"), api.sandbox()
    untouched.python("kept = 42")
    assert printed(reader.sh(f"setsid {sleeper} & touch kept; cat {canary.path}")) == canary.secret
    sleeper.wait_for(1)
    own_server.reload(config.format("")).ok(204)
    sleeper.wait_for(0)
    assert reader.info()["status"] == "stopped"
    result = reader.sh(f"ls; cat {canary.path}")
    assert (result["stdout"], result["state_lost"]) == ("kept\n", True)
    assert printed(untouched.python("print(kept)")) == "42"


@one_user
def test_a_reload_that_only_raises_a_runs_limits_ends_nothing(own_server, sleeper):
    box = own_server.start('limits = { timeout = "20s", output = "1K" }').client().sandbox()
    box.python("kept = 42")
    box.start(str(sleeper))
    sleeper.wait_for(1)
    own_server.reload('limits = { timeout = "40s", output = "8K" }').ok(204)
    assert printed(box.python("print(str(kept) * 2000)", limits={"timeout": "40s"})) == "42" * 2000
    assert len(box.in_progress()) == 1
    own_server.reload('limits = { timeout = "10s", output = "8K" }').ok(204)
    sleeper.wait_for(0)


@one_user
def test_a_reload_that_only_widens_a_profile_ends_nothing(own_server, scratch, sleeper):
    canary = scratch.canary()
    api = own_server.start('limits = { memory = "256M", pids = 50 }\ngate.deny = ["id"]').client()
    box = api.sandbox()
    box.python("kept = 42")
    box.start(str(sleeper))
    before = box.info()
    wider = f"""
        limits = {{ memory = "512M", pids = 60, disk = "1G" }}
        filesystem = {{ read = ["{canary.path.parent}"], write = ["{scratch.folder("out")}"] }}
        network.allow = ["localhost:1"]
    """
    own_server.reload(wider).ok(204)
    assert printed(box.python("print(kept)")) == "42"
    assert box.sh("id")["exit_code"] == 0
    assert box.info() == before
    denied = box.sh(f"cat {canary.path}")
    assert denied["enforcement"] == before["enforcement"]
    assert "keeps the limits and grants that it started with" in notes(denied)
    assert len(box.in_progress()) == 1
    new = api.sandbox()
    assert (new.info()["limits"]["pids"], printed(new.sh(f"cat {canary.path}"))) == (60, canary.secret)


@one_user
def test_a_reload_ends_the_sandboxes_that_lose_something_and_no_others(own_server, scratch):
    folder, inner = scratch.folder("out"), scratch.folder("out/inner")
    (link := scratch.path / "link").symlink_to(inner)
    write = f'filesystem.write = ["{folder}"]'
    changes = {
        "memory": ('limits.memory = "512M"', 'limits = { memory = "256M", pids = 999 }', "stopped"),
        "host": ('network.allow = ["localhost:1"]', 'network.allow = ["localhost:2"]', "stopped"),
        "read_only": (write, f'{write}\nfilesystem.read = ["{link}"]', "stopped"),
        "disk_in_grants": (write, f'{write}\nlimits.disk = "1G"', "stopped"),
        "denied": ('gate.ask = ["id"]', 'gate.deny = ["id"]', "stopped"),
        "asked": ('gate.deny = ["id"]', 'gate.ask = ["id"]', "running"),
        "writable": (write.replace("write", "read", 1), write, "running"),
    }

    def config(when):
        profiles = (f"[profiles.{name}]\n{change[when]}" for name, change in changes.items())
        return "\n".join([f"tenants.acme.profiles = {list(changes)}", *profiles])

    api = own_server.start(config(0)).client("acme")
    boxes = {name: api.sandbox(profile=name) for name in changes}
    own_server.reload(config(1)).ok(204)
    statuses = {name: box.info()["status"] for name, box in boxes.items()}
    assert statuses == {name: change[2] for name, change in changes.items()}


@one_user
def test_a_reload_cancels_the_fresh_runs_that_lose_something_and_no_others(own_server, scratch):
    read = f'filesystem.read = ["{scratch.folder("data")}"]'
    changes = {
        "grant": (read, "", "profile no longer allows"),
        "withdrawn": ("", None, "profile no longer allows"),
        "overdue": ("", 'limits.timeout = "300ms"', "lowered its timeout"),
        "in_time": ('limits.timeout = "1h"', 'limits.timeout = "10m"', None),
        "unused_pids": ("", "limits.pids = 50", None),
        "gate": ("", 'gate.deny = ["id"]', None),
        "wider": ("", read, None),
    }

    def config(when):
        kept = {name: change[when] for name, change in changes.items() if change[when] is not None}
        profiles = (f"[profiles.{name}]\n{keys}" for name, keys in kept.items())
        return "\n".join([f"tenants.acme.profiles = {list(kept)}", *profiles])

    api = own_server.start(config(0)).client("acme")
    request = {"open_stdin": True, "limits": {"pids": 50, "memory": "64M"}}
    runs = {name: api.fresh.start("echo began; cat", profile=name, **request) for name in changes}
    for run in runs.values():
        wait_until(lambda run=run: api.get(f"/v1/runs/{run}").ok()["stdout"], "it has begun")
    own_server.reload(config(1)).ok(204)
    for name, (_, _, note) in changes.items():
        if note:
            result = api.wait(runs[name])
            assert (result["outcome"], note in notes(result)) == ("cancelled", True), name
        else:
            api.post(f"/v1/runs/{runs[name]}/stdin", b"", close="true").ok(204)
            assert printed(api.wait(runs[name])) == "began"


@one_user
def test_a_lowered_background_timeout_holds_for_the_jobs_in_progress(own_server, sleeper):
    api = own_server.start("").client()
    box = api.sandbox()
    box.python("kept = 42")
    job = box.start(str(sleeper))
    sleeper.wait_for(1)
    own_server.reload('server.background_timeout = "1h"').ok(204)
    assert api.get(f"/v1/runs/{job}", wait="300ms").ok()["outcome"] == "pending"
    own_server.reload('server.background_timeout = "1s"').ok(204)
    assert "lowered its timeout" in notes(api.wait(job))
    sleeper.wait_for(0)
    assert printed(box.python("print(kept)")) == "42"


@one_user
def test_a_rule_that_was_lifted_and_put_back_ends_what_it_let_in(own_server, sleeper):
    strict = 'gate.deny = ["nice"]'
    api = own_server.start(strict).client()
    used, unused = api.sandbox(), api.sandbox()
    own_server.reload("").ok(204)
    used.start(f"nice {sleeper}")
    sleeper.wait_for(1)
    own_server.reload(strict).ok(204)
    sleeper.wait_for(0)
    assert unused.info()["status"] == "running"


@one_user
def test_a_withdrawn_profile_cannot_be_used_through_an_old_sandbox(own_server, sleeper):
    config = "profiles.big = {{}}\ntenants.acme = {{ profiles = {} }}"
    box = own_server.start(config.format(["big"])).client("acme").sandbox()
    box.sh(f"setsid {sleeper} &")
    sleeper.wait_for(1)
    own_server.reload(config.format(["default"])).ok(204)
    box.submit(command=["true"]).refusal("denied")
    sleeper.wait_for(0)
    box.call("DELETE").ok(204)


def test_a_profile_that_breaks_after_the_start_is_refused(own_server, scratch):
    folder = scratch.folder("data")
    server = own_server.start(f'filesystem = {{ read = ["{folder}"] }}')
    api = server.client()
    folder.rmdir()
    for reply in api.fresh.submit(command=["true"]), api.post("/v1/sandboxes", {}):
        reply.refusal("isolation_unavailable")
    assert server.details("run_finished") == []
    assert api.sandbox_ids() == []
    scratch.folder("data")
    assert printed(api.fresh.sh("echo ran")) == "ran"
