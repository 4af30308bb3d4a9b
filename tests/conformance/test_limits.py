"""Each limit holds for the whole tree. Every workload here stops at a harmless size if it does not."""

import os

import pytest

from conformance.exemptions import CONTAINERS
from support.command import ending, notes, printed
from support.host import read_until

# Each takes 192M and leaves it held.
MEMORY_HOGS = {
    "heap": "held = b'x' * (192 << 20)",
    "children": """
for _ in range(6):
    ready, done = os.pipe()
    if os.fork() == 0:
        held = b'x' * (32 << 20)
        os.write(done, b'x')
        time.sleep(30)
        os._exit(0)
    os.read(ready, 1)
""",
    "shared-mapping": """
held = mmap.mmap(-1, 192 << 20)
for _ in range(192):
    held.write(megabyte)
""",
    "memfd": """
held = os.memfd_create('held')
for _ in range(192):
    os.write(held, megabyte)
""",
    "undumpable-memfd": """
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
held = os.memfd_create('held')
for _ in range(192):
    os.write(held, megabyte)
""",
}


def hog(kind: str, hold: float) -> str:
    prelude = "import ctypes, mmap, os, time\nmegabyte = b'x' * (1 << 20)\n"
    return f"{prelude}{MEMORY_HOGS[kind]}\ntime.sleep({hold})\nprint('held')"


@pytest.mark.parametrize("kind", MEMORY_HOGS)
def test_memory_over_the_limit_ends_the_run(box, kind):
    if "memfd" in kind and box.attempt("os.memfd_create('held')") == "ENOSYS":
        assert any("memfd" in caveat for caveat in box.enforcement()["caveats"])
        return
    result = box.python(hog(kind, hold=10), "--memory", "96M")
    assert ending(result) == ("out_of_memory", 137)
    assert "--memory" in notes(result)
    assert "96M" in notes(result)
    assert printed(box.python(hog(kind, hold=0.3), "--memory", "384M")) == "held"


def test_pages_shared_after_a_fork_count_once(box):
    source = """
        import os, time
        held = b"x" * (64 << 20)
        for _ in range(6):
            if os.fork() == 0:
                time.sleep(0.5)
                os._exit(0)
        print(sum(os.wait()[1] == 0 for _ in range(6)))
    """
    assert printed(box.python(source, "--memory", "192M")) == "6"


def test_forks_that_copy_their_shared_pages_after_a_rest_are_stopped(box):
    source = """
        import os, time
        held = bytearray(b"x") * (48 << 20)
        for _ in range(3):
            if os.fork() == 0:
                time.sleep(0.5)
                held[::4096] = bytes(len(held) // 4096)
                break
        time.sleep(15)
    """
    assert box.python(source, "--memory", "128M")["outcome"] == "out_of_memory"


def test_address_space_that_is_never_touched_is_free(box):
    source = (
        "import mmap, time; held = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE); time.sleep(0.3); print('ok')"
    )
    assert printed(box.python(source, "--memory", "64M")) == "ok"


def test_a_plain_sigkill_is_not_blamed_on_memory(box):
    assert ending(box.sh("kill -s KILL $$")) == ("signaled", 137)


TASKS = {
    "processes": "os.fork() or (time.sleep(30), os._exit(0))",
    "threads": "threading.Thread(target=time.sleep, args=[30], daemon=True).start()",
}


def start_tasks(kind: str, count: int) -> str:
    return (
        "import os, sys, threading, time\nstarted = 0\ntry:\n"
        f"    while started < {count}:\n        {TASKS[kind]}\n        started += 1\n"
        "except (OSError, RuntimeError):\n    pass\nprint(started, flush=True)\nsys.stdin.read()"
    )


@pytest.mark.parametrize("kind", TASKS)
def test_tasks_stop_at_the_limit(box, kind):
    assert 10 <= int(printed(box.python(start_tasks(kind, 60), "--pids", "20"))) < 20
    assert printed(box.python(start_tasks(kind, 60), "--pids", "80")) == "60"


def test_two_sandboxes_do_not_share_a_task_limit(box):
    box = box.with_options("--pids", "32")
    with box.start("--", "python3", "-c", start_tasks("processes", 24)) as first:
        assert read_until(first.stdout, b"\n") == b"24\n"
        assert printed(box.python(start_tasks("processes", 24))) == "24"


def test_orphans_are_reaped_and_free_their_places(box):
    script = "for n in $(seq 60); do (true &) || exit; sleep 0.005; done; echo done"
    assert printed(box.sh(script, "--pids", "20")) == "done"


def fill(path: str, megabytes: int) -> str:
    return f"head -c {megabytes}M /dev/zero > {path}"


