"""Making, listing, expiring and revoking tokens."""

import pytest

from support.command import REFUSED
from support.host import wait_until
from support.server import one_user

pytestmark = one_user


def id_of(server, client):
    return server.details("token_created", "--tenant", client.tenant)[0]["id"]


def test_the_first_start_says_how_to_get_a_token(own_server):
    own_server.start()
    wait_until(lambda: "token create" in own_server.log_file.read_text(), "the log names the command")
    own_server.anonymous.fresh.submit(command=["true"]).refusal("unauthorized")


def test_a_token_can_be_made_before_the_first_start(own_server):
    client = own_server.client("acme")
    assert own_server.start().again(client).get("/v1/runtime").ok()["role"] == "run"


def test_a_token_is_printed_alone_and_stored_nowhere(own_server):
    server = own_server.start()
    api = server.client("acme")
    assert len(api.token.split()) == 1
    api.fresh.sh("true")
    for options in [], ["--json"]:
        listing = server.command("token", "list", *options).output
        assert "acme" in listing
        assert id_of(server, api) in listing
        assert api.token[-20:] not in listing
    stored = b"".join(path.read_bytes() for path in server.state.rglob("*") if path.is_file())
    assert b"acme" in stored
    assert api.token[-20:].encode() not in stored + server.log_file.read_bytes()


@pytest.mark.parametrize("by", ["id", "token"])
def test_revocation_holds_from_the_next_request(server, by):
    api = server.client()
    colleague = server.client(api.tenant)
    api.get("/v1/runtime").ok()
    assert server.command("token", "revoke", id_of(server, api) if by == "id" else api.token).status == 0
    api.get("/v1/runtime").refusal("unauthorized")
    colleague.get("/v1/runtime").ok()
    assert [entry["id"] for entry in server.details("token_revoked", "--tenant", api.tenant)] == [
        id_of(server, api)
    ]


def test_a_token_expires(server):
    brief, persistent = server.client(None, "--expires", "1s"), server.client(None, "--expires", "30d")
    wait_until(lambda: brief.get("/v1/runtime").status != 200, "the token has expired")
    brief.get("/v1/runtime").refusal("unauthorized")
    persistent.get("/v1/runtime").ok()
    (created,) = server.details("token_created", "--tenant", persistent.tenant)
    assert created["role"] == "run"
    assert created["expires_at"]


@pytest.mark.parametrize(
    "words",
    [
        ["create", "--tenant", ""],
        ["create", "--tenant", "../up"],
        ["create", "--tenant", "acme", "--role", "root"],
        ["create", "--tenant", "acme", "--expires", "soon"],
        ["revoke", "no-such-token"],
    ],
    ids=" ".join,
)
def test_a_bad_token_command_is_refused(server, words):
    done = server.command("token", *words)
    assert (done.status, done.stdout) == (REFUSED, "")
    assert done.stderr


def test_making_a_state_folder_is_announced_once(own_server):
    first, second = (own_server.command("token", "create", "--tenant", "acme") for _ in range(2))
    assert "made the new state folder" in first.stderr
    assert (second.status, second.stderr) == (0, "")
