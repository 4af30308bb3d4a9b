"""No lifetime takes the files of a sandbox that the program still holds."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from shutfast import AsyncSandbox, InvalidRequestError, NotFoundError, Sandbox
from support.host import wait_until


def described(box):
    return box._lifecycle.start().server.endpoint.call("GET", f"/v1/sandboxes/{box.id}")


def is_gone(box):
    try:
        described(box)
    except NotFoundError:
        return True
    return False


def test_a_private_sandbox_has_no_practical_lifetime(box):
    assert datetime.fromisoformat(described(box)["expires_at"]) > datetime.now(UTC) + timedelta(days=3000)


def test_extend_moves_the_expiry(serving):
    serving()
    with Sandbox() as box:
        first = described(box)["expires_at"]
        assert first < box.extend() == described(box)["expires_at"]
        with pytest.raises(InvalidRequestError):
            box.extend("48h")

    async def main():
        async with AsyncSandbox() as box:
            return await box.extend("2h")

    assert datetime.fromisoformat(asyncio.run(main())) > datetime.now(UTC) + timedelta(hours=1)


def test_a_ttl_of_the_wrong_type_is_named(box):
    with pytest.raises(InvalidRequestError, match="`ttl` was given timedelta"):
        box.extend(timedelta(hours=2))


def test_an_open_sandbox_outlives_the_servers_lifetime_unless_given_its_own(serving):
    serving('server = { sandbox_ttl = "6s" }')
    with Sandbox() as held:
        held.write_file("kept", "42")
        with Sandbox() as control:
            control.extend("6s")
            wait_until(lambda: is_gone(control), "the younger sandbox has expired")
        assert held.read_file("kept") == b"42"
