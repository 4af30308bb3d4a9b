"""What the proxy lets through, and that there is no way around it."""

import subprocess

import pytest

from support import web
from support.command import notes, printed
from support.listeners import listen
from support.needs import need_program
from support.server import one_user
from support.web import asking_the_proxy, fetching


def statuses(result):
    return [line.split()[1] for line in printed(result).splitlines()]


def test_only_a_listed_host_is_reached_and_the_result_names_the_grant(shutfast, site, other_site):
    result = shutfast.python(fetching(site.url, other_site.url), "--allow-host", site.host)
    reached, refused = printed(result).splitlines()
    assert (reached, other_site.seen) == ("hello", [])
    assert "403" in refused
    assert "not on the allow-list" in refused
    [blocked] = result["blocked_hosts"]
    assert (blocked["host"], blocked["port"]) == ("127.0.0.1", other_site.port)
    assert f"--allow-host {blocked['grant']}" in notes(result)
    assert result["enforcement"]["grants"]["hosts"] == [site.host]
    assert result["enforcement"]["isolation"] == "full"
    granted = shutfast.python(fetching(other_site.url), "--allow-host", blocked["grant"])
    assert (printed(granted), granted["blocked_hosts"]) == ("hello", [])


def test_an_unlisted_host_gets_403_however_it_is_asked_for(shutfast, site, other_site):
    listed, unlisted = site.host, other_site.host
    requests = [
        f"GET http://{unlisted}/ HTTP/1.1\r\nHost: {unlisted}",
        f"GET http://{unlisted}/ HTTP/1.1\r\nHost: {listed}",
        f"CONNECT {unlisted} HTTP/1.1\r\nHost: {listed}",
        f"GET http://{listed}/ HTTP/1.1\r\nHost: {unlisted}",
        f"GET http://{listed}/ HTTP/1.1\r\nHost: {listed}\r\nHost: {unlisted}",
        f"GET http://{listed}@{unlisted}/ HTTP/1.1",
        *(f"CONNECT {spelling}:{site.port} HTTP/1.1" for spelling in ["2130706433", "127.1", "0x7f.0.0.1"]),
    ]
    assert statuses(shutfast.python(asking_the_proxy(*requests), "--allow-host", listed)) == ["403"] * 9
    assert site.seen == other_site.seen == []
    controls = f"GET http://{listed}/ HTTP/1.1\r\nHost: {listed}", f"CONNECT {listed} HTTP/1.1"
    assert statuses(shutfast.python(asking_the_proxy(*controls), "--allow-host", listed)) == ["200"] * 2


@one_user
@pytest.mark.parametrize(
    ("rule", "allowed", "blocked"),
    [
        ("api.localhost", "API.localhost.", "notapi.localhost"),
        ("api.localhost", "api.localhost", "api.localhost.evil.localhost"),
        ("*.api.localhost", "v1.api.localhost", "evilapi.localhost"),
    ],
)
def test_a_name_that_only_resembles_a_listed_one_is_blocked(shutfast, site, rule, allowed, blocked):
    asking = asking_the_proxy(*(f"CONNECT {name}:{site.port} HTTP/1.1" for name in (allowed, blocked)))
    assert statuses(shutfast.python(asking, "--allow-host", f"{rule}:{site.port},{site.host}")) == [
        "200",
        "403",
    ]


def test_a_name_that_leads_to_a_private_address_needs_that_granted(shutfast, site):
    name = f"api.localhost:{site.port}"
    result = shutfast.python(asking_the_proxy(f"GET http://{name}/ HTTP/1.1"), "--allow-host", name)
    assert (statuses(result), site.seen, result["blocked_hosts"][0]["grant"]) == (["403"], [], site.host)
    assert (
        printed(shutfast.python(fetching(f"http://{name}"), "--allow-host", f"{name},{site.host}")) == "hello"
    )


