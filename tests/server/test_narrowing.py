"""A sandbox's own narrowing of its profile's allow-list."""

import pytest

from support.command import printed
from support.server import one_user
from support.web import fetching, site


@pytest.fixture
def sites():
    """The profile allows the first two. It names the second as `localhost`."""
    with site() as first, site() as second, site() as unlisted:
        yield first, second, unlisted


def config_for(sites):
    return f'network.allow = ["{sites[0].host}", "localhost:{sites[1].port}"]\n'


def reached(box, sites):
    """Which of the sites a run's requests arrive at."""
    before = [len(each.seen) for each in sites]
    printed(box.python(fetching(sites[0].url, f"http://localhost:{sites[1].port}", sites[2].url)))
    return [len(each.seen) > count for each, count in zip(sites, before, strict=True)]


def test_a_sandbox_gives_up_hosts_and_never_gains_one(own_server, sites):
    api = own_server.start(config_for(sites)).client()
    box = api.sandbox(network={"allow": []})
    assert reached(box, sites) == [False, False, False]
    assert reached(api.sandbox(), sites) == [True, True, False]
    changes = [
        ({"allow": ["localhost", sites[2].host]}, [False, True, False]),
        ({"deny": ["LocalHost"]}, [True, False, False]),
        ({"deny": ["127.0.0.0/8", "::1"]}, [False, False, False]),
        ({"deny": ["0.0.0.0/0"], "except": [sites[0].host, sites[2].host]}, [True, False, False]),
        ({"deny": ["0.0.0.0/0"], "except": ["::/0"]}, [False, False, False]),
        ({"allow": ["0.0.0.0/0"]}, [True, True, False]),
        ({}, [True, True, False]),
    ]
    for rules, expected in changes:
        box.call("PUT", "/network", rules).ok()
        assert reached(box, sites) == expected, rules
    assert len(own_server.details("sandbox_network_changed")) == len(changes)
    assert "own `network` rules" in own_server.details("network_blocked")[0]["reason"]


@one_user
def test_a_narrowing_cuts_open_connections_and_outlasts_a_fork_and_a_restart(own_server, sites):
    api = own_server.start(config_for(sites)).client()
    box = api.sandbox()
    tunnel = f"""
        import http.client, os
        tunnel = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
        tunnel.set_tunnel("{sites[0].host}")
        def ask():
            tunnel.request("GET", "/")
            print(tunnel.getresponse().read().decode())
        ask()
    """
    assert printed(box.python(tunnel)) == "hello"
    assert printed(box.python("ask()")) == "hello"
    rules = {"allow": ["localhost"]}
    assert box.call("PUT", "/network", rules).ok()["network"] == rules
    assert (box.python("ask()")["exit_code"], len(sites[0].seen)) == (1, 2)
    (fork,) = box.fork(1)
    own_server.restart()
    for each in box, fork:
        assert reached(own_server.again(api).attach(each.id), sites) == [False, True, False]


@one_user
def test_a_narrowing_that_is_wrong_or_cannot_be_held_is_refused(own_server, sites):
    api = own_server.start(config_for(sites)).client()
    box = api.sandbox(network={"allow": []})
    for rules, named in [
        ({"allow": ["example.test"]}, "can only narrow"),
        ({"deny": ["10.0.0.0/40"]}, "10.0.0.0/8"),
        ({"deny": ["a.test"] * 1001}, "1000"),
        ({"alow": []}, "alow"),
    ]:
        assert named in box.call("PUT", "/network", rules).refusal("invalid_request")
        assert named in api.post("/v1/sandboxes", {"network": rules}).refusal("invalid_request")
    assert box.info()["network"] == {"allow": []}
    own_server.reload('waive = ["network"]').ok(204)
    assert "waives `network`" in box.submit(command=["true"]).refusal("conflict")
    assert "waives `network`" in api.post("/v1/sandboxes", {"network": {"allow": []}}).refusal("conflict")
    box.call("PUT", "/network", {}).ok()
    assert printed(box.sh("echo ran")) == "ran"
