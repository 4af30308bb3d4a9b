"""Each set-up step is made to fail, or to pretend that it succeeded, and the workload must never start."""

import os

import pytest

from support.steps import ANSWERS, STEPS, check_refused
from support.syscalls import PR_SET_CHILD_SUBREAPER, Call, answering
from support.users import USERS

SHARED = ["setsid", "no_new_privs", "undumpable", "rlimits", "landlock_add_rule", "landlock_restrict_self"]
OWN = {"ptrace": [Call("ptrace")], "subreaper": [Call("prctl", equals=PR_SET_CHILD_SUBREAPER)]}
ONLY_ROOTS = ["setresuid", "setresgid", "setgroups"]
CASES = [
    pytest.param(user, step, answer, id=f"{user}-{step}-{answer}")
    for user in USERS
    for step in [*SHARED, "seccomp", *OWN, *(ONLY_ROOTS if user.is_root else [])]
    for answer in ANSWERS
    # An ordinary user cannot install the test's filter without setting it.
    if user.is_root or (step, answer) != ("no_new_privs", "lies")
]


@pytest.mark.parametrize(("user", "step", "answer"), CASES)
def test_a_broken_step_under_landlock_is_a_refusal(box, scratch, step, answer):
    temporary = scratch.folder("tmp")
    broken = answering(dict.fromkeys((STEPS | OWN)[step], ANSWERS[answer]))
    check_refused(box.with_env(TMPDIR=temporary), scratch, broken)
    assert os.listdir(temporary) == []
