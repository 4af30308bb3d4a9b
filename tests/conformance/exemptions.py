"""The tests that do not apply to a back end, each with the reason. docs/evidence.md sends readers here."""

import inspect
import re

import pytest

from support.users import User

ELSEWHERE = {"kubernetes", "remote"}
CONTAINERS = {"docker", "podman", "gvisor", "kubernetes"}
GRANTS = re.compile(r'"--(workspace|read|write|python)"|compare\(')

# Back ends, a pattern for the test's name, and why.
EXEMPT = [
    (
        CONTAINERS | {"image"},
        r"a_tool_works.*(gcc|node|java)|pandas|i386",
        "the test image lacks the program",
    ),
    ({"image"}, r"brings_its_base|in_the_hosts_venv", "the host's Python is not shown"),
    ({"image"}, r"secret_parts_of_etc", "/etc is the image's, and the host's is not shown (tests/native)"),
    (CONTAINERS, r"secret_in_a_locked_folder", "a mount that the container cannot enter is refused"),
    ({"remote"}, r"waiving_the_network|waiver_opens", "a waiver cannot open what the other server holds"),
    (
        {"remote"},
        r"enospc.*-\.]|disk_limit_is_one_total",
        "its workspace is measured, so a run ends as out_of_disk",
    ),
    (
        {"kubernetes"},
        r"waiving_the_network|no_route_out",
        "a pod keeps its own network, which a policy shuts",
    ),
    ({"kubernetes"}, r"standard_library", "a pod's name resolves to its own address, not to loopback"),
    ({"kubernetes"}, r"waiver_opens", "the runtime's own filter stays"),
    ({"kubernetes"}, r"many_threads", "the rig's network plugin is too slow for it, so pods are refused"),
    (CONTAINERS, r"init_is_not_listed", "the guest's own command line can be seen"),
    (CONTAINERS - {"kubernetes"}, r"disk_limit_is_one_total", "the disk limit is divided among the folders"),
    (CONTAINERS, r"a_full_disk_is_enospc(?!.*shm)", "the disk limit is divided among the folders"),
    (CONTAINERS, r"chooses_among_the_cpus|have_the_sandboxs_size", "a container's size is in its cgroup"),
    (CONTAINERS, r"harmless_calls", "the engine's own filter stays"),
    ({"gvisor"}, r"openat2|can_be_setgid|taken_for_a_folder", "it has no openat2, and no seccomp listener"),
    ({"gvisor"}, r"memfd_create_checks|smaller_buffer", "it answers these calls in its own way"),
    ({"gvisor"}, r"setxattr|file_capability", "it has no extended attributes on a granted folder"),
    ({"gvisor"}, r"one_cpu_holds|part_of_a_cpu", "`cpus` cannot be confirmed inside, and is refused"),
    ({"gvisor"}, r"waiving_the_network", "the rig's runsc has no network to give"),
    ({"gvisor"}, r"only_root_may_do.*mknod", "a device node made there is one of gVisor's own"),
    (
        {"gvisor"},
        r"init_is_out.*(environment|descriptors|memory-map)|signals_to_init",
        "it shields no first process",
    ),
    ({"gvisor"}, r"init_cannot_be_slowed.*SCHED_IDLE", "it has no such scheduler"),
    (
        {"gvisor"},
        r"memory_over.*shared-mapping",
        "the process is killed at the limit, but seems to exit with 1",
    ),
]


def exemption(test: pytest.Function, backend: str, user: User) -> str | None:
    has_grants = "project" in test.fixturenames or GRANTS.search(inspect.getsource(test.function) + test.name)
    if backend in ELSEWHERE and has_grants:
        return "it cannot be given this machine's folders"
    if backend == "gvisor" and "sleeper.wait_for" in inspect.getsource(test.function):
        return "the host cannot see its processes (tests/engines checks that its containers go)"
    if backend == "podman" and not user.is_root:
        return "rootless Podman cannot limit memory on cgroup v1, and is refused (tests/engines)"
    return next(
        (why for backends, name, why in EXEMPT if backend in backends and re.search(name, test.name)), None
    )
