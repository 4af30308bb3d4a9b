"""A sandbox's ports by E2B's hosts and headers."""

import json
from dataclasses import replace

import pytest

from support.dev_server import PORT, Site, echoes, run_dev_server
from support.e2b import E2bApi
from support.server import one_user

pytestmark = one_user

TOKEN = "E2B-Traffic-Access-Token"


def by_host(box) -> Site:
    return Site.at(f"http://{PORT}-{box.id}.{box.created['domain']}", box.api.client)


def by_headers(box) -> Site:
    headers = {"E2b-Sandbox-Id": box.id, "E2b-Sandbox-Port": str(PORT)}
    return Site("", box.api.client.with_token(None), "/e2b", headers)


def with_token(site: Site, box) -> Site:
    return replace(site, headers=site.headers | {TOKEN: box.created["trafficAccessToken"]})


@pytest.mark.parametrize("address", [by_host, by_headers])
def test_only_its_traffic_token_opens_a_port(server, api, stranger, address):
    box, sibling, foreign = E2bApi(api).create(), E2bApi(api).create(), E2bApi(stranger).create()
    bare = address(box)
    site = with_token(bare, box)
    assert site.call("/").status == 502
    run_dev_server(box.native)
    site.when_ready()
    for refused in bare, with_token(bare, sibling), with_token(bare, foreign):
        assert refused.call("/").status == 403
    assert bare.call("/", {TOKEN: box.created["envdAccessToken"]}).status == 403
    assert site.seen() == []

    # These paths are envd's and the API's only on their own hosts.
    for path in "/files", "/v1/sandboxes":
        reply = site.call(path, {"X-Access-Token": box.created["envdAccessToken"]})
        assert b"<title>dev" in reply.content
    assert (reply.headers["Content-Security-Policy"] == "sandbox") == (address is by_headers)
    # With headers every sandbox has the same host, so a client would send the cookie to the others.
    cookie = site.call("/headers?Set-Cookie=its%3Down").headers["Set-Cookie"]
    assert cookie == (None if address is by_headers else "its=own")
    assert box.native.id not in json.dumps(site.seen())
    with site.websocket() as websocket:
        assert echoes(websocket)
    assert server.details("port_opened").count({"sandbox": box.native.id, "port": PORT}) == 1
    box.control("DELETE").ok(204)
    assert site.call("/").status == 502


def test_a_port_is_public_only_if_the_operator_and_its_creator_allow_it(own_server):
    api = E2bApi(own_server.start("").client())
    earlier = api.create()
    own_server.reload("server.public_ports = true").ok(204)
    public, private = api.create(), api.create(network={"allowPublicTraffic": False})
    for box in public, private, earlier:
        run_dev_server(box.native)
        with_token(by_host(box), box).when_ready()
    assert [by_host(box).call("/").status for box in (public, private, earlier)] == [200, 403, 403]
    own_server.reload("").ok(204)
    assert by_host(public).call("/").status == 403
    own_server.reload("server.public_ports = true").ok(204)
    assert by_headers(public).call("/").status == 403
    assert own_server.command("token", "revoke", api.client.token).status == 0
    assert by_host(public).call("/").status == 403


def test_only_a_public_sandboxs_whole_id_tells_that_it_is_gone(own_server):
    api = E2bApi(own_server.start("server.public_ports = true").client())
    public, private = api.create(), api.create(network={"allowPublicTraffic": False})
    guessed = replace(public, created=public.created | {"sandboxID": public.id[:24] + "0" * 24})
    run_dev_server(public.native)
    by_host(public).when_ready()

    def refusals():
        replies = [by_host(box).call("/") for box in (private, guessed)]
        assert [reply.status for reply in replies] == [403, 403]
        return {json.dumps(reply.json) for reply in replies}

    (while_they_exist,) = refusals()
    for box in public, private:
        box.control("DELETE").ok(204)
    assert refusals() == {while_they_exist}
    gone = by_host(public).call("/").ok(502)
    assert gone == {"code": 502, "message": "The sandbox was not found", "sandboxId": public.id}
