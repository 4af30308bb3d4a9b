"""Many callers at once, and a neighbour at every limit."""

import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from endurance.sizes import RUNS, SEED
from support.client import Client, Sandbox
from support.command import ending, printed
from support.files import unique
from support.host import descriptors_of, status, wait_until
from support.server import one_user

pytestmark = one_user

MAX_SPARE_NETWORKS = 32
CLIENTS = 64


def one_run(api: Client, box: Sandbox, chance: random.Random) -> None:
    """Its result must hold its own word, and nothing else."""
    word, code = unique(), chance.randrange(100)
    runner = api.fresh if chance.random() < 0.3 else box
    match chance.choice(["shell", "input", "file", "stream", "background", "python"]):
        case "python" if runner is box:
            result = box.python(f"print('{word}'); {code} + 1")
            assert result["results"] == [{"text/plain": str(code + 1)}]
            code = 0
        case "input":
            result = runner.sh(f"read line; echo $line; exit {code}", stdin=f"{word}\n")
        case "file":
            result = runner.sh(f"cat own; exit {code}", files=[{"path": "own", "content": f"{word}\n"}])
        case "stream":
            with runner.stream(command=["sh", "-c", f"echo {word}; exit {code}"]) as events:
                *pieces, (_, result) = events
            assert "".join(data["text"] for name, data in pieces if name == "stdout") == f"{word}\n"
        case "background":
            result = api.wait(runner.start(f"echo {word}; exit {code}"))
        case _:
            result = runner.sh(f"echo $WORD; exit {code}", env={"WORD": word})
    assert (ending(result), result["stdout"], result["stderr"]) == (("exited", code), f"{word}\n", "")


def test_no_result_is_crossed_and_nothing_grows(own_server):
    server = own_server.start('server = { pool = 0, result_storage = "1M" }')
    tenants = [server.client() for _ in range(8)]
    callers = [(api := tenants[n % 8], api.sandbox(), random.Random(SEED * 100 + n)) for n in range(CLIENTS)]
    pid = server.process.pid

    def work(caller: tuple) -> None:
        for _ in range(-(-RUNS // (5 * CLIENTS))):
            one_run(*caller)

    def fifth() -> tuple[int, int, int]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(work, callers))
        time.sleep(0.2)
        now = status(pid)
        return int(now["RssAnon"].split()[0]) >> 10, descriptors_of(pid)[0], int(now["Threads"])

    began = time.monotonic()
    samples = [fifth() for _ in range(5)]
    print(f"FIGURES {RUNS} runs in {time.monotonic() - began:.0f} s; MiB, descriptors, threads: {samples}")
    (memory, descriptors, threads), last = samples[1], samples[-1]
    assert last[0] <= memory * 1.25 + 16
    # Threads wait a while for more work, so there are as many as the busiest moment needed.
    assert last[2] <= threads + 2 * CLIENTS
    wait_until(lambda: descriptors_of(pid)[0] <= descriptors, "its descriptors are closed")
    assert descriptors_of(pid)[1] <= (MAX_SPARE_NETWORKS + 2) * len(tenants) + CLIENTS
    assert server.command("audit", "verify").status == 0


# Each is harmless if its limit fails, and says how it must end.
HOGS = [
    ("while :; do :; done", lambda result: result["outcome"] == "timeout"),
    ("head -c 200M /dev/zero | tail | sleep 9", lambda result: result["outcome"] == "out_of_memory"),
    ("for n in $(seq 100); do sleep 9 & done", lambda result: "fork" in result["stderr"]),
    ("head -c 64M /dev/zero > big", lambda result: "No space left" in result["stderr"]),
    ("yes | head -c 50M", lambda result: result["truncated"]),
]


def test_a_tenant_at_every_limit_leaves_anothers_runs_correct(own_server):
    limits = 'cpus = 1, timeout = "60s", memory = "64M", pids = 32, disk = "16M", output = "1M"'
    server = own_server.start(f'profiles.small.limits = {{ {limits} }}\ntenants.greedy.profiles = ["small"]')
    greedy, modest, done = server.client("greedy"), server.client(), threading.Event()

    def latencies() -> str:
        taken = []
        for _ in range(max(40, RUNS // 200)):
            word, began = unique(), time.monotonic()
            assert printed(modest.fresh.sh(f"echo {word}")) == word
            taken.append(1000 * (time.monotonic() - began))
        return (
            f"median {statistics.median(taken):.1f} ms, p99 {statistics.quantiles(taken, n=100)[98]:.0f} ms"
        )

    def hog(script: str, was_held) -> None:
        limits = {"timeout": "2s"} if script.startswith("while") else {}
        held = [was_held(greedy.fresh.sh(script, limits=limits))]
        while not done.is_set():
            held.append(was_held(greedy.fresh.sh(script, limits=limits)))
        assert all(held), script

    alone = latencies()
    with ThreadPoolExecutor(len(HOGS)) as pool:
        hogs = [pool.submit(hog, *one) for one in HOGS]
        try:
            beside = latencies()
        finally:
            done.set()
    for one in hogs:
        one.result()
    print(f"FIGURES alone: {alone}; beside the hogs: {beside}")


def test_overload_is_told_when_to_come_back(own_server):
    api = own_server.start("tenants.busy.concurrent_runs = 2").client("busy")
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(lambda _: api.fresh.submit(command=["sleep", "0.5"]), range(2 * CLIENTS)))
    assert set(Counter(reply.status for reply in replies)) == {200, 429}
    for reply in replies:
        if reply.status == 429:
            reply.refusal("quota_exceeded")
            assert int(reply.headers["Retry-After"]) > 0
    printed(api.fresh.sh("true"))
