from e2b import Sandbox


def test_a_sandbox_is_created_inspected_and_killed():
    sandbox = Sandbox.create(metadata={"job": "one"})
    assert sandbox.is_running()
    assert sandbox.get_info().metadata == {"job": "one"}
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
