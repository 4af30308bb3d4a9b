"""`POST /v1/sandboxes/{id}/ports`, as programs use its URL."""

import http.client
import json
import os
import ssl
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import replace
from urllib.parse import urlencode, urljoin, urlsplit

import pytest

from server.test_readiness import start_with_open_files
from support.client import Client, post_privately
from support.command import PATIENCE, printed
from support.dev_server import PORT, Site, echoes, start_dev_server, url_for
from support.host import descriptors_of, peak_resident_bytes, status, wait_until
from support.reverse_proxy import behind_nginx
from support.server import one_user

PROXY_PORT = 31280


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE) as response:
        return response.read()


def bad_gateway(reply):
    assert reply.status == 502, reply
    return reply.json["error"]["message"]


def test_a_url_works_as_it_is_and_with_any_path(box):
    url = url_for(box, 8000)
    assert url_for(box, 8000) == url
    assert "nothing is listening" in bad_gateway(Site.at(url).call("/"))
    printed(box.sh("mkdir folder; echo inner > folder/index.html; echo text > 'a file'"))
    box.start("python3 -m http.server 8000")
    wait_until(lambda: Site.at(url).call("/").status == 200, "the server answers")
    for whole in url, url.rstrip("/"), url.rstrip("/") + "?query":
        assert b"a file" in fetch(whole)
    for joined in url + "a%20file", url + "/a%20file", urljoin(url, "a%20file?query"):
        assert fetch(joined) == b"text\n"
    # The server redirects this to an absolute path.
    assert fetch(url + "folder") == b"inner\n"
    assert Site.at(url).call("/a%20file", method="HEAD").headers["Content-Length"] == "5"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_bodies_stream_both_ways_and_websockets_pass(box, address):
    bind = "import socket; socket.create_server(('::1', 0), family=socket.AF_INET6)"
    if address == "::1" and box.python(bind)["exit_code"]:
        pytest.skip("this kernel has no IPv6")
    site = start_dev_server(box, address)
    body = os.urandom(3 << 20)
    assert site.call("/", method="POST", body=body).content == body
    with site.open("/drip") as response:
        assert response.readline() == b"first\n"
    with site.websocket() as websocket:
        assert echoes(websocket)
    assert "no HTTP answer" in bad_gateway(site.call("/garbage"))


@one_user
def test_only_the_secret_opens_a_port_and_each_url_has_its_own_host(server, api, box, site):
    others = [Site.at(url_for(box, PORT + 1)), Site.at(url_for(api.sandbox()))]
    hosts = {urlsplit(each.url).hostname for each in [site, *others, api]}
    assert len(hosts) == 4
    bare = site.without_secret
    bare.call("/").refusal("unauthorized")
    bare.call("/", {"Authorization": f"Bearer {api.token}"}).refusal("unauthorized")
    bare.call("/console").refusal("unauthorized")
    replace(site, prefix=others[0].prefix).call("/").refusal("unauthorized")
    # A name that was rebound to this address.
    site.call("/", {"Host": "rebound.invalid"}).refusal("not_found")
    assert site.seen() == []
    api.with_token(site.prefix[1:]).get("/v1/sandboxes").refusal("unauthorized")

    assert {"sandbox": box.id, "port": PORT} in server.details("port_opened")
    assert {"route": "ANY (port)", "code": "unauthorized", "skipped": 0} in server.details("refused")
    assert site.prefix[1:] not in json.dumps(server.audit()) + server.log_file.read_text()


