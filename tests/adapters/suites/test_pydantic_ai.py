"""`shutfast.pydantic_ai`, with Pydantic AI's own conformance suite."""

import asyncio
import gc

import pytest
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from shutfast import AsyncSandbox
from shutfast.pydantic_ai import ShutfastCapability, ShutfastWorkspace
from support import REPOSITORY

pytestmark = pytest.mark.anyio


class Conformance(WorkspaceBackendSuite):
    @pytest.fixture
    async def backend(self):
        backend = ShutfastWorkspace()
        yield backend
        await backend.destroy()

    @pytest.fixture
    def fresh_backend(self):
        return ShutfastWorkspace

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: ShutfastWorkspace(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: ShutfastCapability().destroy(backend.ref)


class TestPrivateServer(Conformance):
    pass


class TestSharedServer(Conformance):
    @pytest.fixture(autouse=True)
    def _on_a_shared_server(self, shared):
        pass


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/pydantic_ai/pydantic_ai_agent.py")
    assert printed == "$ python squares.py\nsum of squares: 385\nDone.\n"


async def test_commands_and_file_calls_cannot_reach_the_host(scratch, workspace):
    canary = scratch.file("canary", "secret")
    granted = scratch.file(workspace / "notes", "shown")
    async with ShutfastWorkspace(workspace=workspace) as backend:
        assert (await backend.enforcement())["isolation"] == "full"
        assert await Workspace(backend).read_text("notes") == "shown"
        assert (await backend.run(["cat", str(granted)])).stdout == "shown"
        assert (await backend.run(["cat", str(canary)])).exit_code == 1
        with pytest.raises(FileNotFoundError):
            await backend.read_bytes(str(canary))
        for name in "/workspace/.", str(workspace):
            with pytest.raises(ValueError, match="working folder"):
                await backend.remove(name)
    assert granted.exists()


async def test_a_ref_does_not_lead_to_a_sandbox_with_other_grants(workspace):
    async with ShutfastWorkspace(workspace=workspace) as wide:
        assert await ShutfastWorkspace(ref=wide.ref, workspace=workspace).working_dir() == str(workspace)
        with pytest.raises(WorkspaceUnavailableError):
            await ShutfastWorkspace(ref=wide.ref).working_dir()


def test_another_providers_ref_is_left_to_its_capability():
    assert ShutfastCapability().get_workspace(None, ref=WorkspaceRef(provider="local", id="/")) is None
    with pytest.raises(ValueError, match="not the id of a sandbox"):
        ShutfastWorkspace(ref=WorkspaceRef(provider="shutfast", id="../runtime"))


async def test_a_sandbox_outlives_its_back_end_and_is_resumed_for_the_next(either):
    backend = ShutfastWorkspace()
    await backend.write_bytes("/workspace/kept", b"42")
    ref = backend.ref
    del backend
    gc.collect()
    await (await AsyncSandbox.connect(ref.id)).pause()
    async with ShutfastWorkspace(ref=ref) as attached:
        assert (await attached.run(["cat", "kept"])).stdout == "42"
    assert await attached.exists("/workspace/kept")
    await attached.destroy()
    await ShutfastCapability().destroy(ref)
    with pytest.raises(WorkspaceUnavailableError):
        await attached.run(["true"])


async def test_a_sandbox_whose_first_call_is_cancelled_keeps_its_ref():
    backend = ShutfastWorkspace()
    call = asyncio.create_task(backend.working_dir())
    await asyncio.sleep(0)
    call.cancel()
    while backend.ref is None:
        await asyncio.sleep(0.01)
    assert await ShutfastWorkspace(ref=backend.ref).working_dir() == "/workspace"
    await backend.destroy()


async def test_the_gate_judges_commands_and_no_file_call():
    async with ShutfastWorkspace(gate={"default": "deny", "allow": ["echo"]}) as backend:
        files = Workspace(backend)
        await files.write_text("a/b", "1")
        await files.copy("a", "c")
        assert [entry.name for entry in await files.list_dir(".")] == ["a", "c"]
        assert (await files.run("echo hi", shell=True, cwd="c")).stdout == "hi\n"
        denied = await files.run("rm -r a", shell=True)
        assert denied.exit_code == 126
        assert "the gate denied" in denied.stderr
        assert await files.exists("a/b")


async def test_the_options_bound_what_a_tool_asks_for():
    async with ShutfastWorkspace(timeout=0.2) as backend:
        with pytest.raises(WorkspaceTimeoutError):
            await backend.run(["sleep", "600"], timeout=3600)
    async with ShutfastWorkspace(output_limit=1000) as backend:
        with pytest.raises(WorkspaceOutputLimitError) as raised:
            await backend.run(["seq", "5000"])
        assert (raised.value.limit, raised.value.stdout[:4]) == (1000, "1\n2\n")