def test_a_redirect_is_judged_afresh(shutfast, site, other_site):
    code = fetching(f"{site.url}/redirect?{other_site.url}")
    assert ("403" in printed(shutfast.python(code, "--allow-host", site.host)), other_site.seen) == (True, [])
    assert printed(shutfast.python(code, "--allow-host", f"{site.host},{other_site.host}")) == "hello"


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_there_is_no_way_around_the_proxy(shutfast, scratch, kind):
    with listen(kind, scratch.path) as listener:
        shutfast.attempt(listener.dial, "--allow-host", "{}:{}".format(*listener.server.getsockname()))
        assert not listener.was_reached()
        assert shutfast.attempt(listener.dial, "--waive", "network") == "ok"
        assert listener.was_reached()


def test_the_sandbox_has_no_route_no_raw_socket_and_no_resolver(shutfast):
    box = shutfast.with_options("--allow-host", "api.invalid")
    assert box.attempt("socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)") == "EPERM"
    assert printed(box.sh("tail -n +2 /proc/net/route; cat /etc/resolv.conf; echo none")) == "none"


@one_user
def test_the_sandboxs_own_loopback_still_works(shutfast):
    code = """
        import http.server as web, threading, urllib.request
        server = web.HTTPServer(("127.0.0.1", 0), web.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(urllib.request.urlopen(f"http://localhost:{server.server_port}").status)
    """
    assert printed(shutfast.python(code, "--allow-host", "api.invalid")) == "200"


def test_curl_and_git_need_no_set_up(shutfast, scratch, site, tls_site, certificate):
    need_program("curl")
    origin = scratch.path / "origin"
    script = "git init -q && git -c user.name=a -c user.email=a@b commit -qm first --allow-empty"
    subprocess.run(
        f"mkdir {origin} && cd {origin} && {script} && git update-server-info", shell=True, check=True
    )
    files = (path for path in (origin / ".git").rglob("*") if path.is_file())
    site.pages = {f"/repo/{path.relative_to(origin / '.git')}": path.read_bytes() for path in files}
    script = f"curl -sS --cacert {certificate[0]} {tls_site.url} -d sent; git clone -q {site.url}/repo"
    hosts = f"{site.host},{tls_site.host}"
    result = shutfast.sh(
        f"{script}; git -C repo log --format=%s", "--allow-host", hosts, "--read", certificate[0]
    )
    assert (printed(result), tls_site.seen[0].body) == ("hellofirst", b"sent")


@one_user
def test_bytes_are_bounded(shutfast, scratch, site):
    config = scratch.file("c.toml", f'network = {{ allow = ["{site.host}"], transfer = "3 MiB" }}')
    script = f"for n in 2 8 1; do curl -sf {site.url}/mebibytes?$n | wc -c; done"
    result = shutfast.sh(script, "--config", config)
    whole, cut, refused = map(int, printed(result).split())
    assert (whole, cut < 1 << 20, refused) == (2 << 20, True, 0)
    assert "network.transfer of 3M" in notes(result)
    after = f"curl -s {site.url}/mebibytes?8 >/dev/null; curl -so /dev/null -w '%{{http_code}}' {site.url}"
    assert printed(shutfast.sh(after, "--config", config)) == "403"


@one_user
def test_connections_are_bounded(shutfast, site):
    holding = """
import os, socket
proxy = os.environ["http_proxy"].removeprefix("http://").split(":")
held = [socket.create_connection(tuple(proxy)) for _ in range(COUNT)]
"""
    code = holding + asking_the_proxy(f"GET {site.url}/ HTTP/1.1")
    for count, status in (255, "200"), (256, "429"):
        assert statuses(shutfast.python(code.replace("COUNT", str(count)), "--allow-host", site.host)) == [
            status
        ]


