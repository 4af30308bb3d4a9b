"""Each set-up step is made to fail from outside, and the workload must never start.

A seccomp filter on the launcher either returns an errno or skips the call and reports success.
The second shows that a step is confirmed by its effect and not by its return value.
"""

import errno
import os

import pytest

from support.needs import need
from support.syscalls import (
    FAKE_SUCCESS,
    NAMESPACES,
    PR_CAPBSET_DROP,
    PR_SET_DUMPABLE,
    PR_SET_NO_NEW_PRIVS,
    PR_SET_SECCOMP,
    Call,
    answering,
    landlock_abi,
    without_namespace,
)
from support.users import USERS

STEPS = {
    "network-namespace": [Call("unshare", any_bit=NAMESPACES["net"])],
    "setsid": [Call("setsid")],
    "mount": [Call("mount")],
    "fsopen": [Call("fsopen")],
    "fsconfig": [Call("fsconfig")],
    "fsmount": [Call("fsmount")],
    "open_tree": [Call("open_tree")],
    "move_mount": [Call("move_mount")],
    "mount_setattr": [Call("mount_setattr")],
    "pivot_root": [Call("pivot_root")],
    "umount2": [Call("umount2")],
    "sethostname": [Call("sethostname")],
    "setresuid": [Call("setresuid")],
    "setresgid": [Call("setresgid")],
    "setgroups": [Call("setgroups")],
    "capset": [Call("capset")],
    "bounding-set": [Call("prctl", equals=PR_CAPBSET_DROP)],
    "no_new_privs": [Call("prctl", equals=PR_SET_NO_NEW_PRIVS)],
    "undumpable": [Call("prctl", equals=PR_SET_DUMPABLE)],
    "rlimits": [Call("setrlimit"), Call("prlimit64", argument=2, any_bit=0xFFFF_FFFF)],
    "landlock_add_rule": [Call("landlock_add_rule")],
    "landlock_restrict_self": [Call("landlock_restrict_self")],
    "seccomp": [Call("seccomp"), Call("prctl", equals=PR_SET_SECCOMP)],
}
ANSWERS = {"fails": errno.EPERM, "lies": FAKE_SUCCESS}
# Where the step has nothing to do, so skipping it weakens nothing.
MOOT = {
    # The kernel makes a process undumpable when its uid changes.
    "root-undumpable-lies",
    # An ordinary user's sandbox keeps that user's ids and groups.
    "ordinary-setresuid-lies",
    "ordinary-setresgid-lies",
    "ordinary-setgroups-fails",
    "ordinary-setgroups-lies",
    # An ordinary user cannot install the test's filter without setting it.
    "ordinary-no_new_privs-lies",
}

CASES = [
    pytest.param(user, step, answer, id=name)
    for user in USERS
    for step in STEPS
    for answer in ANSWERS
    if (name := f"{user}-{step}-{answer}") not in MOOT
]


@pytest.fixture(params=["native", "auto"])
def check_refused(request, shutfast, scratch, workspace):
    """Asserts that a launcher under the given filter refuses, and that one under an empty filter runs."""
    marker = workspace / "started"
    options = ["--backend", request.param, "--workspace", workspace, "--read", scratch.folder("data")]
    # Both spellings, so the marker appears wherever a half-made sandbox would have run it.
    words = ["--json", *options, "--", "sh", "-c", f"touch started {marker} 2>/dev/null; echo workload-$?"]

    def check(install_filter):
        def before_exec():
            if shutfast.user.is_root:
                # Gives the launcher a group to drop.
                os.setgroups([0])
            install_filter()

        done = shutfast.under(before_exec).run(*words)
        assert not marker.exists()
        assert done.refusal("isolation_unavailable").startswith("nothing ran: ")
        assert shutfast.under(answering({})).run(*words).result["stdout"].startswith("workload-")
        assert marker.exists()

    return check


@pytest.mark.parametrize(("user", "step", "answer"), CASES)
def test_a_broken_step_is_a_refusal(check_refused, step, answer):
    if step.startswith("landlock"):
        need(landlock_abi(), "a kernel with Landlock")
    check_refused(answering(dict.fromkeys(STEPS[step], ANSWERS[answer])))


@pytest.mark.parametrize("kind", NAMESPACES)
def test_a_denied_namespace_is_a_refusal(check_refused, kind):
    check_refused(without_namespace(kind))


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_descriptor_that_could_not_be_closed_never_reaches_the_workload(shutfast, scratch, answer):
    canary = scratch.canary()
    broken = shutfast.under(answering({Call("close_range"): ANSWERS[answer]}))
    with canary.path.open() as file:
        read = f"import os; print(os.pread({file.fileno()}, 99, 0))"
        done = broken.run("--json", "--", "python3", "-c", read, pass_fds=[file.fileno()])
    assert canary.secret not in done.stdout
    if "error" in done.json:
        done.refusal("isolation_unavailable")
    else:
        assert "Bad file descriptor" in done.result["stderr"]


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_cpu_limit_that_affinity_could_not_set_is_held_otherwise_or_refused(shutfast, answer):
    need(len(os.sched_getaffinity(0)) > 1, "two processors")
    broken = shutfast.under(answering({Call("sched_setaffinity"): ANSWERS[answer]}))
    done = broken.run("--json", "--cpus", "1", "--", "true")
    if "error" in done.json:
        done.refusal("isolation_unavailable")
    else:
        assert "cgroup" in " ".join(done.result["enforcement"]["guarantees"]["cpu"]["by"])


def test_without_json_a_refusal_goes_to_stderr(shutfast):
    done = shutfast.under(without_namespace("user")).run("--backend", "native", "--", "echo", "ran")
    assert (done.status, done.stdout) == (125, "")
    assert done.stderr.startswith("shutfast: nothing ran: ")
