"""SIGKILL at random moments, under load. Whatever the server acknowledged is there after the next start."""

import http.client
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from endurance.sizes import CRASHES, SEED
from gate.desk import GATE, Desk
from support.client import Sandbox
from support.command import printed
from support.files import unique
from support.host import Sleeper, cgroups_of, descendants, is_alive, wait_until


@dataclass
class Round:
    """Work that goes on until the server dies, and what it was told meanwhile."""

    desk: Desk
    box: Sandbox
    sleeper: Sleeper
    results: list[dict] = field(default_factory=list)
    # For each path: the last content that was acknowledged, then any that was sent after it.
    files: dict[str, list[bytes]] = field(default_factory=dict)
    snapshots: list[str] = field(default_factory=list)
    # For each approval: its run, and the word that it leaves in the log.
    asked: dict[str, tuple[str, str]] = field(default_factory=dict)
    approved: set[str] = field(default_factory=set)

    def run_fresh(self, _: random.Random) -> None:
        self.results.append(self.desk.api.fresh.sh(f"echo {unique()}"))

    def run_persistent(self, _: random.Random) -> None:
        self.results.append(self.box.sh(f"echo {unique()}"))

    def write(self, chance: random.Random) -> None:
        path, content = f"file-{chance.randrange(4)}", chance.randbytes(chance.choice([10, 300_000]))
        self.files.get(path, []).append(content)
        self.box.put(path, content).ok()
        self.files[path] = [content]

    def come_and_go(self, _: random.Random) -> None:
        box = self.desk.api.sandbox()
        box.put("file", b"kept").ok()
        box.start(f"setsid {self.sleeper} & {self.sleeper}")
        self.snapshots.append(box.snapshot()["id"])
        box.call("DELETE").ok(204)
        time.sleep(0.05)

    def approve(self, _: random.Random) -> None:
        word = unique()
        run, approval = self.desk.ask(code=f"echo {word} | tee -a {self.desk.folder}/log")
        self.asked[approval] = run, word
        self.desk.decide(approval).ok()
        self.approved.add(approval)

    def work_until_killed(self, chance: random.Random) -> None:
        def repeat(job, seed: float) -> None:
            own = random.Random(seed)
            with suppress(ConnectionError, http.client.HTTPException):
                while True:
                    job(own)

        jobs = self.run_fresh, self.run_persistent, self.write, self.come_and_go, self.approve
        with ThreadPoolExecutor(len(jobs)) as pool:
            workers = [pool.submit(repeat, job, chance.random()) for job in jobs]
            time.sleep(chance.uniform(0.02, 0.6))
            tree = descendants(self.desk.server.process.pid)
            self.desk.server.stop(signal.SIGKILL)
        for worker in workers:
            worker.result()
        wait_until(
            lambda: not any(map(is_alive, tree)) and not self.sleeper.pids(), "every workload has ended"
        )

    def check_and_clear(self) -> None:
        desk, api = self.desk, self.desk.api
        for result in self.results:
            printed(result)
            assert api.get(f"/v1/runs/{result['id']}").ok() == result
        box = api.attach(self.box.id)
        for path, contents in self.files.items():
            assert box.get(path).content in contents
        assert set(box.names()) <= {f"file-{number}" for number in range(4)}
        for snapshot in self.snapshots[-1:]:
            assert api.sandbox(snapshot=snapshot).get("file").content == b"kept"
        snapshots = {snapshot["id"] for snapshot in api.get("/v1/snapshots").ok()["snapshots"]}
        assert set(self.snapshots) <= snapshots
        for approval in self.asked:
            assert desk.status(approval) in (
                {"approved"} if approval in self.approved else {"approved", "pending"}
            )
        for approval in desk.pending():
            desk.decide(approval).ok()
        for run, word in self.asked.values():
            reply = api.get(f"/v1/runs/{run}", wait="30s")
            if reply.status == 200:
                assert printed(reply.json) == word
            else:
                reply.refusal("sandbox_lost")
        for snapshot in snapshots:
            api.delete(f"/v1/snapshots/{snapshot}").ok(204)
        for other in set(api.sandbox_ids()) - {box.id}:
            api.attach(other).call("DELETE").ok(204)


def test_nothing_acknowledged_is_lost_in_a_crash(own_server, sleeper):
    desk = Desk(own_server, GATE + "[tenants.roomy]\nsnapshots = 1000\n")
    desk.api, desk.approver = own_server.client("roomy"), own_server.client("roomy", "--role", "approve")
    server, box, chance = own_server, desk.api.sandbox().id, random.Random(SEED)
    rounds = []
    while len(rounds) < CRASHES or not any(past.approved and past.results and past.files for past in rounds):
        assert len(rounds) < CRASHES + 50, "no round lasted long enough to do any work"
        rounds.append(current := Round(desk, desk.api.attach(box), sleeper))
        crashed, head = server.process.pid, server.command("audit", "head").output.strip()
        current.work_until_killed(chance)
        server.start()
        desk.reconnect()
        current.check_and_clear()
        assert server.command("audit", "verify", "--head", head).status == 0
        wait_until(lambda pid=crashed: not cgroups_of(pid), "the old server's cgroups have gone")
        assert str(server.state) not in Path("/proc/self/mountinfo").read_text()

    wait_until(lambda: not desk.api.fresh.in_progress(), "every approved run has ended")
    server.restart()
    assert max(Counter((desk.folder / "log").read_text().split()).values()) == 1
    wait_until(lambda: not server.holds("file"), "the layers of deleted sandboxes are collected")
    events = Counter(
        (entry["event"], entry["details"].get("run")) for entry in server.audit() if entry["details"]
    )
    for past in rounds:
        for result in past.results:
            assert (events["run_started", result["id"]], events["run_finished", result["id"]]) == (1, 1)
        for run, _ in past.asked.values():
            assert (events["approval_requested", run], events["approval_approved", run]) == (1, 1)
    for run in [run for event, run in events if event == "run_started"]:
        assert events["run_started", run] == events["run_finished", run] + events["run_failed", run] == 1
    results, approvals = sum(len(past.results) for past in rounds), sum(len(past.asked) for past in rounds)
    print(f"FIGURES {len(rounds)} crashes, {results} results, {approvals} approvals")
