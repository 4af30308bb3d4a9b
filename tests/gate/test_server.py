"""The gate's decisions over HTTP."""

import pytest

from gate.desk import GATE, Desk
from support.command import printed
from support.server import one_user

MESSAGE = "```python\nprint('one')\n```\n```sh\necho two\n```"


def test_the_gate_holds_for_each_way_to_run(desk):
    victim = desk.server.scratch.folder("marks/victim")
    ways = [
        {"command": ["rm", "-rf", str(victim)]},
        {"code": f"rm -rf {victim}", "language": "bash"},
        {"message": f"```sh\nrm -rf {victim}\n```", "source": "coder"},
        {"message": MESSAGE, "source": "web"},
    ]
    for runner in desk.api.fresh, desk.api.sandbox():
        for way in ways:
            for how in {}, {"stream": True}, {"background": True}:
                runner.submit(**way, **how).refusal("denied")
        assert printed(runner.run(message=MESSAGE, source="coder")) == "one\ntwo"
    assert victim.exists()
    denied = desk.server.details("run_denied")
    assert {entry["reason"] for entry in denied} == {
        "matches the deny rule `rm -r`",
        "the source `web` is not listed",
    }
    assert len(desk.server.details("run_started")) == 2


@one_user
def test_no_message_runs_by_default(api):
    api.fresh.submit(message=MESSAGE, source="coder").refusal("denied")
    assert "`source`" in api.fresh.submit(message=MESSAGE).refusal("invalid_request")


@one_user
def test_a_token_claims_only_its_own_sources(own_server):
    server = own_server.start('gate.sources = ["*"]')
    bound = server.client(None, "--source", "coder", "--source", "planner").fresh
    assert "`critic`" in bound.submit(message=MESSAGE, source="critic").refusal("denied")
    bound.submit(code="1", source="critic").refusal("denied")
    printed(bound.run(message=MESSAGE, source="planner"))
    printed(server.client().fresh.run(message=MESSAGE, source="critic"))


@one_user
def test_a_requests_gate_only_narrows(desk):
    runner, wide = desk.api.fresh, {"default": "allow", "allow": ["rm", "tee"], "sources": ["*"], "deny": []}
    runner.submit(command=["rm", "-r", "x"], extra_gate=wide).refusal("denied")
    runner.submit(message=MESSAGE, source="web", extra_gate=wide).refusal("denied")
    desk.ask(extra_gate=wide)
    chosen = runner.submit(command=["id"], extra_gate={"ask": ["id"]}).ok(202)["approval"]["reason"]
    assert chosen == "the request's own gate objects"
    runner.submit(command=["id"], extra_gate={"deny": ["a"] * 101}).refusal("too_large")
    runner.submit(command=["id"], extra_gate={"deny": ["id"]}).refusal("denied")
    runner.submit(message=MESSAGE, source="coder", extra_gate={"sources": []}).refusal("denied")
    printed(runner.run(message=MESSAGE, source="coder", extra_gate={"deny": ["id"]}))


@one_user
def test_a_cancel_stops_the_blocks_that_are_left(desk, sleeper):
    message = f"```sh\n{sleeper}\n```\n```sh\ntouch {desk.folder}/ran\n```"
    run = desk.api.sandbox().submit(message=message, source="coder", background=True).ok(202)["id"]
    sleeper.wait_for(1)
    result = desk.api.cancel(run)
    assert (result["outcome"], result["skipped"][0]["reason"]) == ("cancelled", "block 1 was stopped")
    assert list(desk.folder.iterdir()) == []


@one_user
@pytest.mark.parametrize("code", ["echo " + "$(" * 100_000, "true\n" * 1_000_000], ids=["deep", "huge"])
def test_a_deep_or_huge_script_is_refused_and_the_server_goes_on(desk, code):
    desk.api.fresh.submit(code=code, language="bash").refusal("denied")
    assert printed(desk.api.fresh.sh("echo served")) == "served"


@one_user
def test_a_host_server_asks_for_every_run_unless_told_otherwise(own_server, scratch):
    marker = scratch.path / "marker"
    api = own_server.start('backend = "host"\ngate.allow = ["true"]', "--unsafe-host").client()
    pending = api.fresh.submit(code=f"open('{marker}', 'w')").ok(202)
    assert "unconfined" in pending["approval"]["reason"]
    box = api.sandbox()
    box.submit(command=["true"]).ok(202)
    box.put(str(marker), b"").refusal("denied")
    for default in "ask", "deny":
        own_server.reload(f'backend = "host"\ngate.default = "{default}"').ok(204)
        box.put(str(marker), b"").refusal("denied")
    assert not marker.exists()
    own_server.reload('backend = "host"\ngate.default = "allow"').ok(204)
    printed(api.fresh.run(code=f"open('{marker}', 'w')"))
    assert marker.exists()


@one_user
def test_a_reload_changes_the_gate_and_a_bad_rule_does_not(own_server):
    desk = Desk(own_server, "")
    printed(desk.api.fresh.sh("rm -rf /tmp/x"))
    own_server.reload(desk.base + GATE).ok(204)
    own_server.reload('gate.deny = ["-r"]').refusal("invalid_request")
    desk.api.fresh.submit(command=["rm", "-rf", "/tmp/x"]).refusal("denied")
