"""The E2B back end of the OpenAI Agents SDK, with a scripted model."""

from pathlib import Path

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call


async def test_an_agent_runs_commands_and_comes_back_to_its_paused_sandbox(e2b_api):
    client = E2BSandboxClient()
    manifest = Manifest(entries={"numbers.txt": File(content=b"19\n23\n")})
    options = E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True)
    command = "awk '{ sum += $1 } END { print \"sum is\", sum }' numbers.txt | tee answer.txt"
    model = ScriptedModel(
        [[function_call("exec_command", {"cmd": command}, call_id="one")], [assistant_message("done")]]
    )
    agent = SandboxAgent(name="adder", model=model, capabilities=[Shell()])
    async with await client.create(manifest=manifest, options=options) as session:
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        assert (await Runner.run(agent, "Add the numbers.", run_config=config)).final_output == "done"
    assert "sum is 42" in model.last_call.input[-1]["output"]
    assert [it["state"] for it in e2b_api.call("GET", "/v2/sandboxes").ok()] == ["paused"]

    async with await client.resume(session.state) as resumed:
        assert (await resumed.read(Path("answer.txt"))).read() == b"sum is 42\n"
    assert len(e2b_api.client.sandbox_ids()) == 1
