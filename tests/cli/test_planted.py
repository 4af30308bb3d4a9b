"""What an earlier workload left in a writable folder gains it nothing in the next run."""

import os

from support.command import printed


def test_code_is_not_read_through_a_link_that_leaves_the_workspace(shutfast, scratch, workspace):
    outside = scratch.file("outside/job.py", "print('outside')")
    scratch.file("ws/real.py", "print('inside')")
    (workspace / "job.py").symlink_to(outside)
    (workspace / "near.py").symlink_to("real.py")
    assert "through the link" in shutfast.refusal("--workspace", workspace, "--code", workspace / "job.py")
    assert printed(shutfast.result("--workspace", workspace, "--code", workspace / "near.py")) == "inside"
    assert printed(shutfast.result("--workspace", workspace, "--code", outside)) == "outside"


def test_code_that_became_a_fifo_is_refused(shutfast, scratch, workspace):
    os.mkfifo(workspace / "job.py")
    assert "regular file" in shutfast.refusal("--workspace", workspace, "--code", workspace / "job.py")


def test_a_config_reached_through_a_link_in_a_grant_is_refused(shutfast, scratch, workspace):
    config = scratch.file("settings/policy.toml")
    (workspace / "settings").symlink_to(config.parent)
    assert "overlaps" in shutfast.refusal(
        "--workspace", workspace, "--config", workspace / "settings/policy.toml", "--", "true"
    )
    assert shutfast.enforcement("--workspace", workspace, "--config", config)["isolation"] == "full"


def test_a_grant_named_by_a_link_says_where_it_led(shutfast, scratch, workspace):
    target = scratch.folder("target")
    (workspace / "out").symlink_to(target)
    assert str(target) in "\n".join(shutfast.enforcement("--read", workspace / "out")["caveats"])
    assert str(target) not in "\n".join(shutfast.enforcement("--read", target)["caveats"])


def test_a_read_grant_inside_the_workspace_is_read_only_there_too(shutfast, scratch, workspace):
    kept = scratch.file("ws/a/data/kept", "before")
    grants = ["--workspace", workspace, "--read", kept.parent]
    assert shutfast.attempt("open('a/data/kept', 'w')", *grants) == "EROFS"
    assert shutfast.attempt("os.rename('a', 'b')", *grants) == "EBUSY"
    assert shutfast.attempt("open('a/new', 'w')", *grants) == "ok"
    assert kept.read_text() == "before"
    assert shutfast.attempt("open('a/data/kept', 'w')", "--workspace", workspace) == "ok"
