"""Real programs see the sandbox's memory and CPUs, and size themselves by them."""

import json
import os

import pytest

from support.command import printed
from support.environments import environment
from support.needs import need, need_program

MEMORY = 600 << 20


@pytest.fixture
def native(shutfast):
    return shutfast.with_options("--backend", "native")


@pytest.fixture
def small(native):
    need(len(os.sched_getaffinity(0)) > 1, "two processors")
    return native.with_options("--memory", MEMORY, "--cpus", 1)


@pytest.fixture
def libraries(public_folder):
    return "--python", environment("programs", public_folder)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("free -b | awk '/^Mem/ { print $2 }'", MEMORY),
        ("echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE)))", MEMORY),
        ("nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo", "1\n1\n1"),
    ],
    ids=["free", "sysinfo", "cpus"],
)
def test_system_tools_see_the_limits(small, command, expected):
    assert printed(small.sh(command)) == str(expected)


def test_node_sees_the_limits(small):
    need_program("node")
    sizes = "JSON.stringify([os.totalmem(), os.cpus().length, v8.getHeapStatistics().heap_size_limit])"
    memory, cpus, heap = json.loads(printed(small.result("--", "node", "-p", sizes)))
    assert (memory, cpus) == (MEMORY, 1)
    assert heap < MEMORY


def test_the_jvm_sees_the_limits(small):
    need_program("java")
    log = printed(small.result("--", "java", "-XX:+UseG1GC", "-Xlog:gc+init", "--version"))
    assert " total, 1 available" in log
    assert "Memory: 600M" in log
    assert "Heap Max Capacity: 150M" in log


LIBRARIES = """
    import json, multiprocessing, os
    import duckdb, joblib, numpy, polars, psutil, pyarrow, threadpoolctl
    with multiprocessing.Pool() as pool:
        workers = len(multiprocessing.active_children())
    query = "select current_setting('threads'), current_setting('memory_limit')"
    threads, limit = duckdb.sql(query).fetchall()[0]
    cpus = [
        os.cpu_count(), workers, psutil.cpu_count(), psutil.cpu_count(logical=False), joblib.cpu_count(),
        polars.thread_pool_size(), pyarrow.cpu_count(), threads,
        *(each['num_threads'] for each in threadpoolctl.threadpool_info()),
    ]
    print(json.dumps([cpus, psutil.virtual_memory().total, limit]))
"""


def test_python_libraries_see_the_limits(small, libraries):
    cpus, memory, duckdb_limit = json.loads(printed(small.python(LIBRARIES, *libraries)))
    assert (set(cpus), memory, duckdb_limit) == ({1}, MEMORY, "480.0 MiB")


def test_a_preloaded_library_sees_the_limits(small, libraries):
    source = """
        import psutil, threadpoolctl
        print(psutil.virtual_memory().total, threadpoolctl.threadpool_info()[0]['num_threads'])
    """
    assert printed(small.python(source, *libraries, "--preload", "numpy")) == f"{MEMORY} 1"


def test_duckdb_finishes_a_query_that_is_larger_than_the_default_memory(native, libraries):
    query = "select count(distinct hash(i)) from range(50000000) t(i)"
    source = f"import duckdb; print(duckdb.sql({query!r}).fetchall()[0][0])"
    assert printed(native.python(source, *libraries)).split()[-1] == "50000000"


def test_a_waived_limit_shows_the_hosts_size(native):
    result = native.sh("getconf _PHYS_PAGES", "--waive", "memory")
    assert int(printed(result)) == os.sysconf("SC_PHYS_PAGES")


OVERFLOW = "#include <stdlib.h>\nint main(int count, char **_) { return ((char *)calloc(2, 1))[count]; }\n"


def test_a_program_with_address_sanitizer_runs_and_still_finds_an_overflow(native, scratch):
    need_program("gcc")
    source = scratch.file("source/main.c", OVERFLOW)
    script = f"gcc -fsanitize=address {source} && ./a.out && echo clean && ./a.out past the end"
    result = native.sh(script, "--read", source)
    assert result["stdout"] == "clean\n"
    assert "heap-buffer-overflow" in result["stderr"]
