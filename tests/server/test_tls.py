"""TLS with the operator's certificate."""

import http.client
import ssl
import subprocess
from dataclasses import replace

import pytest

from support.command import printed
from support.needs import need_program
from support.server import one_user

pytestmark = one_user


def certify(scratch, name="server"):
    """Writes a new certificate and key. Returns a context that trusts only them, and the config."""
    chain, key = scratch.file(f"etc/{name}.pem"), scratch.file(f"etc/{name}.key", mode=0o600)
    command = [need_program("openssl"), "req", "-x509", "-nodes", "-days", "1", "-subj", "/CN=localhost"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", key, "-out", chain]
    subprocess.run([*command, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    config = f'server = {{ tls_certificate = "{chain}", tls_key = "{key}" }}'
    return ssl.create_default_context(cafile=chain), config


def test_it_speaks_tls_and_nothing_else(own_server, scratch):
    own_server.tls, config = certify(scratch)
    api = own_server.start(config).client()
    assert own_server.url.startswith("https://127.0.0.1:")
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        replace(api, tls=None).get("/healthz")
    with api.connect() as stalled:
        stalled.sendall(b"\x16\x03\x01")
        assert printed(api.fresh.sh("echo served")) == "served"
    box = api.sandbox()
    box.put("file", bytes(3 << 20)).ok()
    assert box.get("file").content == bytes(3 << 20)


def test_a_reload_reads_the_certificate_again_and_cannot_turn_tls_off(own_server, scratch):
    own_server.tls, config = certify(scratch)
    admin = own_server.start(config).admin
    assert "restart" in own_server.reload("").refusal("invalid_request")
    renewed, _ = certify(scratch)
    own_server.reload(config).ok(204)
    with pytest.raises(ssl.SSLCertVerificationError):
        admin.get("/healthz")
    assert replace(admin, tls=renewed).get("/healthz").status == 200


def test_a_key_of_another_certificate_is_refused(own_server, scratch):
    _, config = certify(scratch)
    certify(scratch, "other")
    own_server.configure(config.replace("server.key", "other.key"))
    assert "key" in own_server.refusal()
