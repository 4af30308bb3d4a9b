"""Set-up steps that a seccomp filter on the launcher can break: it returns an errno, or skips the call and
reports success. The second shows that a step is confirmed by its effect and not by its return value."""

import errno
import os
from collections.abc import Callable

from support.command import Shutfast
from support.files import Scratch
from support.syscalls import (
    FAKE_SUCCESS,
    NAMESPACES,
    PR_CAPBSET_DROP,
    PR_SET_DUMPABLE,
    PR_SET_NO_NEW_PRIVS,
    PR_SET_SECCOMP,
    Call,
    answering,
)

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


def check_refused(shutfast: Shutfast, scratch: Scratch, install_filter: Callable[[], None]) -> None:
    """Asserts that a launcher under the given filter refuses, and that one under an empty filter runs."""
    marker = scratch.folder("ws") / "started"
    options = ["--workspace", marker.parent, "--read", scratch.folder("data")]
    # Both spellings, so the marker appears wherever a half-made sandbox would have run it.
    words = ["--json", *options, "--", "sh", "-c", f"touch started {marker} 2>/dev/null; echo workload-$?"]

    def before_exec() -> None:
        if shutfast.user.is_root:
            # Gives the launcher a group to drop.
            os.setgroups([0])
        install_filter()

    done = shutfast.under(before_exec).run(*words)
    assert not marker.exists()
    assert done.refusal("isolation_unavailable").startswith("nothing ran: ")
    assert shutfast.under(answering({})).run(*words).result["stdout"].startswith("workload-")
    assert marker.exists()
