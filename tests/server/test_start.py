"""When the server refuses to start, and what it says when it does start."""

import hashlib
import socket
import subprocess

import pytest

from support.command import REFUSED, printed
from support.host import read_until
from support.server import one_user
from support.syscalls import answering, without_namespace


def test_with_no_usable_back_end_it_does_not_start(own_server, shutfast):
    own_server.configure('backend = "native"')
    own_server.shutfast = shutfast.under(without_namespace("user"))
    assert "namespace" in own_server.refusal()
    own_server.shutfast = shutfast.under(answering({}))
    assert printed(own_server.start().client().fresh.sh("echo ran")) == "ran"


@one_user
def test_every_profile_is_proved_first(own_server, scratch):
    own_server.configure(f'profiles.unused = {{ filesystem = {{ read = ["{scratch.path}/data"] }} }}')
    assert "unused" in own_server.refusal()
    scratch.folder("data")
    assert "native" in own_server.start().log_file.read_text()


@one_user
def test_the_host_back_end_needs_its_flag_and_is_reported(own_server):
    own_server.configure('backend = "host"\ngate.default = "allow"')
    assert "--unsafe-host" in own_server.refusal()
    api = own_server.start(None, "--unsafe-host").client()
    assert api.get("/v1/runtime").ok()["enforcement"]["isolation"] == "none"
    assert api.fresh.sh("true")["enforcement"]["isolation"] == "none"


@one_user
def test_plain_http_off_loopback_is_refused_before_anything_binds(own_server):
    # The port is taken, so no bind can succeed, and the error tells whether one was tried.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"0.0.0.0:{taken.getsockname()[1]}"
        said = own_server.refusal(listen=listen)
        assert "allow_plain_http" in said
        assert "in use" not in said
        own_server.configure("server = { allow_plain_http = true }")
        assert "in use" in own_server.refusal(listen=listen)


@pytest.mark.parametrize("grant", ["above", "above/state", "above/state/inside", "link"])
@pytest.mark.parametrize("kind", ["read", "write"])
@one_user
def test_no_grant_may_overlap_the_state_folder(own_server, scratch, kind, grant):
    own_server.state = scratch.path / "above/state"
    scratch.folder("above/state/inside")
    (scratch.path / "link").symlink_to("above")
    own_server.configure(f'filesystem = {{ {kind} = ["{scratch.path / grant}"] }}')
    assert "state folder" in own_server.refusal()
    own_server.start(f'filesystem = {{ {kind} = ["{scratch.folder("above/state-other")}"] }}')


def test_one_server_at_a_time(own_server):
    box = own_server.start().client().sandbox()
    box.python("kept = 42")
    assert str(own_server.state) in own_server.refusal()
    assert printed(box.python("print(kept)")) == "42"


@one_user
@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("server = { unheard_of = 1 }", "unheard_of"),
        ("tenants.acme = { unheard_of = 1 }", "unheard_of"),
        ('tenants.acme = { profiles = ["absent"] }', "absent"),
        ('server = { tls_key = "key.pem" }', "tls_certificate"),
        ('server = { tls_key = "key.pem", tls_certificate = "chain.pem" }', ".pem"),
        ('server = { sandbox_ttl = "soon" }', "soon"),
    ],
)
def test_a_bad_config_is_refused_by_name(own_server, config, named):
    own_server.configure(config)
    assert named in own_server.refusal()


@one_user
def test_a_newer_schema_is_refused_untouched(own_server):
    own_server.client()
    own_server.sql("PRAGMA user_version = 999")
    database = own_server.state / "shutfast.db"
    before = hashlib.sha256(database.read_bytes()).digest()
    assert "newer" in own_server.refusal()
    assert own_server.command("token", "create", "--tenant", "acme").status == REFUSED
    assert hashlib.sha256(database.read_bytes()).digest() == before


def test_the_state_folder_is_private(server):
    assert server.state.stat().st_mode & 0o077 == 0


@one_user
@pytest.mark.parametrize("variable", ["HOME", "XDG_STATE_HOME"])
def test_the_state_folder_has_a_default(shutfast, scratch, variable):
    top = scratch.folder("top")
    words = ["serve", "--listen", "127.0.0.1:0"]
    with shutfast.with_env(**{variable: top}).spawn(*words, stdin=subprocess.DEVNULL) as process:
        read_until(process.stderr, b"listening")
    state = top / (".local/state/shutfast" if variable == "HOME" else "shutfast")
    assert (state / "shutfast.db").exists()
