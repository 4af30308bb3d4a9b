"""Each set-up step is made to fail, or to pretend that it succeeded, and the workload must never start."""

import os
import resource

import pytest

from support.needs import need
from support.steps import ANSWERS, STEPS, check_refused
from support.syscalls import FAKE_SUCCESS, NAMESPACES, Call, answering, landlock_abi, without_namespace
from support.users import USERS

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


@pytest.fixture
def native(shutfast):
    return shutfast.with_options("--backend", "native")


@pytest.mark.parametrize(("user", "step", "answer"), CASES)
def test_a_broken_step_is_a_refusal(native, scratch, step, answer):
    if step.startswith("landlock"):
        need(landlock_abi(), "a kernel with Landlock")
    check_refused(native, scratch, answering(dict.fromkeys(STEPS[step], ANSWERS[answer])))


@pytest.mark.parametrize("kind", NAMESPACES)
def test_a_denied_namespace_is_a_refusal(native, scratch, kind):
    check_refused(native, scratch, without_namespace(kind))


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


@pytest.mark.parametrize("limit", [resource.RLIMIT_CORE, resource.RLIMIT_NPROC], ids=["core", "processes"])
def test_each_limit_is_read_back_on_its_own(native, scratch, limit):
    # Reading a limit passes no new value.
    setting = Call("prlimit64", argument=1, equals=limit, unless_zero=2)
    check_refused(native, scratch, answering({setting: FAKE_SUCCESS}))


def test_a_cgroup_namespace_that_was_not_made_is_noticed(native, scratch):
    check_refused(native, scratch, answering({Call("unshare", any_bit=0x0200_0000): FAKE_SUCCESS}))


def test_without_json_a_refusal_goes_to_stderr(shutfast):
    done = shutfast.under(without_namespace("user")).run("--backend", "native", "--", "echo", "ran")
    assert (done.status, done.stdout) == (125, "")
    assert done.stderr.startswith("shutfast: nothing ran: ")