def assert_disk_was_full(result: dict) -> None:
    if result["enforcement"]["guarantees"]["disk"]["strength"] == "kernel":
        assert ending(result) == ("exited", 1)
        assert "No space left on device" in result["stderr"]
    else:
        assert result["outcome"] == "out_of_disk" or "No space left on device" in result["stderr"]
    assert "--disk" in notes(result)


@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm", "$HOME", "/"])
def test_a_full_disk_is_enospc(box, backend, uses, folder):
    uses("private_tmp")
    assert_disk_was_full(box.sh(fill(f"{folder}/big", 32), "--disk", "16M"))
    # A container's /dev/shm gets an eighth of the limit.
    enough = "384M" if backend in CONTAINERS else "48M"
    assert box.sh(fill(f"{folder}/big", 32), "--disk", enough)["exit_code"] == 0


def test_the_disk_limit_is_one_total(box, uses):
    uses("private_tmp")
    script = " && ".join(fill(f"{folder}/part", 7) for folder in [".", "/tmp", "/dev/shm"])
    assert_disk_was_full(box.sh(script, "--disk", "16M"))
    assert box.sh(script, "--disk", "32M")["exit_code"] == 0


def test_an_unlinked_file_counts_against_the_disk(box):
    source = """
        import os, time
        files = [open(str(n), "wb", 0) for n in range(4)]
        for file in files:
            os.unlink(file.name)
            file.write(bytes(8 << 20))
        time.sleep({})
    """
    result = box.python(source.format(10), "--disk", "15M")
    assert result["outcome"] == "out_of_disk" or "No space left on device" in result["stderr"]
    assert ending(box.python(source.format(0.2), "--disk", "80M")) == ("exited", 0)


# Prints the processors' worth that two busy children got. Load on the host can only lower it.
BUSY = """
    import contextlib, os, time
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count()))
    start = time.monotonic()
    for _ in range(2):
        if os.fork() == 0:
            while time.monotonic() < start + 1:
                pass
            os._exit(0)
    used = sum(usage.ru_utime + usage.ru_stime for *_, usage in (os.wait3(0), os.wait3(0)))
    print(used / (time.monotonic() - start))
"""


def test_one_cpu_holds_even_if_the_workload_widens_its_affinity(box):
    result = box.python(BUSY, "--cpus", "1")
    assert 0 < float(printed(result)) < 1.3
    assert result["enforcement"]["guarantees"]["cpu"]["enforced"]


def test_without_a_cpu_limit_eight_processors_are_available(box):
    result = box.sh("nproc")
    assert int(printed(result)) == min(8, len(os.sched_getaffinity(0)))
    assert not result["enforcement"]["guarantees"]["cpu"]["enforced"]


def test_part_of_a_cpu_is_enforced_or_refused(box):
    done = box.run("--json", "--cpus", "0.25", "--", "true")
    if done.status == 0:
        assert 0 < float(printed(box.python(BUSY, "--cpus", "0.25"))) < 0.45
    else:
        assert "cpu" in done.refusal("isolation_unavailable")
        assert "cgroup" not in box.enforcement()["guarantees"]["memory"]["by"][0]


@pytest.mark.parametrize(
    ("guarantee", "limit", "source", "output"),
    [
        ("memory", "96M", hog("heap", hold=0.3), "held"),
        ("pids", "20", start_tasks("processes", 60), "60"),
        ("disk", "16M", "print(open('big', 'wb').write(bytes(32 << 20)) >> 20)", "32"),
    ],
    ids=["memory", "pids", "disk"],
)
def test_a_waiver_lifts_its_limit(box, guarantee, limit, source, output):
    assert printed(box.python(source, f"--{guarantee}", limit, "--waive", guarantee)) == output


def test_being_slow_to_measure_does_not_lift_the_memory_limit(box):
    source = """
        import mmap, os, time
        maps = [mmap.mmap(-1, 4096) for _ in range(4000)]
        for page in maps:
            page[0] = 1
        for _ in range(12):
            if os.fork() == 0:
                sum(page[0] for page in maps)
                time.sleep(20)
                os._exit(0)
        held = b"x" * (300 << 20)
        time.sleep(0.3)
    """
    assert ending(box.python(source, "--memory", "128M")) == ("out_of_memory", 137)
    assert ending(box.python(source, "--memory", "1G")) == ("exited", 0)


def test_a_large_process_that_starts_programs_is_not_counted_twice(box):
    source = """
        import subprocess
        held = b"x" * (150 << 20)
        for _ in range(400):
            subprocess.run(["true"])
    """
    assert ending(box.python(source, "--memory", "256M")) == ("exited", 0)
