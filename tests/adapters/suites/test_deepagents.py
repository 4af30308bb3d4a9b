"""LangChain's sandbox suite, and deepagents' own agent, on shutfast."""

import asyncio
from importlib.metadata import version

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from shutfast import InvalidRequestError, IsolationUnavailableError
from shutfast.deepagents import ShutfastBackend
from support import REPOSITORY
from support.files import unique
from support.syscalls import without_any_back_end

# In 0.7, `write` overwrites and `glob` returns absolute paths of files only. The suite expects 0.6's ways.
LAGGING = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(binary):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHUTFAST_BIN", str(binary))
            with ShutfastBackend(url="") as backend:
                yield backend


@pytest.fixture(autouse=True)
def _expect_the_lag(request):
    if request.node.name in LAGGING and not version("deepagents").startswith("0.6."):
        lag = pytest.mark.xfail(reason="the suite lags deepagents 0.7", strict=True, raises=AssertionError)
        request.applymarker(lag)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def tool_replies(backend, *calls):
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call{number}"}])
        for number, (name, arguments) in enumerate(calls)
    ]
    agent = create_deep_agent(
        model=ScriptedModel(messages=iter([*turns, AIMessage("Done.")])), backend=backend
    )
    messages = agent.invoke({"messages": [("user", "Go.")]})["messages"]
    return [message.text for message in messages if isinstance(message, ToolMessage)]


def test_an_agents_shell_and_file_tools_share_one_sandbox(either):
    with ShutfastBackend() as backend:
        *_, ran, read, flood = tool_replies(
            backend,
            ("write_file", {"file_path": "/workspace/job.py", "content": "print(6 * 6)"}),
            ("edit_file", {"file_path": "/workspace/job.py", "old_string": "* 6", "new_string": "* 7"}),
            ("execute", {"command": "python job.py | tee /tmp/answer"}),
            ("read_file", {"file_path": "/tmp/answer"}),
            ("execute", {"command": "seq 100000"}),
        )
        assert (ran.startswith("42"), "42" in read, "/large_tool_results/" in flood) == (True, True, True)
        assert backend.execute("grep -rx 54321 /large_tool_results").exit_code == 0


def test_neither_the_shell_nor_a_file_tool_reaches_the_host(scratch, monkeypatch):
    canary, variable = scratch.canary(), unique()
    monkeypatch.setenv("CANARY", variable)
    calls = [
        ("execute", {"command": f"cat {canary.path}; env"}),
        ("read_file", {"file_path": str(canary.path)}),
        ("grep", {"pattern": "canary-", "path": str(canary.path.parent), "output_mode": "content"}),
    ]
    for read in [], [canary.path.parent]:
        replies = tool_replies(ShutfastBackend(read=read, pids=99), *calls)
        assert [canary.secret in reply for reply in replies] == [bool(read)] * 3
        assert variable not in replies[0]


def test_a_tenant_sees_nothing_of_the_server_or_of_another_tenant(shared):
    secret = unique()
    with ShutfastBackend(token=shared.client().token) as other, ShutfastBackend() as mine:
        other.upload_files([("/workspace/secret", secret.encode()), ("/tmp/secret", secret.encode())])
        look = f"id; env; ls / {shared.state}; cat /workspace/secret /tmp/secret"
        assert secret in other.execute(look).output
        [seen] = tool_replies(mine, ("execute", {"command": look}))
        assert seen.startswith("uid=1000(sandbox)")
        assert [word for word in (secret, "shutfast.db", "SHUTFAST", other.id) if word in seen] == []


def test_output_is_both_streams_in_order_and_nothing_else():
    response = ShutfastBackend().execute(r"printf 'a\0'; printf b >&2; printf c; exit 3")
    assert (response.output, response.exit_code, response.truncated) == ("a\0bc", 3, False)
    response = ShutfastBackend(output_limit="1K").execute("head -c 5000 /dev/zero")
    assert (len(response.output), response.truncated) == (1024, True)
    assert response.output.strip("\0") == "\n[shutfast: 4013 bytes are left out]\n"