@one_user
def test_a_cookie_opens_a_port_only_for_its_own_pages(site):
    entered = site.call("/deep?q=1", {"Sec-Fetch-Mode": "navigate", "Sec-Fetch-Site": "none"})
    assert (entered.status, entered.headers["Location"]) == (303, f"{site.origin}/deep?q=1")
    cookie = {"Cookie": entered.headers["Set-Cookie"].partition(";")[0]}
    foreign = [{"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "cross-site"}, {"Origin": "null"}]
    for headers in [*foreign, {"Origin": site.origin + "1"}, {"Referer": "http://other.invalid/"}]:
        site.without_secret.call("/", cookie | headers).refusal("denied")
    assert site.seen() == []
    assert site.without_secret.call("/", cookie | {"Sec-Fetch-Site": "same-origin"}).status == 200


@one_user
def test_the_workload_gets_none_of_our_credentials_and_sets_no_cookie_for_others(api, site):
    secret = site.prefix[1:]
    ours = {
        "Authorization": f"Bearer {api.token}",
        "X-API-Key": api.token,
        "Cookie": f"a=1; shutfast_port={secret}; shutfast_console=abc; b=2",
        "Referer": f"{site.url}page",
        "Origin": site.origin,
    }
    site.call("/one", ours)
    site.call("/two", {"Authorization": "Bearer its-own"})
    one, two = site.seen()
    assert [word for word in (secret, api.token, "shutfast") if word in json.dumps(one)] == []
    assert (one["path"], one["headers"]["cookie"]) == ("/one", "a=1; b=2")
    assert one["headers"]["referer"] == f"http://localhost:{PORT}/page"
    assert two["headers"]["authorization"] == "Bearer its-own"

    sent = [
        ("Set-Cookie", "wide=1; DOMAIN =example.net; HttpOnly"),
        ("Set-Cookie", "deep=1; Path=/admin"),
        ("Set-Cookie", "shutfast_console=planted"),
        ("Set-Cookie", "shutfast_port=planted"),
        ("Clear-Site-Data", '"cookies"'),
        ("X-Sendfile", "/canary"),
        ("X-Accel-Expires", "600"),
        ("Cache-Control", "max-age=600"),
        ("Location", f"http://localhost:{PORT}/next"),
    ]
    headers = site.call(f"/headers?{urlencode(sent)}").headers
    assert headers.get_all("Set-Cookie") == ["wide=1; HttpOnly", f"deep=1; Path={site.prefix}/admin"]
    assert [name for name in ("Clear-Site-Data", "X-Sendfile", "X-Accel-Expires") if name in headers] == []
    assert headers.get_all("Cache-Control") == ["max-age=600", "private"]
    assert headers["Location"] == f"{site.url}next"


@one_user
@pytest.mark.parametrize("ended", ["token", "sandbox"])
def test_a_url_and_its_connections_end_with_the_token_and_the_sandbox(server, api, ended):
    own = server.client(api.tenant)
    box = own.sandbox()
    site = start_dev_server(box)
    other = Site.at(url_for(api.attach(box.id)))
    with site.websocket() as websocket, site.open("/drip") as response:
        assert (echoes(websocket), response.readline()) == (True, b"first\n")
        if ended == "token":
            assert server.command("token", "revoke", own.token).status == 0
        else:
            box.call("DELETE").ok(204)
        assert websocket.recv(1) == b""
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    # On a slow machine its listener may close first.
    with suppress(ConnectionError):
        site.call("/").refusal("unauthorized" if ended == "token" else "not_found")
    if ended == "token":
        assert other.call("/").status == 200


@one_user
def test_a_slow_reader_stalls_only_itself_and_connections_take_no_thread(own_server):
    box = own_server.start("limits = { pids = 1024 }").client().sandbox()
    site = start_dev_server(box)
    pid = own_server.process.pid
    threads, memory, files = int(status(pid)["Threads"]), peak_resident_bytes(pid), descriptors_of(pid)[0]
    with ExitStack() as stack:
        for _ in range(4):
            assert stack.enter_context(site.open("/flood")).status == 200
        websockets = [stack.enter_context(site.websocket()) for _ in range(252)]
        assert all(map(echoes, websockets))
        assert "256 connections" in site.call("/").refusal("quota_exceeded")
        assert printed(box.sh("echo served")) == "served"
        assert int(status(pid)["Threads"]) < threads + 32
        assert peak_resident_bytes(pid) < memory + (64 << 20)
    wait_until(lambda: descriptors_of(pid)[0] <= files, "the connections have closed")
    assert site.call("/").status == 200


@one_user
def test_urls_are_limited_for_each_tenant_and_for_all(own_server):
    start_with_open_files(own_server, 256)
    first, second, third = (own_server.client().sandbox() for _ in range(3))
    for box in first, second:
        for port in range(PORT, PORT + 8):
            url_for(box, port)
        assert "URLs" in box.call("POST", "/ports", {"port": 80}).refusal("quota_exceeded")
    assert "sandbox_domain" in third.call("POST", "/ports", {"port": 80}).refusal("server_busy")
    first.call("DELETE").ok(204)
    wait_until(lambda: third.call("POST", "/ports", {"port": 80}).status == 200, "the URLs have ended")


@one_user
def test_requests_to_ports_cannot_use_up_a_tenants_rate_for_the_api(own_server):
    # This test makes just as many calls to the API as one burst may hold.
    api = own_server.start("tenants.acme.requests_per_second = 4").client("acme")
    site = Site.at(url_for(api.sandbox()))
    wait_until(lambda: 429 in [site.call("/").status for _ in range(20)], "its ports are over their rate")
    assert [api.get("/v1/sandboxes").status for _ in range(2)] == [200, 200]


@one_user
def test_traffic_keeps_a_sandbox_from_going_idle(api):
    box = api.sandbox(idle="3s")
    site = start_dev_server(box)
    with site.websocket() as websocket:
        unused = api.sandbox(idle="3s")
        url = url_for(unused)
        wait_until(lambda: unused.info()["status"] == "stopped", "a younger sandbox is idle")
        assert echoes(websocket)
    assert "stopped" in bad_gateway(Site.at(url).call("/"))
    assert url_for(unused) == url


def test_a_paused_sandbox_says_so_unless_it_resumes_on_use(api):
    plain, waking = api.sandbox(), api.sandbox(resume_on_use=True)
    site, woken = start_dev_server(plain), start_dev_server(waking)
    with site.websocket() as websocket:
        plain.call("POST", "/pause").ok()
        assert websocket.recv(1) == b""
    assert "paused" in site.call("/").refusal("conflict")
    plain.call("POST", "/resume").ok()
    assert site.call("/").status == 200
    waking.call("POST", "/pause").ok()
    woken.without_secret.call("/").refusal("unauthorized")
    assert waking.info()["status"] == "paused"
    assert woken.call("/").status == 200


def test_a_port_works_beside_an_allow_list_and_never_leads_to_the_host(own_server):
    config = """
        network.allow = ["allowed.invalid"]
        profiles.open = { waive = ["network"], network.allow = [] }
        tenants.acme.profiles = ["default", "open"]
    """
    api = own_server.start(config).client("acme")
    box = api.sandbox()
    assert start_dev_server(box).call("/").status == 200
    assert "proxy" in box.call("POST", "/ports", {"port": PROXY_PORT}).refusal("invalid_request")
    # The server's own port is open on the host's loopback, and not on the sandbox's.
    assert "nothing is listening" in bad_gateway(Site.at(url_for(box, api.address[1])).call("/healthz"))
    unconfined = api.sandbox(profile="open").call("POST", "/ports", {"port": api.address[1]})
    assert "waived" in unconfined.refusal("invalid_request")


@one_user
@pytest.mark.parametrize(
    "body", [{}, {"port": 0}, {"port": 65536}, {"port": "80"}, {"port": 80, "public": True}]
)
def test_a_bad_port_is_refused(box, body):
    assert "port" in box.call("POST", "/ports", body).refusal("invalid_request")


@one_user
def test_a_server_behind_a_name_needs_a_domain_and_then_routes_by_host(own_server):
    api = own_server.start("").client()
    box = api.sandbox()
    for headers in {"Host": "shutfast.example.org"}, {"X-Forwarded-For": "192.0.2.1"}:
        assert "sandbox_domain" in box.call("POST", "/ports", {"port": 80}, headers=headers).refusal(
            "conflict"
        )
    assert "not a domain" in own_server.reload('server.sandbox_domain = "10.0.0.1"').refusal(
        "invalid_request"
    )
    own_server.reload('server.sandbox_domain = "*.Boxes.example.net"').ok(204)
    site = start_dev_server(box, by_name=True)
    assert site.url.startswith(f"https://{PORT}-")
    assert urlsplit(site.url).netloc.endswith(".boxes.example.net")
    with site.websocket() as websocket:
        assert echoes(websocket)
    for path in "/v1/sandboxes", "/console":
        site.without_secret.call(path, {"Authorization": f"Bearer {api.token}"}).refusal("unauthorized")
        api.get(path, headers={"Host": f"{PORT}-unknown.boxes.example.net"}).refusal("not_found")
    for host in "boxes.example.net", "api.boxes.example.net":
        api.get("/console", headers={"Host": host}).refusal("not_found")
    assert api.get("/console", headers={"Host": "shutfast.example.org"}).status == 200


@one_user
def test_the_documented_reverse_proxy_carries_large_bodies_and_websockets(own_server, scratch, tmp_path):
    box = own_server.start('server.sandbox_domain = "boxes.example.net"').client().sandbox()
    url = start_dev_server(box, by_name=True).url
    with behind_nginx(own_server, tmp_path, "ports.md") as proxy:
        trust = ssl.create_default_context(cafile=scratch.path / "etc/proxy.pem")
        site = Site.at(url, Client(proxy, tls=trust))
        body = os.urandom(2 << 20)
        assert site.call("/", method="POST", body=body).content == body
        with site.websocket() as websocket:
            assert echoes(websocket)


def test_a_private_server_gives_a_url_too(shutfast):
    with shutfast.spawn("serve", "--private") as server:
        access = json.loads(server.stdout.readline())

        def post(route, **fields):
            return post_privately(access, f"/v1/sandboxes{route}", **fields).json

        sandbox = post("")["id"]
        post(f"/{sandbox}/runs", command=["python3", "-m", "http.server", "8000"], background=True)
        site = Site.at(post(f"/{sandbox}/ports", port=8000)["url"])
        wait_until(lambda: site.call("/").status == 200, "the server answers")
        site.without_secret.call("/").refusal("unauthorized")
        server.stdin.close()
        assert server.wait(PATIENCE) == 0
