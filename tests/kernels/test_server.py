"""A server's cgroups, which only these kernels have in version 2."""

import os
from pathlib import Path

import pytest

from support.command import ending, printed
from support.host import Sleeper, cgroups_of
from support.hosts import delegated
from support.server import Server, one_user

pytestmark = [
    one_user,
    pytest.mark.skipif("SHUTFAST_TEST_CGROUP" not in os.environ, reason="it needs scripts/vm-suite"),
]


def cgroup_of(pid):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::"))


def cgroup_of_run(runner):
    mark = Sleeper()
    runner.start(f"exec {mark}")
    return cgroup_of(*mark.wait_for(1))


def test_a_server_nests_sandboxes_under_tenants_and_restores_its_cgroup(shutfast, scratch):
    with Server(shutfast.under(delegated), scratch) as server:
        server.start('limits.memory = "64M"')
        ann, bob = server.client(), server.client()
        top = Path(os.environ["SHUTFAST_TEST_CGROUP"], f"run-{server.process.pid}")
        assert cgroup_of(server.process.pid) == top / "shutfast-host"
        assert (top / "shutfast-host/cpu.weight").read_text() == "1000\n"

        persistent, fresh, other = map(cgroup_of_run, [ann.sandbox(), ann.fresh, bob.fresh])
        assert persistent != fresh
        assert persistent.parent == fresh.parent != other.parent
        assert fresh.parent.parent == other.parent.parent == top
        assert (fresh / "cpu.weight").read_text() == (fresh.parent / "cpu.weight").read_text()

        hog = ann.fresh.sh("dd if=/dev/zero of=/dev/null bs=128M count=1")
        assert ending(hog) == ("out_of_memory", 137)
        assert hog["enforcement"]["guarantees"]["memory"]["by"] == ["cgroup v2"]
        assert hog["enforcement"]["cpu_sharing"]["by"] == ["cgroup v2"]
        assert printed(ann.fresh.python("print(len(b'x' * (8 << 20)) >> 20)")) == "8"

        assert server.stop() == 0
        assert cgroups_of(server.process.pid) == []
        assert not (top / "shutfast-host").exists()
        assert (top / "cgroup.subtree_control").read_text().strip() == ""
