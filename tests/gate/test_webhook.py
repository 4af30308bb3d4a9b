"""The announcement of a pending approval."""

import base64
import hmac
import json
import queue
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from gate.desk import GATE, Desk
from support.certificates import certify
from support.host import WAIT, wait_until
from support.proxies import AUTHORIZATION, CREDENTIALS, knowing_the_server, proxy_to
from support.server import one_user

pytestmark = one_user
KEY = bytes(range(32))
SAVED_KEY = f"\ufeffwhsec_{base64.b64encode(KEY).decode()}\r\n"


@contextmanager
def receiver(statuses, tls=None):
    calls, statuses = queue.Queue(), iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(next(statuses))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/hook?key=in-the-url", calls
        server.shutdown()


def announcing(server, url, secret=SAVED_KEY):
    file = server.scratch.file("etc/secret", secret)
    return f'server = {{ webhook_url = "{url}", webhook_secret_file = "{file}" }}\n{GATE}'


def test_a_pending_approval_is_announced_signed_and_without_its_code(own_server):
    with receiver([500, 204]) as (url, calls):
        desk = Desk(own_server, announcing(own_server, url))
        run, approval = desk.ask()
        failed, (path, headers, body) = calls.get(timeout=WAIT), calls.get(timeout=WAIT)
    assert (path, body) == ("/hook?key=in-the-url", failed[2])
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert (
        headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    )
    event = json.loads(body)
    assert (event["type"], event["data"]["id"], event["data"]["run"]) == ("approval.requested", approval, run)
    assert b"echo" not in body
    assert "in-the-url" not in str(own_server.audit()) + own_server.log_file.read_text()


@pytest.mark.parametrize("trusted", [True, False])
def test_the_receivers_certificate_is_checked(own_server, scratch, trusted):
    (chain, key), (other, _) = certify(scratch, "hook"), certify(scratch, "other")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(chain, key)
    own_server.shutfast = own_server.shutfast.with_env(SSL_CERT_FILE=chain if trusted else other)
    with receiver([204], tls) as (url, calls):
        desk = Desk(own_server, announcing(own_server, url))
        _, approval = desk.ask()
        wait_until(lambda: not calls.empty() or "the webhook failed" in str(own_server.log()), "it is tried")
    assert calls.empty() != trusted
    assert desk.pending() == [approval]


@pytest.mark.parametrize(
    ("url", "secret", "named"),
    [("ftp://127.0.0.1/", "x" * 32, "webhook_url"), ("http://127.0.0.1:1/", "short", "16 to")],
)
def test_a_bad_webhook_stops_the_start(own_server, url, secret, named):
    own_server.configure(announcing(own_server, url, secret))
    assert named in own_server.refusal()


@pytest.mark.parametrize(
    ("scheme", "asked"), [("https", "server.invalid:443"), ("http", "http://server.invalid/hook")]
)
def test_the_webhook_goes_through_the_proxy(own_server, scratch, scheme, asked):
    chain, key = certify(scratch, "hook")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(chain, key)
    is_tls = scheme == "https"
    with receiver([204], tls if is_tls else None) as (url, calls), proxy_to(urlsplit(url).port) as proxy:
        env = {f"{scheme.upper()}_PROXY": f"http://{CREDENTIALS}@{proxy.host}", "NO_PROXY": "other.invalid"}
        own_server.shutfast = own_server.shutfast.with_env(SSL_CERT_FILE=chain, **env)
        _, approval = Desk(own_server, announcing(own_server, f"{scheme}://server.invalid/hook")).ask()
        _, headers, _ = calls.get(timeout=WAIT)
    assert [(seen.path, seen.headers["Proxy-Authorization"]) for seen in proxy.seen] == [
        (asked, AUTHORIZATION)
    ]
    assert headers["webhook-id"] == approval
    assert not is_tls or "Proxy-Authorization" not in headers


@pytest.mark.parametrize("host", ["127.0.0.1", "server.invalid"])
def test_loopback_and_no_proxy_are_called_directly(own_server, scratch, host):
    own_server.shutfast = knowing_the_server(own_server.shutfast, scratch)
    with receiver([204]) as (url, calls), proxy_to(urlsplit(url).port) as proxy:
        own_server.shutfast = own_server.shutfast.with_env(http_proxy=proxy.url, no_proxy="a.test, .invalid")
        Desk(own_server, announcing(own_server, url.replace("127.0.0.1", host))).ask()
        calls.get(timeout=WAIT)
    assert proxy.seen == []


def test_a_proxy_that_cannot_be_used_stops_the_start_and_is_not_quoted(own_server):
    own_server.shutfast = own_server.shutfast.with_env(HTTPS_PROXY=f"socks5://{CREDENTIALS}@127.0.0.1:1")
    own_server.configure(announcing(own_server, "https://server.invalid/"))
    said = own_server.refusal()
    assert ("HTTPS_PROXY" in said, "ssword" in said) == (True, False)
