"""SandboxFusion's `/run_code`, called as verl calls it: with no header, once for each test case."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.host import wait_until
from support.needs import need_program
from support.server import one_user

pytestmark = one_user

ROUTE = "/sandbox-fusion/run_code"
DEFAULTS = {"compile_timeout": 60, "run_timeout": 10, "language": "python", "files": {}, "fetch_files": []}
DOUBLERS = {
    "python": ("python3", "print(2 * int(input()))"),
    "bash": ("bash", "read n; echo $((2 * n))"),
    "nodejs": ("node", "console.log(2 * require('fs').readFileSync(0, 'utf8'))"),
    "cpp": ("c++", '#include <cstdio>\nint main() { int n; scanf("%d", &n); printf("%d\\n", 2 * n); }'),
    "go": ("go", 'package main\nimport "fmt"\nfunc main() { n := 0; fmt.Scan(&n); fmt.Println(2 * n) }'),
    "java": (
        "javac",
        "public class Main { public static void main(String[] words) {"
        " System.out.println(2 * new java.util.Scanner(System.in).nextInt()); } }",
    ),
}


def run_code(api, code, **fields):
    return api.with_token(None).post(ROUTE, DEFAULTS | {"code": code} | fields, token=api.token)


def verdict(reply):
    answer = reply.ok()
    return answer["status"], answer["run_result"]["status"], answer["run_result"]["return_code"]


@pytest.mark.parametrize("language", DOUBLERS)
def test_a_program_reads_its_input_and_prints(api, language):
    program, code = DOUBLERS[language]
    need_program(program)
    answer = run_code(api, code, language=language, stdin="21\n").ok()
    assert (answer["status"], answer["run_result"]["stdout"]) == ("Success", "42\n"), answer
    assert (answer["compile_result"] is not None) == (language in ("cpp", "go", "java"))
    assert answer["enforcement"]["isolation"] == "full"
    wait_until(lambda: api.sandbox_ids() == [], "no sandbox is left")


def test_each_failure_has_sandbox_fusions_verdict(api):
    assert verdict(run_code(api, "raise SystemExit(3)")) == ("Failed", "Finished", 3)
    slow = run_code(api, "import time; time.sleep(30)", run_timeout=0.3)
    assert verdict(slow) == ("Failed", "TimeLimitExceeded", None)
    hungry = run_code(api, "import time; held = b'x' * (200 << 20); time.sleep(5)", memory_limit_MB=32)
    assert verdict(hungry)[:2] == ("Failed", "Finished")
    need_program("c++")
    broken = run_code(api, "int main( {", language="cpp").ok()
    assert (broken["status"], broken["compile_result"]["return_code"], broken["run_result"]) == (
        "Failed",
        1,
        None,
    )


def test_files_go_in_and_come_out(api):
    files = {"data/in": base64.b64encode(b"\xff\0").decode(), "skipped": None}
    code = "open('out', 'wb').write(open('data/in', 'rb').read() * 2)"
    answer = run_code(api, code, files=files, fetch_files=["out", "absent", "data", "skipped"]).ok()
    assert answer["files"] == {"out": base64.b64encode(b"\xff\0\xff\0").decode()}


def test_a_limit_above_the_profiles_is_lowered_and_says_so(api):
    answer = run_code(api, "", run_timeout=1e9, memory_limit_MB=1 << 40).ok()
    assert answer["status"] == "Success"
    assert "`run_timeout` was lowered" in answer["message"]
    assert "`memory_limit_MB` was lowered" in answer["message"]


@pytest.mark.parametrize(
    ("fields", "named"), [({"language": "lean"}, "use python"), ({"run_timeout": 0}, "run_timeout")]
)
def test_a_bad_request_names_its_fault(api, fields, named):
    answer = run_code(api, "", **fields).ok(422)
    assert (answer["status"], named in answer["message"]) == ("SandboxError", True)


def test_a_token_in_the_url_is_checked_and_kept_nowhere(own_server):
    server = own_server.start('gate.deny = ["rm"]')
    api, body = server.client(), DEFAULTS | {"code": "true", "language": "bash"}
    approver = server.client(api.tenant, "--role", "approve")
    api.post(ROUTE, body).ok()
    for token, status in (api.token, 200), (api.token + "x", 401), (approver.token, 403):
        server.anonymous.post(ROUTE, body, token=token).ok(status)
        server.anonymous.post(f"/sandbox-fusion/{token}/run_code", body).ok(status)
    server.anonymous.post(ROUTE, body).ok(401)
    server.anonymous.get(f"/sandbox-fusion/{api.token}/run_code").ok(405)
    api.post(f"/sandbox-fusion/{api.token}/other").ok(404)
    server.anonymous.get("/v1/runs", token=api.token).refusal("unauthorized")
    assert run_code(api, "rm x", language="bash").ok(403)["code"] == "denied"
    assert len(server.details("run_finished")) == 3
    kept = [server.admin.get("/metrics").content.decode(), str(server.audit())]
    server.stop()
    assert not any(api.token in text for text in [*kept, server.log_file.read_text()])


def test_load_past_every_quota_queues_and_is_never_429(own_server, sleeper):
    quotas = "tenants.trainer = { concurrent_runs = 1, requests_per_second = 5 }\n"
    server = own_server.start(quotas)
    api = server.client("trainer")
    with ThreadPoolExecutor(100) as threads:
        replies = threads.map(lambda n: run_code(api, f"echo {n}", language="bash"), range(100))
        assert [int(reply.ok()["run_result"]["stdout"]) for reply in replies] == list(range(100))
    server.reload(quotas + 'server.queue_timeout = "200ms"').ok(204)
    api.fresh.start(f"exec {sleeper}")
    assert run_code(api, "").ok(504)["status"] == "SandboxError"


def test_a_run_that_cannot_end_before_verl_hangs_up_is_answered_with_504(own_server, sleeper):
    api = own_server.start("tenants.trainer.concurrent_runs = 1").client("trainer")
    blocker = api.fresh.start("exec sleep 60")
    with ThreadPoolExecutor(1) as threads:
        limits = {"compile_timeout": 0.001, "run_timeout": 3}
        reply = threads.submit(run_code, api, f"exec {sleeper}", language="bash", **limits)
        # The answer is due after 11 seconds. If the run has not even started by then, it is the same.
        time.sleep(10.3)
        api.cancel(blocker)
        assert reply.result().ok(504)["status"] == "SandboxError"
    sleeper.wait_for(0)
