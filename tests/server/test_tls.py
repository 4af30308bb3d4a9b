"""TLS with the operator's certificate."""

import http.client
import ssl
from dataclasses import replace

import pytest

from support import certificates
from support.command import printed
from support.host import wait_until
from support.server import one_user

pytestmark = one_user


def certify(scratch, name="server"):
    """Writes a new certificate and key. Returns a context that trusts only them, and the config."""
    chain, key = certificates.certify(scratch, name)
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


def test_a_renewed_certificate_is_taken_up_once_it_is_whole(own_server, scratch):
    own_server.tls, config = certify(scratch)
    api = own_server.start(config).anonymous
    renewed, _ = certify(scratch, "renewed")

    def renew(suffix, logged):
        # As the kubelet does, this changes where a link leads.
        (link := scratch.path / "etc/link").symlink_to(f"renewed.{suffix}")
        link.replace(scratch.path / f"etc/server.{suffix}")
        wait_until(lambda: logged in str(own_server.log()), logged)

    renew("pem", "the old certificate stays")
    assert api.get("/healthz").status == 200
    renew("key", "a new certificate is in use")
    assert replace(api, tls=renewed).get("/healthz").status == 200
