"""What an operator can see: the runtime, metrics, logs, and nothing left behind."""

import json
import re

from support.files import unique
from support.host import descendants, descriptors_of, wait_until
from support.server import one_user


def total(server, name, containing=""):
    lines = server.admin.get("/metrics").content.decode().splitlines()
    samples = [line for line in lines if re.match(f"{name}[ {{]", line) and containing in line]
    return sum(float(line.rpartition(" ")[2]) for line in samples)


@one_user
def test_the_runtime_shows_what_will_hold_a_run(server, api):
    runtime = api.get("/v1/runtime").ok()
    assert runtime["version"] in server.shutfast.call("--version").output
    quotas = {"sandboxes": 1024, "snapshots": 32, "concurrent_runs": 64, "requests_per_second": 5000}
    assert quotas.items() <= runtime["quotas"].items()
    assert runtime["default_profile"] == "default"
    assert runtime["profiles"]["default"]["limits"]["pids"] == 256
    assert runtime["profiles"]["default"]["enforcement"] == runtime["enforcement"]
    assert runtime["enforcement"] == api.fresh.sh("true")["enforcement"]


@one_user
def test_metrics_count_what_happened(own_server):
    server = own_server.start()
    api, odd = server.client(), unique()
    box = api.sandbox()
    box.sh("true")
    api.fresh.sh("true")
    run = box.start("sleep 30")
    api.get("/v1/audit").refusal("denied")
    api.get(f"/{odd}").refusal("not_found")
    api.call(odd, "/v1/runs").refusal("method_not_allowed")
    assert total(server, "shutfast_runs_total", "exited") == 2
    assert total(server, "shutfast_refusals_total", "denied") == 1
    assert total(server, "shutfast_http_requests_total") >= 7
    assert total(server, "shutfast_http_request_seconds_count") >= 7
    assert (total(server, "shutfast_runs_in_progress"), total(server, "shutfast_sandboxes")) == (1, 1)
    api.cancel(run)
    box.call("DELETE").ok(204)
    assert (total(server, "shutfast_runs_in_progress"), total(server, "shutfast_sandboxes")) == (0, 0)
    # A label that a caller can choose would grow without bound.
    metrics = server.admin.get("/metrics").content.decode()
    assert [word for word in (box.id, run, odd) if word in metrics] == []


@one_user
def test_each_log_line_is_a_json_object(own_server):
    own_server.start().client().fresh.sh("echo out; echo err >&2")
    own_server.stop()
    lines = own_server.log_file.read_text().splitlines()
    assert lines
    assert all(json.loads(line)["message"] for line in lines)


def test_work_leaves_no_descriptor_or_process_behind(own_server):
    # A pool grows whenever a request finds it empty, which would look like a leak.
    api = own_server.start("server.pool = 0").client()
    pid = own_server.process.pid

    def work():
        box = api.sandbox()
        box.put("file", b"x").ok()
        box.get("absent")
        box.sh("true")
        api.cancel(box.start("sleep 30"))
        api.fresh.sh("true")
        box.call("DELETE").ok(204)

    work()
    children = len(descendants(pid))
    descriptors = descriptors_of(pid)[0]
    for _ in range(10):
        work()
    wait_until(lambda: descriptors_of(pid)[0] <= descriptors, "its descriptors are closed")
    wait_until(lambda: len(descendants(pid)) <= children, "its children are reaped")
