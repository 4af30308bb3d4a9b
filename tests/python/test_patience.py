"""No client has a timeout of its own."""

import asyncio
import socket

from shutfast import AsyncSandbox, Sandbox, run


def test_a_long_run_meets_no_hidden_limit_in_any_client(shared, meanwhile):
    slow = {"command": ["sh", "-c", "sleep 35; echo woke"]}
    # Libraries set this, and it would end every quiet wait.
    socket.setdefaulttimeout(1)
    try:
        calls = []
        for where in {}, {"url": ""}:
            calls += [
                meanwhile(run, **slow, **where),
                meanwhile(Sandbox(**where).run, **slow, on_stdout=print),
                meanwhile(asyncio.run, AsyncSandbox(**where).run(**slow)),
            ]
        assert [call.result().stdout for call in calls] == ["woke\n"] * 6
    finally:
        socket.setdefaulttimeout(None)
