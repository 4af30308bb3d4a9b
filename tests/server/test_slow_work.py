"""A restore or a stop that takes long delays only the calls to its own sandbox."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support.command import printed
from support.host import is_alive, wait_until
from support.server import one_user

pytestmark = one_user


def endless_snapshot(server, api):
    """A snapshot whose archive is a pipe, so that restoring it takes as long as the test likes."""
    box = api.sandbox()
    box.put("file", b"restored").ok()
    snapshot, path = server.archive_snapshot(box)
    box.call("DELETE").ok(204)
    content = path.read_bytes()
    path.unlink()
    os.mkfifo(path, 0o644)
    return snapshot, path, content


def test_a_long_restore_holds_up_no_listing_run_or_reload(own_server):
    api = own_server.start('env.KEY = "withdrawn"').client()
    snapshot, pipe, content = endless_snapshot(own_server, api)
    with ThreadPoolExecutor(1) as threads:
        restore = threads.submit(api.sandbox, snapshot=snapshot)
        with pipe.open("wb") as archive:
            wait_until(own_server.first_processes, "the restore has its instance")
            assert api.sandbox_ids() == []
            other = api.sandbox()
            assert printed(other.sh("echo served")) == "served"
            own_server.reload("").ok(204)
            other.call("DELETE").ok(204)
            own_server.anonymous.get("/readyz").ok()
            assert not restore.done()
            archive.write(content)
        restored = restore.result()
    assert restored.info()["status"] == "stopped"
    assert printed(restored.sh("cat file; echo $KEY")) == "restored"


def test_slow_calls_count_as_open_after_their_caller_hangs_up(own_server):
    api = own_server.start("tenants.acme.concurrent_runs = 1").client("acme")
    snapshot, pipe, content = endless_snapshot(own_server, api)
    box = api.sandbox()
    box.rollback(snapshot).ok()

    def is_full_after_one_more():
        with api.begin("GET", f"{box.route}/processes", 0):
            return api.get("/v1/sandboxes").status == 429

    wait_until(is_full_after_one_more, "the abandoned calls fill the tenant's count")
    assert printed(own_server.client("other").fresh.sh("echo served")) == "served"
    pipe.write_bytes(content)
    wait_until(lambda: api.get("/v1/sandboxes").status == 200, "the tenant is served again")


def test_frozen_sandboxes_do_not_put_off_another_tenants_expiry(own_server, sleeper):
    stuck, other = own_server.start().client(), own_server.client()
    frozen = set()
    # One after another, these would take longer to end than a test waits.
    for _ in range(14):
        stuck.sandbox(ttl="5s").start("sleep 60")
        for guest in set(own_server.first_processes()) - frozen:
            os.kill(guest, signal.SIGSTOP)
            frozen.add(guest)
    other.sandbox(ttl="5s").start(str(sleeper))
    wait_until(lambda: len(own_server.details("sandbox_removed")) == 15, "all have been removed")
    sleeper.wait_for(0)
    assert not any(map(is_alive, frozen))
