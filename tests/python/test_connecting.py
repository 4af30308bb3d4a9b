"""A sandbox that outlasts the object, or the program, that made it."""

import asyncio
import gc
import urllib.request

import pytest

from shutfast import AsyncSandbox, DeniedError, InvalidRequestError, NotFoundError, Sandbox
from support.host import wait_until


def test_leaving_a_connected_sandbox_changes_nothing_for_its_owner(either):
    async def visit(id):
        async with await AsyncSandbox.connect(id) as guest:
            return (await guest.run("print(x)")).stdout

    with Sandbox() as owner:
        owner.run("x = 42")
        before = owner.info()
        with Sandbox.connect(owner.id) as guest:
            assert (guest.id, guest.enforcement) == (owner.id, owner.enforcement)
        assert asyncio.run(visit(owner.id)) == "42\n"
        Sandbox.connect(owner.id)
        gc.collect()
        assert owner.info() == before
        assert owner.run("print(x)").stdout == "42\n"
    with pytest.raises(NotFoundError):
        Sandbox.connect(before["id"])


def test_a_kept_sandbox_lasts_until_it_is_removed(either):
    with Sandbox() as box:
        box.write_file("kept", "42")
        id = box.keep()
    with pytest.raises(InvalidRequestError, match="closed"):
        box.remove()
    del box
    gc.collect()
    with Sandbox.connect(id) as box:
        assert box.read_file("kept") == b"42"
        box.remove()
    with pytest.raises(NotFoundError):
        Sandbox.connect(id)


def test_a_later_program_finds_the_sandbox_and_its_process(shared, program):
    id = program("""
        import shutfast
        box = shutfast.Sandbox()
        box.spawn("print('hello', input())", name="greeter")
        print(box.keep(), end="")
    """)
    with Sandbox.connect(id) as box:
        before = box.info()["expires_at"]
        box.keep()
        assert box.info()["expires_at"] > before
        greeter = box.attach("greeter")
        greeter.write("again\n")
        assert greeter.wait().stdout == "hello again\n"
        box.remove()


def test_a_stopped_sandbox_can_be_connected_to(serving, scratch):
    serving('server = { sandbox_idle = "1s" }')
    with Sandbox() as owner:
        owner.write_file("kept", "42")
        wait_until(lambda: owner.info()["status"] == "stopped", "the sandbox is idle")
        with Sandbox.connect(owner.id) as guest:
            assert guest.enforcement["isolation"] == "full"
            guest.download("kept", scratch.path / "copy")
    assert (scratch.path / "copy").read_text() == "42"


def test_another_tenant_cannot_connect(shared):
    with Sandbox() as owner, pytest.raises(NotFoundError):
        Sandbox.connect(owner.id, token=shared.client("other").token)


def test_connecting_keeps_a_private_sandboxs_gate():
    with Sandbox(gate={"deny": ["rm"]}) as owner, Sandbox.connect(owner.id, env={"A": "1"}) as guest:
        assert guest.run("echo $A", language="sh").stdout == "1\n"
        with pytest.raises(DeniedError):
            guest.run(command=["rm", "x"])


def test_a_bad_id_or_a_policy_is_refused(box):
    with pytest.raises(NotFoundError, match="ends with its program"):
        Sandbox.connect("sbx_0")
    with pytest.raises(InvalidRequestError, match="not the id of a sandbox"):
        Sandbox.connect("../runtime")
    with pytest.raises(InvalidRequestError, match="no option `memory`"):
        Sandbox.connect(box.id, memory="1G")


def test_a_paused_sandbox_keeps_its_processes(either):
    with Sandbox() as box:
        echo = box.spawn(command=["cat"])
        box.pause()
        with Sandbox.connect(box.id) as guest:
            assert guest.info()["status"] == "paused"
            guest.resume()
        assert box.info()["status"] == "running"
        echo.write("still here\n")
        assert echo.read_until("\n") == "still here\n"


def test_a_paused_sandbox_outlasts_its_program_unless_it_is_closed(shared, program):
    left, closed, resumed = program("""
        import shutfast
        left, closed, resumed = boxes = [shutfast.Sandbox() for _ in range(3)]
        for box in boxes:
            box.pause()
            print(box.id)
        closed.close()
        resumed.resume()
    """).split()
    Sandbox.connect(left).remove()
    for id in closed, resumed:
        with pytest.raises(NotFoundError):
            Sandbox.connect(id)


def test_usage_shows_what_a_process_holds(either):
    with Sandbox() as box:
        box.spawn("held = b'x' * (64 << 20); print('ready'); input()").read_until("ready")
        wait_until(lambda: box.usage()["memory_bytes"] > 64 << 20, "the memory is counted")


def test_a_url_reaches_a_server_inside(either):
    with Sandbox() as box:
        box.write_file("page.txt", "hello")
        box.spawn(command=["python3", "-u", "-m", "http.server", "-b", "127.0.0.1", "3000"]).read_until(
            "Serving"
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(box.url(3000).rstrip("/") + "/page.txt") as page:
            assert page.read() == b"hello"
        with pytest.raises(InvalidRequestError, match="`port` was given str"):
            box.url("3000")
