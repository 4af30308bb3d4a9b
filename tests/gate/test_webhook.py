"""The announcement of a pending approval."""

import base64
import hmac
import json
import queue
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gate.desk import GATE, Desk
from support.certificates import certify
from support.host import WAIT, wait_until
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
