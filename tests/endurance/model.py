"""A tenant and an operator who act at random, with a model of the answer that each act must get."""

import os
import random
import signal
from contextlib import suppress
from dataclasses import dataclass, field

from support.client import Sandbox
from support.command import printed
from support.host import Sleeper, is_alive, status, wait_until
from support.server import Server

MAX_SANDBOXES = 4
COUNT = "count = globals().get('count', 0) + 1; print(count)"
CONFIG = """
gate = {{ ask = ["tee"], deny = ["rm"] }}
limits = {{ timeout = {timeout}, pids = {pids}, memory = "256M" }}
server = {{ memory_budget = "1G", shutdown_grace = "1ms" }}
profiles.steady.limits = {{ timeout = 60, pids = 100 }}
tenants.bystander.profiles = ["steady"]
tenants.actor = {{}}
"""


@dataclass
class Box:
    """What a persistent sandbox must hold."""

    id: str
    files: dict[str, str]
    # The value of the interpreter's variable.
    count: int = 0
    # Its next result must say that state was lost.
    lost: bool = False
    # Background runs that wait for a line of input.
    jobs: list[str] = field(default_factory=list)
    frozen_guest: int | None = None


@dataclass
class Question:
    """A run that waits for a person, and would add `word` to a file."""

    run: str
    approval: str
    box: Box
    word: str


