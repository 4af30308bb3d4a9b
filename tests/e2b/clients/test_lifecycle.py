import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState

from support.host import wait_until


def listed(**filters):
    pages, ids = Sandbox.list(SandboxQuery(**filters), limit=1), set()
    while pages.has_next:
        ids |= {info.sandbox_id for info in pages.next_items()}
    return ids


def test_a_sandbox_is_created_inspected_and_killed():
    sandbox = Sandbox.create(metadata={"job": "one"})
    assert sandbox.is_running()
    assert sandbox.get_info().metadata == {"job": "one"}
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()


def test_sandboxes_are_listed_by_metadata_and_state(sandbox):
    awkward = {"a key/é": "50% + a&b=c %20"}
    running, paused = Sandbox.create(metadata=awkward), Sandbox.create(metadata=awkward)
    paused.pause()
    assert listed() == {sandbox.sandbox_id, running.sandbox_id, paused.sandbox_id}
    assert listed(metadata=awkward) == {running.sandbox_id, paused.sandbox_id}
    assert listed(metadata=awkward, state=[SandboxState.PAUSED]) == {paused.sandbox_id}


def test_a_process_goes_on_after_a_pause_and_a_connect(sandbox):
    echo = sandbox.commands.run("cat > heard", background=True, stdin=True)
    sandbox.pause()
    assert not sandbox.is_running()
    again = Sandbox.connect(sandbox.sandbox_id)
    again.commands.send_stdin(echo.pid, "still here")
    wait_until(lambda: again.commands.run("cat heard || true").stdout == "still here", "it has heard")


def test_connecting_never_shortens_the_timeout_and_setting_it_can(sandbox):
    before = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=100).get_info().end_at == before
    sandbox.set_timeout(100)
    assert sandbox.get_info().end_at < before


def test_a_snapshot_is_a_template_with_its_sandboxs_files_and_variables():
    sandbox = Sandbox.create(envs={"GREETING": "hello"})
    sandbox.files.write("/home/user/name", "world")
    snapshot = sandbox.create_snapshot().snapshot_id
    assert [it.snapshot_id for it in sandbox.list_snapshots().next_items()] == [snapshot]
    assert Sandbox.create(snapshot).commands.run("echo $GREETING $(cat name)").stdout == "hello world\n"
    assert Sandbox.delete_snapshot(snapshot)
    assert not Sandbox.delete_snapshot(snapshot)
    with pytest.raises(SandboxException, match="no template"):
        Sandbox.create(snapshot)


def test_metrics_show_what_the_sandbox_uses(sandbox):
    wait_until(sandbox.get_metrics, "there is a sample")
    metric = sandbox.get_metrics()[-1]
    assert 0 < metric.mem_used < metric.mem_total == 1 << 30
