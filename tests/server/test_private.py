"""`shutfast serve --private`"""

import json
import stat
from pathlib import Path

from support.client import post_privately
from support.command import PATIENCE, printed


def run(access, **fields):
    return post_privately(access, "/v1/runs", **fields)


def test_it_is_its_callers_alone_and_ends_with_its_input(shutfast, scratch, sleeper):
    config = scratch.file("config.toml", '[profiles.other]\nenv.WHICH = "other"')
    with shutfast.spawn("serve", "--private", "--config", config) as server:
        access = json.loads(server.stdout.readline())
        folder = Path(access["socket"]).parent
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, shutfast.user.uid)
        run(access | {"token": "none"}, command=["true"]).refusal("unauthorized")
        assert printed(run(access, command=["printenv", "WHICH"], profile="other").ok()) == "other"
        run(access, command=sleeper.argv, background=True).ok(202)
        sleeper.wait_for(1)
        server.stdin.close()
        assert server.wait(PATIENCE) == 0
        assert server.stderr.read() == b""
    assert (sleeper.pids(), folder.exists()) == ([], False)


def test_a_refusal_is_json(shutfast, scratch):
    config = scratch.file("config.toml", "limits.memroy = 1")
    assert "memroy" in shutfast.call("serve", "--private", "--config", config).refusal("invalid_request")


def test_an_engine_is_given_only_an_images_full_name(shutfast, scratch):
    script = '#!/bin/sh\necho "$@" >> "$0.calls"\n[ "$1" != run ]\n'
    docker = scratch.file("engines/docker", script, mode=0o755)
    config = scratch.file("config.toml", 'images = ["localhost/acme/*"]')
    with shutfast.with_env(PATH=docker.parent).spawn("serve", "--private", "--config", config) as server:
        reply = run(json.loads(server.stdout.readline()), command=["sh"], image="LocalHost/acme/a")
        assert "docker" in reply.refusal("isolation_unavailable")
        server.stdin.close()
        assert server.wait(PATIENCE) == 0
    calls = docker.with_suffix(".calls").read_text().splitlines()
    assert any(call.startswith("run ") and " localhost/acme/a:latest " in call for call in calls)
    assert not any("LocalHost" in call for call in calls)