class Model:
    def __init__(self, server: Server, seed: int) -> None:
        self.server = server
        self.chance = random.Random(seed)
        self.limits = {"timeout": 60, "pids": 1000}
        self.fewest_pids = 1000
        server.start(CONFIG.format(**self.limits))
        self.api = server.client("actor")
        self.approver = server.client("actor", "--role", "approve")
        self.boxes: list[Box] = []
        self.snapshots: dict[str, dict[str, str]] = {}
        self.questions: list[Question] = []
        # Each sandbox that is about to expire, with its background run if that started in time.
        self.doomed: dict[str, str | None] = {}
        # For each run that has ended: its outcome, or the code of its error.
        self.endings: dict[str, str] = {}

    def choose(self):
        """One of the acts that are possible now, with its arguments."""
        acts = [(self.run_batch, 2), (self.reload, 3), (self.restart, 1), (self.doom, 1), (self.recall, 2)]
        if len(self.boxes) < MAX_SANDBOXES:
            acts.append((self.create, 6))
        if any(not question.box.frozen_guest for question in self.questions):
            acts.append((self.decide, 4))
        choices = [((act,), weight) for act, weight in acts]
        if self.boxes:
            box = self.chance.choice(self.boxes)
            acts = [(self.thaw, 2), (self.delete, 1), (self.replace_frozen, 1)]
            if not box.frozen_guest:
                acts = [(self.write, 4), (self.check, 4), (self.count, 5), (self.start_job, 5), (self.ask, 5)]
                acts += [(self.stream, 2), (self.abandon_stream, 2), (self.snapshot, 2)]
                acts += [(self.freeze, 1.5), (self.delete, 1), (self.end_job, 4 * bool(box.jobs))]
            choices += [((act, box), weight) for act, weight in acts]
        calls, weights = zip(*choices, strict=True)
        return self.chance.choices(calls, weights)[0]

    def word(self) -> str:
        return f"w{self.chance.randrange(10**9)}"

    def live(self, box: Box) -> Sandbox:
        return self.api.attach(box.id)

    def saw(self, box: Box, result: dict) -> dict:
        assert result["state_lost"] == box.lost, result
        box.lost = False
        self.endings[result["id"]] = result["outcome"]
        return result

    def expect_ending(self, run: str, *allowed: str) -> None:
        answer = self.api.get(f"/v1/runs/{run}", wait="30s").json
        ending = answer["error"]["code"] if "error" in answer else answer["outcome"]
        assert ending in allowed, answer
        self.endings[run] = ending

    def expect_stopped(self, box: Box, *job_endings: str) -> None:
        for job in box.jobs:
            self.expect_ending(job, *job_endings)
        if guest := box.frozen_guest:
            wait_until(lambda: not is_alive(guest), "the frozen guest has gone")
        box.count, box.lost, box.jobs, box.frozen_guest = 0, True, [], None

    def expect_voided(self, questions: list[Question]) -> None:
        for question in questions:
            self.questions.remove(question)
            self.approver.post(f"/v1/approvals/{question.approval}/approve", {}).refusal("conflict")
            self.expect_ending(question.run, "denied")

    def create(self) -> None:
        snapshot = self.chance.choice([None, *self.snapshots])
        self.boxes.append(Box(self.api.sandbox(snapshot=snapshot).id, dict(self.snapshots.get(snapshot, {}))))

    def delete(self, box: Box) -> None:
        self.live(box).call("DELETE").ok(204)
        self.boxes.remove(box)
        self.expect_stopped(box, "cancelled")
        self.expect_voided([question for question in self.questions if question.box is box])
        self.live(box).submit(command=["true"]).refusal("not_found")

    def write(self, box: Box) -> None:
        name = f"file-{self.chance.randrange(3)}"
        box.files[name] = self.word()
        self.live(box).put(name, box.files[name].encode()).ok()

    def check(self, box: Box) -> None:
        live = self.live(box)
        found = {name: live.get(name).content.decode() for name in live.names()}
        assert found == box.files, found
        wait_until(
            lambda: {run["id"] for run in live.in_progress()} == set(box.jobs), "only its jobs are left"
        )

    def count(self, box: Box) -> None:
        box.count += 1
        assert printed(self.saw(box, self.live(box).python(COUNT))) == str(box.count)

    def start_job(self, box: Box) -> None:
        job = self.live(box).start("echo ready; read word && printf $word > job", open_stdin=True)
        wait_until(lambda: self.api.get(f"/v1/runs/{job}").ok()["stdout"], "the job has started")
        box.jobs.append(job)

    def end_job(self, box: Box) -> None:
        job = box.jobs.pop(self.chance.randrange(len(box.jobs)))
        if self.chance.random() < 0.3:
            assert self.saw(box, self.api.cancel(job))["outcome"] == "cancelled"
            return
        box.files["job"] = self.word()
        self.api.post(f"/v1/runs/{job}/stdin", f"{box.files['job']}\n".encode()).ok(204)
        assert printed(self.saw(box, self.api.wait(job))) == "ready"

    def stream(self, box: Box) -> None:
        word = self.word()
        with self.live(box).stream(command=["echo", word]) as events:
            *earlier, (_, result) = events
        assert "".join(data["text"] for name, data in earlier if name == "stdout") == f"{word}\n"
        assert printed(self.saw(box, result)) == word

    def abandon_stream(self, box: Box) -> None:
        with self.live(box).stream(command=["sh", "-c", "sleep 100; touch late"]) as events:
            run = next(events)[1]["id"]
        assert self.saw(box, self.api.wait(run))["outcome"] == "cancelled"

    def run_batch(self) -> None:
        words = [self.chance.choice([self.word(), None]) for _ in range(6)]
        runs = [{"command": ["echo", word] if word else ["rm", "x"]} for word in words]
        answers = self.api.batch_answers(runs, concurrency=self.chance.randint(1, 6))
        got = [answer.get("code") or printed(answer) for answer in answers]
        assert got == [word or "denied" for word in words]

    def ask(self, box: Box) -> None:
        word, background = self.word(), self.chance.random() < 0.5
        pending = self.live(box).submit(command=["tee", "-a", "approved"], stdin=word, background=background)
        self.questions.append(Question(pending.ok(202)["id"], pending.json["approval"]["id"], box, word))

    def decide(self) -> None:
        question = self.chance.choice([each for each in self.questions if not each.box.frozen_guest])
        self.questions.remove(question)
        decision, box = self.chance.choice(["approve", "approve", "deny", "withdraw"]), question.box
        if decision == "withdraw":
            self.api.post(f"/v1/runs/{question.run}/cancel").refusal("denied")
        else:
            self.approver.post(f"/v1/approvals/{question.approval}/{decision}", {}).ok()
        if decision == "approve":
            box.files["approved"] = box.files.get("approved", "") + question.word
            assert printed(self.saw(box, self.api.wait(question.run))) == question.word
        else:
            self.expect_ending(question.run, "denied")

    def snapshot(self, box: Box) -> None:
        if len(self.snapshots) == 3:
            oldest = next(iter(self.snapshots))
            self.api.delete(f"/v1/snapshots/{oldest}").ok(204)
            del self.snapshots[oldest]
        self.snapshots[self.live(box).snapshot()["id"]] = dict(box.files)

    def freeze(self, box: Box) -> None:
        sleeper = Sleeper()
        marker = self.live(box).start(f"exec {sleeper}")
        (guest,) = sleeper.wait_for(1)
        while status(guest)["NSpid"].split()[-1] != "1":
            guest = int(status(guest)["PPid"])
        self.saw(box, self.api.cancel(marker))
        os.kill(guest, signal.SIGSTOP)
        box.frozen_guest = guest

    def thaw(self, box: Box) -> None:
        os.kill(box.frozen_guest, signal.SIGCONT)
        box.frozen_guest = None

    def replace_frozen(self, box: Box) -> None:
        self.live(box).names()
        self.expect_stopped(box, "sandbox_lost")

    def reload(self) -> None:
        change = self.chance.choice(["nothing", "mistake", "timeout", "more pids", "fewer pids"])
        if change == "mistake":
            self.server.reload("limits.pids = 'many'").refusal("invalid_request")
            self.server.configure(CONFIG.format(**self.limits))
            return
        if change == "timeout":
            self.limits["timeout"] += 1
        elif change == "more pids":
            self.limits["pids"] += 1
        elif change == "fewer pids":
            # No sandbox has ever had so few.
            self.fewest_pids -= 1
            self.limits["pids"] = self.fewest_pids
        self.server.reload(CONFIG.format(**self.limits)).ok(204)
        if change != "nothing":
            self.expect_voided(list(self.questions))
        if change == "fewer pids":
            for box in self.boxes:
                self.expect_stopped(box, "sandbox_lost")

    def restart(self) -> None:
        number = self.chance.choice([signal.SIGTERM, signal.SIGKILL])
        self.server.restart(number=number)
        self.api, self.approver = self.server.again(self.api), self.server.again(self.approver)
        for box in self.boxes:
            if box.frozen_guest and number == signal.SIGKILL:
                # Only a guest that is running can notice that its server has died.
                with suppress(ProcessLookupError):
                    os.kill(box.frozen_guest, signal.SIGCONT)
            self.expect_stopped(box, "cancelled" if number == signal.SIGTERM else "sandbox_lost")

    def doom(self) -> None:
        live = self.api.sandbox(ttl="700ms")
        reply = live.submit(command=["sleep", "100"], background=True)
        self.doomed[live.id] = reply.json.get("id")
        if reply.status != 202:
            reply.refusal("not_found")

    def recall(self) -> None:
        """What has ended stays as it ended."""
        for run in list(self.endings)[-5:]:
            self.expect_ending(run, self.endings[run])
        for sandbox, job in self.doomed.items():
            wait_until(
                lambda sandbox=sandbox: self.api.attach(sandbox).call("GET").status == 404, "it expires"
            )
            if job:
                # A reload or a crash may have come before the expiry, and so may the queue.
                self.expect_ending(job, "cancelled", "sandbox_lost", "not_found")
        self.doomed.clear()
        assert set(self.api.sandbox_ids()) == {box.id for box in self.boxes}
        pending = self.approver.get("/v1/approvals").ok()["approvals"]
        assert [each["id"] for each in pending] == [question.approval for question in self.questions]
        assert {each["id"] for each in self.api.get("/v1/snapshots").ok()["snapshots"]} == set(self.snapshots)

    def finish(self) -> None:
        self.recall()
        for box in list(self.boxes):
            if not box.frozen_guest:
                self.check(box)
            self.delete(box)
