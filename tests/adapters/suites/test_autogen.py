"""AutoGen's own teams, agents and tools, on shutfast."""

import asyncio
import json
import threading

import pytest
from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock, CodeExecutor
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from autogen_ext.models.replay import ReplayChatCompletionClient
from autogen_ext.tools.code_execution import PythonCodeExecutionTool

from shutfast import InvalidRequestError, ServerUnavailableError, UnauthorizedError
from shutfast.autogen import GatedExecutorAgent, ShutfastExecutor
from support import REPOSITORY
from support.syscalls import without_any_back_end


def fenced(code, tag="sh"):
    return f"Please run:\n```{tag}\n{code}\n```"


def execute(executor, *blocks, token=None):
    blocks = [CodeBlock(code, language) for language, code in blocks]
    return asyncio.run(executor.execute_code_blocks(blocks, token or CancellationToken()))


def tell(agent, *messages):
    messages = [TextMessage(source=source, content=content) for source, content in messages]
    return asyncio.run(agent.on_messages(messages, CancellationToken())).chat_message.content


def chat_with(executor):
    members = [
        AssistantAgent(name, ReplayChatCompletionClient([fenced(f"touch {name}-ran; echo {name} was here")]))
        for name in ("peer", "coder")
    ]
    return RoundRobinGroupChat([*members, executor], max_turns=3)


def last_word(team):
    return asyncio.run(team.run(task="Go.")).messages[-1].content


def reloaded(component, kind):
    return kind.load_component(json.loads(component.dump_component().model_dump_json()))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_autogens_own_executor_runs_any_members_block_on_the_host(workspace):
    last_word(chat_with(CodeExecutorAgent("executor", LocalCommandLineCodeExecutor(work_dir=workspace))))
    assert names(workspace) == ["coder-ran", "peer-ran"]


@pytest.mark.parametrize("saved", [False, True], ids=["new", "reloaded"])
def test_an_unlisted_members_block_does_not_run(workspace, saved):
    team = chat_with(GatedExecutorAgent("executor", ShutfastExecutor(work_dir=workspace), sources=["coder"]))
    said = last_word(reloaded(team, Team) if saved else team)
    assert names(workspace) == ["coder-ran"]
    assert "coder was here" in said
    assert "`peer` is not listed" in said


def test_a_download_limit_bounds_a_blocks_output():
    executor = ShutfastExecutor(download_limit=3)
    assert execute(executor, ("sh", "echo 12")).output == "12\n"
    over = execute(executor, ("sh", "echo 123"))
    assert (over.exit_code, "download_limit" in over.output) == (1, True)


def test_a_huge_message_does_not_silence_the_others():
    huge = fenced("#" * (65 << 20))
    agent = GatedExecutorAgent(sources=["coder", "wordy"])
    said = tell(agent, ("peer", huge), ("wordy", huge), ("coder", fenced("echo ran")))
    assert "`peer` is not listed in `sources=`" in said
    assert ("wordy has no result" in said, said.endswith("\nran\n")) == (True, True)


def test_a_saved_gate_also_holds_against_a_wider_server(shared):
    assert "peer was here" in last_word(chat_with(GatedExecutorAgent(sources=["coder", "peer"])))
    said = last_word(reloaded(chat_with(GatedExecutorAgent(sources=["coder"])), Team))
    assert ("coder was here" in said, "peer was here" in said) == (True, False)
    assert shared.details("run_started")[-1]["source"] == "coder"


