"""Features mixed at random, against a model of the right answers, while another tenant is served."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from endurance.model import Model
from endurance.sizes import SEED, STEPS
from server.test_monitoring import total
from support.command import printed
from support.files import unique
from support.host import wait_until


class Bystander:
    def __init__(self, server):
        self.server = server
        self.api = server.client("bystander")
        self.sandbox = self.api.sandbox().id
        # It is held for each round, and while the server restarts.
        self.turn = threading.Lock()
        self.stopped = threading.Event()
        self.rounds = 0

    def work(self):
        while not self.stopped.wait(0.03):
            with self.turn:
                api, word = self.server.again(self.api), unique()
                box = api.attach(self.sandbox)
                box.put("word", word.encode()).ok()
                assert printed(box.sh("cat word")) == printed(api.fresh.sh(f"echo {word}")) == word
                api.get("/readyz").ok()
                self.rounds += 1


def test_features_mixed_at_random_give_the_models_answers(own_server):
    model = Model(own_server, SEED)
    bystander = Bystander(own_server)
    done = Counter()
    with ThreadPoolExecutor(1) as threads:
        served = threads.submit(bystander.work)
        try:
            for step in range(STEPS):
                act, *arguments = model.choose()
                done[act.__name__] += 1
                try:
                    with bystander.turn if act == model.restart else nullcontext():
                        act(*arguments)
                except BaseException as error:
                    raise AssertionError(f"seed {SEED}, step {step}: {act.__name__}{arguments}") from error
                assert not served.done(), served.result()
            model.finish()
        finally:
            bystander.stopped.set()
        served.result()
    assert bystander.rounds > 0
    print(f"{STEPS} steps beside {bystander.rounds} rounds of the bystander: {dict(done)}")

    wait_until(lambda: total(own_server, "shutfast_runs_in_progress") == 0, "no run is left")
    wait_until(lambda: total(own_server, "shutfast_memory_charged_bytes") < 32 << 20, "no charge is left")
    assert own_server.stop() == 0
    assert own_server.command("audit", "verify").output
    started = Counter(entry["run"] for entry in own_server.details("run_started"))
    ended = Counter(
        entry["run"] for event in ("run_finished", "run_failed") for entry in own_server.details(event)
    )
    assert started == ended
    assert set(started.values()) == {1}
