"""A server's instances, pooled or new, have the size of the limits that a request chose."""

from support.command import printed

SIZES = "echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE) >> 20)) $(free -m | awk '/^Mem/ { print $2 }')"


def test_each_run_sees_the_memory_that_it_asked_for(api):
    # A pool fills after the first run with some limits.
    for megabytes in 200, 300, 200, 300, 200:
        result = api.post("/v1/runs", {"command": ["sh", "-c", SIZES], "limits": {"memory": f"{megabytes}M"}})
        assert printed(result.ok()) == f"{megabytes} {megabytes}"
