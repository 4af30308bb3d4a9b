"""Messages, command rules and approvals."""

import asyncio

import pytest

import shutfast
from shutfast import AsyncSandbox, DeniedError, InvalidRequestError, Sandbox
from support.host import wait_until

MESSAGE = (
    "First:\n```bash\necho 42 > n\n```\nThen:\n~~~Python\nprint(open('n').read())\n~~~\n```json\n{}\n```"
)
ASK = {"ask": ["touch"]}
TOUCH = ["sh", "-c", "touch ran; echo done"]


def ran(box):
    return [entry.name for entry in box.list_files()] == ["ran"]


def test_a_message_runs_only_from_a_listed_source(either):
    gate = {"sources": ["coder"]}
    result = shutfast.run(message=MESSAGE, source="coder", gate=gate)
    assert result.stdout.strip() == "42"
    assert [block["language"] for block in result.blocks] == ["bash", "python"]
    assert [block["tag"] for block in result.skipped] == ["json"]
    with pytest.raises(DeniedError, match="peer"):
        shutfast.run(message=MESSAGE, source="peer", gate=gate)


@pytest.mark.parametrize("gate", [None, {"deny": ["rm"]}, {"sources": []}])
def test_with_no_sources_no_message_runs(gate):
    with pytest.raises(DeniedError, match="coder"):
        shutfast.run(message=MESSAGE, source="coder", gate=gate)


def test_sources_are_refused_where_they_would_filter_nothing():
    gate = {"sources": ["coder"]}
    for work in {"code": "1"}, {"code": "1", "source": "peer"}, {"command": ["true"], "source": "coder"}:
        with pytest.raises(InvalidRequestError, match="only messages"):
            shutfast.run(**work, gate=gate)
    with Sandbox(gate=gate) as box:
        with pytest.raises(InvalidRequestError, match="only messages"):
            box.run(command=TOUCH, source="peer")
        assert not ran(box)
        assert box.run(command=TOUCH).ok


def test_a_gate_cannot_admit_a_source_that_the_server_does_not(shared):
    gate = {"sources": ["coder", "stranger"]}
    assert shutfast.run(message=MESSAGE, source="coder", gate=gate).ok
    with pytest.raises(DeniedError, match="stranger"):
        shutfast.run(message=MESSAGE, source="stranger", gate=gate)


def test_a_command_rule_holds(either):
    with Sandbox(gate={"deny": ("rm -r",)}) as box:
        assert box.run('echo "rm -rf x"', language="bash").ok
        with pytest.raises(DeniedError, match="rm -r"):
            box.run("touch ran; /bin/rm -fR x", language="bash")
        assert not ran(box)


def test_an_approved_run_runs_and_the_approver_saw_it():
    seen, pieces = [], []
    with Sandbox(gate=ASK, approve=lambda approval: seen.append(approval) is None) as box:
        assert box.run(command=TOUCH, source="coder", on_stdout=pieces.append).stdout == "done\n"
        assert ran(box)
    [approval] = seen
    assert (approval.request["command"], approval.source, pieces) == (TOUCH, "coder", ["done\n"])
    assert approval.reason == "the request's own gate objects"


def explode(_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("approve", "error"),
    [
        (lambda _: False, DeniedError),
        (None, DeniedError),
        (lambda _: "no", InvalidRequestError),
        (explode, ZeroDivisionError),
    ],
)
def test_anything_but_a_yes_runs_nothing(approve, error):
    with Sandbox(gate=ASK, approve=approve) as box:
        with pytest.raises(error):
            box.run(command=TOUCH)
        assert not ran(box)
        assert box.run(command=["true"]).ok


def pending(approver):
    def listed():
        return [
            each for each in approver.get("/v1/approvals").ok()["approvals"] if each["status"] == "pending"
        ]

    wait_until(listed, "a run waits for approval")
    [approval] = listed()
    return f"/v1/approvals/{approval['id']}"


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_on_a_shared_server_a_run_waits_for_a_person(shared, meanwhile, decision, caplog):
    approver = shared.client("acme", "--role", "approve")
    with Sandbox(gate=ASK) as box:
        waiting = meanwhile(box.run, command=TOUCH)
        route = pending(approver)
        assert not ran(box)
        approver.post(f"{route}/{decision}").ok()
        assert isinstance(waiting.exception(), DeniedError) == (decision == "deny")
        assert ran(box) == (decision == "approve")
    assert route.rpartition("/")[2] in caplog.text


def test_a_run_token_cannot_approve_its_own_run(shared, monkeypatch):
    asking = {"command": TOUCH, "gate": ASK, "approve": lambda _: True}
    with pytest.raises(InvalidRequestError, match="SHUTFAST_APPROVER_TOKEN"):
        shutfast.run(**asking)
    with pytest.raises(DeniedError):
        shutfast.run(**asking, approver_token=shared.client("acme").token)
    monkeypatch.setenv("SHUTFAST_APPROVER_TOKEN", shared.client("acme", "--role", "approve").token)
    assert shutfast.run(**asking).ok


def test_cancelling_a_wait_withdraws_the_run(shared, caplog):
    approver = shared.client("acme", "--role", "approve")

    async def main():
        async with AsyncSandbox(gate=ASK) as box:
            waiting = asyncio.create_task(box.run(command=TOUCH))
            route = await asyncio.to_thread(pending, approver)
            await asyncio.to_thread(wait_until, lambda: "waiting for" in caplog.text, "the client waits")
            waiting.cancel()
            await asyncio.wait([waiting])
            approver.post(f"{route}/approve").refusal("conflict")
            assert await box.list_files() == []

    asyncio.run(main())


@pytest.mark.parametrize("verdict", [True, False])
def test_an_approver_may_be_async(verdict):
    async def main():
        loop = asyncio.get_running_loop()

        async def approve(_):
            return verdict and asyncio.get_running_loop() is loop

        async with AsyncSandbox(gate=ASK, approve=approve) as box:
            [ending] = await asyncio.gather(box.run(command=TOUCH), return_exceptions=True)
            assert isinstance(ending, DeniedError) != verdict
            assert bool(await box.list_files()) == verdict

    asyncio.run(main())


def test_printing_an_approval_shows_no_variable():
    seen = []
    shutfast.run(
        "1", env={"KEY": "hunter2"}, gate={"default": "ask"}, approve=lambda each: not seen.append(each)
    )
    assert ("hunter2" in repr(seen), seen[0].request["env"]) == (False, {"KEY": "hunter2"})