@one_user
def test_a_request_that_its_client_abandons_gives_back_its_place(shutfast, scratch, site):
    with listen("tcp", scratch.path) as silent:
        stuck = "{}:{}".format(*silent.server.getsockname())
        code = f"""
import os, socket, time
for _ in range(300):
    with socket.create_connection(tuple(os.environ["http_proxy"][7:].split(":"))) as proxy:
        proxy.sendall(b"GET http://{stuck}/ HTTP/1.1\\r\\n\\r\\n")
        time.sleep(0.003)
"""
        result = shutfast.python(code + fetching(site.url), "--allow-host", f"{stuck},{site.host}")
    assert printed(result) == "hello"


class Upstream(web.Handler):
    def do_CONNECT(self):
        self.server.seen.append(web.Seen(self.command, self.path, self.headers, b""))
        self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\nthe server speaks first\n")
        self.close_connection = True


@one_user
def test_the_operators_own_proxy_is_used_and_its_password_stays_outside(shutfast):
    code = fetching("http://api.invalid/a?b", "http://other.invalid") + (
        "import socket\n"
        "tunnel = socket.create_connection(tuple(os.environ['https_proxy'][7:].split(':')))\n"
        "tunnel.sendall(b'CONNECT api.invalid:443 HTTP/1.1\\r\\n\\r\\n')\n"
        "print(tunnel.makefile().read(), os.environ)\n"
    )
    with web.site(handler=Upstream) as upstream:
        url = f"http://ada:p%40ssword@{upstream.host}/"
        box = shutfast.with_env(http_proxy=url, HTTPS_PROXY=url).with_options("--allow-host", "api.invalid")
        result = box.python(code)
        assert [(seen.path, seen.headers["Proxy-Authorization"]) for seen in upstream.seen] == [
            (path, "Basic YWRhOnBAc3N3b3Jk") for path in ("http://api.invalid/a?b", "api.invalid:443")
        ]
        assert statuses(box.python(asking_the_proxy("TRACE http://api.invalid/ HTTP/1.1"))) == ["403"]
        assert "502" in printed(box.with_env(NO_PROXY=".invalid").python(fetching("http://api.invalid")))
    assert printed(result).startswith("hello\nHTTP Error 403")
    assert "the server speaks first" in result["stdout"]
    assert "ssword" not in str(result)
    assert "upstream" in str(result["enforcement"]["caveats"])


@one_user
@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["--backend", "host", "--unsafe-host"], "isolation_unavailable"),
        (["--backend", "remote"], "isolation_unavailable"),
        (["--waive", "network"], "invalid_request"),
    ],
)
def test_what_cannot_hold_a_list_refuses_it(shutfast, options, code):
    assert "allow-list" in shutfast.refusal(*options, "--allow-host", "api.invalid", "--", "true", code=code)


@one_user
def test_a_bad_entry_is_named(shutfast, scratch):
    assert "URL" in shutfast.refusal("--allow-host", "https://api.invalid/", "--", "true")
    config = scratch.file("c.toml", 'network.allow = ["ok.invalid", "*"]')
    assert "network.allow[1]" in shutfast.refusal("--config", config, "--", "true")


def test_the_audit_log_has_every_decision_and_each_result_its_own(own_server, site, other_site):
    api = own_server.start(f'network.allow = ["{site.host}"]').client("acme")
    box, code = api.sandbox(), fetching(f"{site.url}/private?key=1", other_site.url)
    fresh, persistent = api.fresh.python(code), box.python(code)
    assert fresh["blocked_hosts"] == persistent["blocked_hosts"] != box.python("1")["blocked_hosts"] == []
    assert "network.allow" in notes(persistent)
    for event, port in ("network_allowed", site.port), ("network_blocked", other_site.port):
        of_run, of_box = own_server.details(event, "--tenant", "acme")
        assert (of_run["run"], of_box["sandbox"], of_run["port"], of_box["port"]) == (
            fresh["id"],
            box.id,
            port,
            port,
        )
    assert "key=1" not in str(own_server.audit())