def test_the_model_is_told_of_the_wall_that_a_command_met():
    response = ShutfastBackend().execute("curl -sS http://shop.invalid")
    assert 'the operator can allow it with allow_hosts=["shop.invalid"]' in response.output


def test_the_model_may_choose_a_timeout_up_to_the_callers():
    backend = ShutfastBackend(timeout="1s")
    response = backend.execute("echo before; sleep 9")
    assert (response.exit_code, response.output.startswith("before\nshutfast: ")) == (124, True)
    assert [backend.execute("sleep 9", timeout=seconds).exit_code for seconds in (0, 3600)] == [124, 124]
    assert ShutfastBackend(timeout="1m").execute("sleep 9", timeout=1).exit_code == 124
    assert ShutfastBackend().execute("sleep 0.6", timeout=0).exit_code == 0


@pytest.mark.parametrize("seconds", [0, 3600])
def test_the_models_timeout_cannot_pass_the_servers(shared, seconds):
    backend = ShutfastBackend(profile="small")
    assert backend.execute("true", timeout=seconds).exit_code == 0
    assert backend.execute("sleep 9", timeout=seconds).exit_code == 124


def test_a_denial_is_for_the_model_to_read_and_leaves_the_file_tools_working():
    backend = ShutfastBackend(gate={"presets": ["destructive"]})
    _, denied, *rest = tool_replies(
        backend,
        ("write_file", {"file_path": "/workspace/d/f.txt", "content": "old"}),
        ("execute", {"command": "rm -rf d"}),
        ("edit_file", {"file_path": "/workspace/d/f.txt", "old_string": "old", "new_string": "new"}),
        ("ls", {"path": "/workspace/d"}),
        ("glob", {"pattern": "*.txt", "path": "/workspace/d"}),
        ("grep", {"pattern": "new", "path": "/workspace/d"}),
    )
    assert "the gate denied" in denied
    assert ["f.txt" in reply and "Error" not in reply for reply in rest] == [True] * 4


def test_a_list_of_sources_is_refused():
    with pytest.raises(InvalidRequestError, match="only messages"):
        ShutfastBackend(gate={"sources": ["coder"]})


def test_each_file_gets_its_own_error():
    backend = ShutfastBackend(disk="4M")
    files = [("/usr/x", b""), ("/tmp", b""), ("/a\0", b""), ("/workspace/ok", b"1"), ("/big", bytes(9 << 20))]
    *named, too_large = [response.error for response in backend.upload_files(files)]
    assert named == ["permission_denied", "is_directory", "invalid_path", None]
    assert "disk limit" in too_large
    responses = backend.download_files(["/tmp", "/absent", "/workspace/ok"])
    assert [each.error or each.content for each in responses] == ["is_directory", "file_not_found", b"1"]


def test_a_download_has_a_limit():
    backend = ShutfastBackend(download_limit=1)
    backend.upload_files([("/tmp/fits", b"1"), ("/tmp/over", b"12")])
    fits, over = backend.download_files(["/tmp/fits", "/tmp/over"])
    assert (fits.content, over.content, "download_limit" in over.error) == (b"1", None, True)


def test_cancelling_ends_the_command(sleeper):
    async def main():
        with ShutfastBackend() as backend:
            running = asyncio.create_task(backend.aexecute(str(sleeper)))
            await asyncio.to_thread(sleeper.wait_for, 1)
            running.cancel()
            await asyncio.to_thread(sleeper.wait_for, 0)

    asyncio.run(main())


def test_a_back_end_with_no_root_of_its_own_is_refused(serving):
    serving('backend = "host"', "--unsafe-host")
    with pytest.raises(IsolationUnavailableError, match="private_tmp"):
        ShutfastBackend().execute("true")


def test_without_a_sandbox_the_backend_raises(program):
    source = """
        import shutfast.deepagents
        try:
            print(shutfast.deepagents.ShutfastBackend().execute("echo ran").output, end="")
        except shutfast.IsolationUnavailableError:
            print("refused")
    """
    assert program(source, under=without_any_back_end()) == "refused\n"


def test_the_example_runs(program):
    assert "sum of squares: 385" in program(REPOSITORY / "examples/deepagents/deepagents_agent.py")