@pytest.mark.parametrize(
    ("agents", "executors", "runs"),
    [([], None, False), (["coder"], ["peer"], False), (["peer"], ["*"], False), (["*"], ["coder"], True)],
)
def test_a_sender_must_be_in_every_list(agents, executors, runs):
    executor = ShutfastExecutor(gate=None if executors is None else {"sources": executors})
    said = tell(GatedExecutorAgent("executor", executor, sources=agents), ("coder", fenced("echo ran")))
    assert (said == "ran\n") == runs


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sources_are_refused_under_an_agent_that_names_no_sender():
    executor = reloaded(ShutfastExecutor(gate={"sources": ["coder"]}), CodeExecutor)
    with pytest.raises(InvalidRequestError, match="use GatedExecutorAgent"):
        tell(CodeExecutorAgent("executor", executor), ("peer", fenced("echo ran")))
    agent = reloaded(GatedExecutorAgent("executor", executor, sources=["*"]), ChatAgent)
    assert tell(agent, ("coder", fenced("echo ran"))) == "ran\n"


def test_a_reloaded_executor_keeps_its_policy_and_gate(scratch):
    granted, other = scratch.canary("granted/canary"), scratch.canary()
    executor = ShutfastExecutor(read=[granted.path], timeout=50, gate={"deny": ["rm -r"]})
    loaded = reloaded(executor, CodeExecutor)
    assert loaded.dump_component() == executor.dump_component()
    assert execute(loaded, ("sh", f"cat {granted.path}")).output == granted.secret
    assert execute(loaded, ("sh", f"cat {other.path}")).exit_code == 1
    brief = reloaded(ShutfastExecutor(timeout=1), CodeExecutor)
    assert execute(brief, ("sh", "sleep 9")).exit_code == 124
    assert "the gate denied" in execute(loaded, ("sh", "rm -rf x")).output


def test_a_dump_holds_no_token(shared):
    token, approver = shared.client("acme").token, shared.client("acme", "--role", "approve").token
    executor = ShutfastExecutor(url=shared.url, token=token, approver_token=approver, approve=bool)
    agent = GatedExecutorAgent("executor", executor, sources=["coder"])
    dump = agent.dump_component().model_dump_json()
    assert (shared.url in dump, token in dump, approver in dump) == (True, False, False)
    assert tell(reloaded(agent, ChatAgent), ("coder", fenced("echo ran"))) == "ran\n"


def test_a_dump_holds_no_variables_value_and_a_load_does_not_guess_it(monkeypatch):
    agent = GatedExecutorAgent("executor", ShutfastExecutor(env={"KEY": "hunter2"}), sources=["coder"])
    show = ("coder", fenced("echo $KEY"))
    assert tell(agent, show) == "hunter2\n"
    assert "hunter2" not in chat_with(agent).dump_component().model_dump_json()
    monkeypatch.setenv("KEY", "the loading process's own")
    with pytest.raises(InvalidRequestError, match="set SHUTFAST_ENV_KEY"):
        reloaded(agent, ChatAgent)
    dump = agent.dump_component().model_dump()
    dump["config"]["code_executor"]["config"]["env"] = {"KEY": "written in"}
    assert tell(ChatAgent.load_component(dump), show) == "written in\n"
    monkeypatch.setenv("SHUTFAST_ENV_KEY", "given")
    assert tell(reloaded(agent, ChatAgent), show) == "given\n"


