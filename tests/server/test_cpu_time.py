"""A run's two clocks: when they start, what each counts, and what a timeout says of its cause."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support.command import ending, notes, printed
from support.server import one_user

SPIN = """
import time
def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
"""
CPU = min(os.sched_getaffinity(0))
PIN = f"import os; os.sched_setaffinity(0, [{CPU}])\n"
LIMIT = {"cpu_time": "400ms"}


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_each_cell_has_its_own_cpu_time_and_keeps_its_variables(own_server, backend):
    box = own_server.start(f'backend = "{backend}"').client().sandbox(limits=LIMIT)
    box.python(SPIN)
    for _ in range(3):
        assert ending(box.python("spin(0.2)")) == ("exited", 0)
    result = box.python("kept = 42; spin(30)")
    assert (result["outcome"], result["timeout_cause"]) == ("timeout", "cpu_time")
    assert printed(box.python("print(kept)")) == "42"


def test_a_run_is_not_charged_for_its_sandboxs_other_work(api, box):
    box.put("spin.py", SPIN.encode()).ok()
    script = "until [ -e go ]; do sleep 0.02; done; exec python3 -c 'import spin; spin.spin(0.6)'"
    box.python(f"import subprocess; earlier = subprocess.Popen(['sh', '-c', {script!r}])")
    background = box.start(script)
    waits = "open('go', 'w').close(); print(earlier.wait())"
    assert printed(box.python(waits, limits=LIMIT)) == "0"
    assert ending(api.wait(background)) == ("exited", 0)


@one_user
def test_the_blocks_of_a_message_share_its_cpu_time(own_server):
    api = own_server.start('gate.sources = ["*"]').client()
    message = f"```python\n{SPIN}\nspin(0.15)\n```\n" * 5
    result = api.fresh.run(message=message, source="model", limits=LIMIT)
    assert result["timeout_cause"] == "cpu_time"
    assert len(result["blocks"]) <= 3


@one_user
def test_a_request_can_only_lower_cpu_time(own_server):
    api = own_server.start('limits.cpu_time = "2s"').client()
    assert api.get("/v1/runtime").ok()["enforcement"]["cpu_time"]["enforced"]
    for runner in api.fresh, api.sandbox():
        for asked in "3s", "none":
            reply = runner.submit(command=["true"], limits={"cpu_time": asked})
            assert "above the 2s that is allowed" in reply.refusal("invalid_request")
        assert "of 50ms" in notes(runner.python(SPIN + "spin(30)", limits={"cpu_time": "50ms"}))


@one_user
def test_the_host_back_end_refuses_cpu_time(own_server):
    api = own_server.start('backend = "host"\ngate.default = "allow"', "--unsafe-host").client()
    assert "cannot hold `cpu_time`" in api.fresh.submit(command=["true"], limits=LIMIT).refusal(
        "invalid_request"
    )
    assert "cpu_time" not in api.fresh.sh("true")["enforcement"]


@one_user
def test_a_cells_clocks_start_when_its_interpreter_has(box):
    box.put(
        "slow/sitecustomize.py", (SPIN + "spin(0.5); time.sleep(2); open('slept', 'w').close()").encode()
    ).ok()
    site = box.python("import site; print(site.getusersitepackages())", stateful=False)
    box.sh(f"mkdir -p {printed(site)} && cp slow/sitecustomize.py {printed(site)}/usercustomize.py")
    result = box.python("import os; print(os.path.exists('slept'))", limits={"timeout": "2s", **LIMIT})
    assert printed(result) == "True"
    assert result["duration_ms"] < 2000
    assert box.python("import time; time.sleep(30)", limits={"timeout": "200ms"})["outcome"] == "timeout"


def test_a_timeout_says_when_other_work_starved_the_run(box):
    box.python(PIN + SPIN)
    with ExitStack() as stack:
        for _ in range(6):
            words = [sys.executable, "-c", PIN + SPIN + "print(flush=True); spin(10)"]
            rival = stack.enter_context(
                subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True)
            )
            stack.callback(rival.kill)
            rival.stdout.readline()
        starved = box.python("spin(30)", limits={"timeout": "1s"})
        asleep = box.python("time.sleep(30)", limits={"timeout": "1s"})
    assert (starved["timeout_cause"], asleep["timeout_cause"]) == ("starved", "wall_clock")
    assert "starved of CPU" in notes(starved)
    assert "starved" not in notes(asleep)


@pytest.mark.parametrize("cause", ["processes", "cpus"])
def test_a_run_that_holds_itself_back_is_not_called_starved(api, cause):
    cpus, source, limits = 1, PIN + SPIN + "os.fork(); os.fork(); os.fork(); spin(10)", {}
    if cause == "cpus":
        has_quota = api.fresh.submit(command=["true"], limits={"cpus": 0.25}).status == 200
        cpus = 0.25 if has_quota else 1
        source, limits = source.replace(PIN, "import os\n"), {"cpus": cpus}
    result = api.fresh.python(source, limits={"timeout": "1500ms", **limits})
    # On a busy host it may truly be starved, and then it has had far less than its limits allow.
    had_its_fill = result["usage"]["cpu_ms"] > 0.85 * 1500 * cpus
    assert result["timeout_cause"] in (["wall_clock"] if had_its_fill else ["wall_clock", "starved"])
