"""What one tenant must not be able to do to the server, or to its own sandbox for good."""

import ctypes
import os
import resource
from contextlib import ExitStack

import pytest

from support.client import Reply
from support.command import printed
from support.host import wait_until
from support.needs import need
from support.server import one_user
from support.users import USERS

HIDE = """
import ctypes, os, time
map_file = ctypes.CDLL(None).mmap
map_file.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
for _ in range(60):
    with open("hidden", "w+b") as file:
        file.write(bytes(4 << 20))
        map_file(None, 4096, 1, 1, file.fileno(), 0)
    os.unlink("hidden")
    time.sleep(0.02)
time.sleep(30)
"""


def test_secrets_in_a_system_folder_stop_the_start(own_server):
    own_server.configure(
        'server = { webhook_url = "http://127.0.0.1:1", webhook_secret_file = "/usr/lib/os-release" }'
    )
    assert "every sandbox sees" in own_server.refusal()


@one_user
def test_idle_connections_do_not_shut_another_tenant_out(own_server):
    few_files = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))  # noqa: E731
    own_server.shutfast = own_server.shutfast.under(few_files)
    hog, other = own_server.start().client(), own_server.client()
    with ExitStack() as stack:
        for _ in range(70):
            Reply.read(stack.enter_context(hog.begin("GET", "/v1/runtime", 0))).ok()
        assert printed(other.fresh.sh("echo served")) == "served"


@pytest.mark.parametrize("user", USERS[:1], ids=str)
def test_hidden_files_cannot_fill_the_servers_disk(own_server):
    need(os.geteuid() == 0, "root, to mount a small disk")
    libc, workspaces = ctypes.CDLL(None), own_server.scratch.folder("state/workspaces")

    def on_a_small_disk():
        new_mounts, private = 0x20000, 0x44000
        assert libc.unshare(new_mounts) == libc.mount(None, b"/", None, private, None) == 0
        assert libc.mount(b"small", bytes(workspaces), b"tmpfs", 0, b"size=320m") == 0

    own_server.shutfast = own_server.shutfast.under(on_a_small_disk)
    api = own_server.start().client()
    assert api.sandbox(limits={"disk": "16M"}).python(HIDE, stateful=False)["outcome"] == "out_of_disk"
    assert printed(api.sandbox().sh("echo served | tee file")) == "served"


def test_a_locked_workspace_is_opened_again(box):
    box.sh("echo kept > kept; chmod 0 .")
    assert printed(box.sh("cat kept")) == "kept"


@one_user
def test_a_snapshot_keeps_hard_links_and_fits_its_own_limit(api):
    box = api.sandbox(limits={"disk": "8M"})
    printed(box.sh("head -c 3000000 /dev/urandom > a; for n in b c d; do ln a $n; done"))
    copy = api.sandbox(limits={"disk": "8M"}, snapshot=box.snapshot()["id"])
    assert printed(copy.sh("stat -c %h d")) == "4"
    printed(box.sh("truncate -s 7M sparse"))
    assert box.snapshot()["size"] < 4 << 20


@one_user
def test_a_waiting_run_does_not_outlive_the_policy_it_was_sent_under(own_server):
    api = own_server.start('env.KEY = "withdrawn"').client()
    box = api.sandbox()
    with box.send(code="open('began', 'w'); __import__('time').sleep(60)") as first:
        wait_until(box.names, "the first run has begun")
        with box.send(code="import os; print(os.environ.get('KEY'))") as second:
            wait_until(lambda: len(box.in_progress()) == 2, "the second is waiting")
            own_server.reload("").ok(204)
            assert "profile was changed" in Reply.read(first).refusal("sandbox_lost")
            assert "profile was changed" in Reply.read(second).refusal("conflict")


@one_user
def test_a_run_waits_for_the_interpreter_no_longer_than_its_timeout(box):
    with box.send(code="open('began', 'w'); __import__('time').sleep(60)"):
        wait_until(box.names, "the first run has begun")
        assert "busy" in box.submit(code="1", limits={"timeout": "200ms"}).refusal("conflict")


@one_user
def test_processes_can_be_killed_at_the_quota(own_server, sleeper):
    box = own_server.start("tenants.busy.concurrent_runs = 1").client("busy").sandbox()
    run = box.start(f"exec {sleeper}")
    box.submit(command=["true"]).refusal("quota_exceeded")
    box.call("DELETE", f"/processes/{box.processes()[0]['pid']}").ok(204)
    assert box.client.wait(run)["outcome"] == "signaled"