@pytest.mark.parametrize(
    "options",
    [
        {"url": "https://me:hunter2@localhost"},
        {"pip_index": "https://me:hunter2@localhost/simple"},
        {"npm_registry": "https://localhost/npm?token=hunter2"},
        {"allow_hosts": ["me:hunter2@localhost"]},
        {"secrets": {"KEY": {"host": "localhost", "value": "hunter2"}}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_password_in_an_option_is_refused_before_it_can_be_dumped(options):
    with pytest.raises(InvalidRequestError) as caught:
        ShutfastExecutor(**options)
    assert "hunter2" not in repr(caught.value)
    assert "@scope" in str(ShutfastExecutor(npm_registry="https://localhost/@scope").dump_component())


def test_an_executor_that_had_a_token_does_not_load_as_a_private_one(shared, monkeypatch):
    dump = ShutfastExecutor(token=shared.client("acme").token).dump_component()
    monkeypatch.delenv("SHUTFAST_URL")
    assert execute(CodeExecutor.load_component(dump), ("sh", "true")).exit_code == 0
    monkeypatch.delenv("SHUTFAST_TOKEN")
    with pytest.raises(UnauthorizedError):
        execute(CodeExecutor.load_component(dump), ("sh", "true"))


def test_a_work_dir_that_the_caller_imports_from_is_refused(workspace, monkeypatch):
    monkeypatch.syspath_prepend(workspace)
    with pytest.raises(InvalidRequestError, match="imports from it"):
        execute(ShutfastExecutor(work_dir=workspace), ("sh", "true"))
    assert execute(ShutfastExecutor(work_dir=workspace / "coding"), ("sh", "true")).exit_code == 0


def test_a_filename_may_use_either_name_of_the_workspace(workspace):
    executor = ShutfastExecutor(work_dir=workspace)
    reported = execute(executor, ("sh", "true")).enforcement["workspace"]
    for top, name in ("/workspace", "a.sh"), (reported, "b.sh"):
        assert execute(executor, ("sh", f"# filename: {top}/{name}\ntrue")).code_file == name
    assert names(workspace) == ["a.sh", "b.sh"]


def test_a_reloaded_agent_that_must_ask_and_cannot_runs_nothing():
    executor = ShutfastExecutor(gate={"default": "ask"}, approve=lambda approval: approval.source == "coder")
    agent = GatedExecutorAgent("executor", executor, sources=["coder"])
    assert tell(agent, ("coder", fenced("echo ran"))) == "ran\n"
    assert "nobody to ask" in tell(reloaded(agent, ChatAgent), ("coder", fenced("echo ran")))


def test_a_misspelt_key_in_a_dump_is_refused():
    dump = ShutfastExecutor(gate={"deny": ["rm"]}).dump_component().model_dump()
    dump["config"]["gates"] = dump["config"].pop("gate")
    with pytest.raises(InvalidRequestError, match="did you mean `gate`"):
        CodeExecutor.load_component(dump)


@pytest.mark.parametrize(
    "message",
    [
        "``` python \r\nprint(42)\r\n```",
        "```bash\necho 42\n```",
        "~~~Py\nprint(42)\n~~~",
        "1. Run\n   ```python\n   print(len('```') * 14)\n   ```",
    ],
)
def test_a_fence_that_autogen_would_miss_runs(message):
    assert tell(GatedExecutorAgent(sources=["coder"]), ("coder", message)) == "42\n"


def test_the_agent_says_what_became_of_each_message():
    agent = GatedExecutorAgent(sources=["coder"])
    assert "no code to run" in tell(agent, ("coder", "Just talk."))
    assert "printed nothing" in tell(agent, ("coder", fenced("true")))
    assert "nothing ran" in tell(agent, ("coder", "```sh\necho half"))
    failed = tell(agent, ("coder", fenced("echo first; exit 3")), ("coder", fenced("echo second")))
    assert ("exit code 3.\nfirst" in failed, "second" in failed) == (True, False)


def test_the_agent_takes_only_a_gated_executor_and_a_list_of_names():
    with pytest.raises(InvalidRequestError, match="give a ShutfastExecutor"):
        GatedExecutorAgent("executor", object(), sources=["coder"])
    for sources in "coder", None, [GatedExecutorAgent(sources=[])]:
        with pytest.raises(InvalidRequestError, match="sources"):
            GatedExecutorAgent(sources=sources)


def test_blocks_are_new_processes_in_one_folder_and_stop_at_a_failure(either):
    result = execute(
        ShutfastExecutor(),
        ("Python", "# filename: lib/tool.py\nx = 6; print('saved')"),
        ("py", "import lib.tool; y = 1; print(lib.tool.x * 7)"),
        ("python", "print(y)"),
        ("sh", "echo unreached"),
    )
    assert (result.exit_code, result.code_file, result.enforcement["isolation"]) == (1, "lib/tool.py", "full")
    assert result.output.startswith("saved\nsaved\n42\nTraceback")
    assert "unreached" not in result.output


@pytest.mark.parametrize(
    ("block", "said"),
    [
        (("python", "# filename: ../out.py\nprint('ran')"), "not in the workspace"),
        (("python", "# filename: /workspace-other/out.py\nprint('ran')"), "not in the workspace"),
        (("pwsh", "echo ran"), "pwsh"),
    ],
)
def test_a_block_that_cannot_run_gives_exit_code_1(block, said):
    result = execute(ShutfastExecutor(), block)
    assert (result.exit_code, said in result.output, result.enforcement) == (1, True, None)


def test_cancellation_ends_the_processes_and_spares_the_executor(either, sleeper):
    executor, token = ShutfastExecutor(), CancellationToken()
    threading.Thread(target=lambda: (sleeper.wait_for(2), token.cancel())).start()
    result = execute(
        executor, ("sh", f"touch kept; setsid {sleeper} & {sleeper}"), ("sh", "rm kept"), token=token
    )
    assert result.exit_code == 125
    sleeper.wait_for(0)
    assert execute(executor, ("sh", "rm kept"), token=token).exit_code == 125
    assert execute(executor, ("sh", "ls")).output == "kept\n"


def test_cancelling_a_team_ends_its_code(sleeper):
    coder = AssistantAgent("coder", ReplayChatCompletionClient([fenced(sleeper)]))
    team = RoundRobinGroupChat([coder, GatedExecutorAgent(sources=["coder"])], max_turns=2)

    async def main():
        token = CancellationToken()
        running = asyncio.create_task(team.run(task="Go.", cancellation_token=token))
        await asyncio.to_thread(sleeper.wait_for, 1)
        token.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await asyncio.to_thread(sleeper.wait_for, 0)

    asyncio.run(main())


def test_restarting_and_stopping_discard_the_sandbox(sleeper):
    executor = ShutfastExecutor()
    for discard in executor.restart, executor.stop:
        execute(executor, ("sh", f"touch old; setsid {sleeper} > /dev/null 2>&1 &"))
        sleeper.wait_for(1)
        asyncio.run(discard())
        sleeper.wait_for(0)
        assert execute(executor, ("sh", "ls")).output == ""


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_autogens_own_agent_and_tool_use_the_executor(scratch):
    canary = scratch.canary()
    code = f"import os; print(os.path.exists('{canary.path}'))"
    for read, seen in ([], "False\n"), ([canary.path], "True\n"):
        executor = ShutfastExecutor(read=read)
        assert tell(CodeExecutorAgent("executor", executor), ("anyone", fenced(code, "python"))) == seen
        tool = PythonCodeExecutionTool(executor)
        assert asyncio.run(tool.run_json({"code": code}, CancellationToken())).output == seen


def test_without_a_sandbox_the_executor_raises_and_runs_nothing(program, workspace, monkeypatch):
    source = f"""
        import asyncio, autogen_core, shutfast.autogen
        executor = shutfast.autogen.ShutfastExecutor(workspace="{workspace}")
        blocks = [autogen_core.code_executor.CodeBlock("touch ran", "sh")]
        try:
            asyncio.run(executor.execute_code_blocks(blocks, autogen_core.CancellationToken()))
        except shutfast.IsolationUnavailableError:
            print("refused")
    """
    assert (program(source, under=without_any_back_end()), names(workspace)) == ("refused\n", [])
    assert (program(source), names(workspace)) == ("", ["ran"])
    monkeypatch.setenv("SHUTFAST_BIN", "/absent/shutfast")
    with pytest.raises(ServerUnavailableError):
        execute(ShutfastExecutor(workspace=workspace), ("sh", "true"))


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/autogen/group_chat.py")
    assert "`stranger` is not listed" in printed
    assert "sum of squares: 385" in printed
