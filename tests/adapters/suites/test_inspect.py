"""Inspect's own checks of a sandbox, and real evaluations, on shutfast.

SHUTFAST_TEST_IMAGE names the stored image to run in. Without it, they run on the host's programs.
"""

import os
import socket
import sys

import anyio
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from shutfast import InvalidRequestError
from shutfast.inspect import ShutfastConfig, ShutfastSandboxEnvironment
from shutfast.inspect._config import options_of
from support import REPOSITORY

IMAGE = os.environ.get("SHUTFAST_TEST_IMAGE") or None

NEEDS_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
NEEDS_PERMISSION_BITS = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}


@pytest.fixture(scope="session", autouse=True)
def _there_is_no_route_out():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []


async def start(config):
    return (await ShutfastSandboxEnvironment.sample_init("task", config, {}))["default"]


async def clean_up(environment):
    await ShutfastSandboxEnvironment.sample_cleanup("task", None, {"default": environment}, False)


@pytest.fixture
async def sandbox_env(request):
    name = request.node.originalname
    if name in NEEDS_A_SECOND_USER:
        raises = SandboxUserUnsupportedError, AssertionError
        request.applymarker(pytest.mark.xfail(reason="a sandbox has one user", strict=True, raises=raises))
    if IMAGE and name in NEEDS_PERMISSION_BITS:
        reason = "an image's user is root"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    environment = await start(IMAGE)
    yield environment
    await clean_up(environment)


def evaluate(solve, config, scratch, **options):
    spec = SandboxEnvironmentSpec("shutfast", config)
    task = Task(dataset=[Sample("a"), Sample("b")], solver=solver(lambda: solve)(), sandbox=spec, **options)
    [log] = eval(task, model="mockllm/model", display="none", log_dir=str(scratch.path))
    return read_eval_log(log.location)


class TestTheAdapter:
    def test_the_example_runs(self, program):
        example = REPOSITORY / "examples/inspect/inspect_eval.py"
        argv = ["example", IMAGE] if IMAGE else ["example"]
        said = program(f"import runpy, sys; sys.argv = {argv}; runpy.run_path('{example}')")
        assert "tool: 42\n" in said

    def test_samples_share_nothing_and_one_that_is_interrupted_is_removed(self, scratch):
        found, environments = [], []

        async def solve(state, _generate):
            environments.append(sandbox().as_type(ShutfastSandboxEnvironment))
            found.append((await sandbox().exec(["sh", "-c", "ls; touch mark; pwd; echo $A"])).stdout)
            await sandbox().exec(["sleep", "600"])

        config = ShutfastConfig(image=IMAGE, env={"A": "b"}, cwd="/tmp/here")
        log = evaluate(solve, config, scratch, time_limit=4)
        assert [sample.limit.type for sample in log.samples] == ["time", "time"]
        assert log.eval.sandbox.config == config
        # On a busy machine, a sample may have reached its limit sooner.
        assert set(found) <= {"/tmp/here\nb\n"}
        assert [each._sandbox.lifecycle.running for each in environments] == [None] * len(environments)

    async def test_it_is_confined_and_has_the_root_that_was_asked_for(self, sandbox_env):
        enforcement = await sandbox_env.enforcement()
        assert (enforcement["backend"], enforcement["isolation"]) == ("native", "full")
        assert (await sandbox_env.exec(["touch", "/usr/mark"])).success == bool(IMAGE)
        if IMAGE:
            assert not (await sandbox_env.exec(["test", "-e", sys.prefix])).success

    async def test_only_its_own_user_can_be_named(self, sandbox_env):
        own = (await sandbox_env.exec(["whoami"])).stdout.strip()
        assert (own == "root") == bool(IMAGE)
        await sandbox_env.write_file("a", "b", user=own)
        with pytest.raises(SandboxUserUnsupportedError):
            await sandbox_env.read_file("a", user="nobody")

    async def test_a_timeout_keeps_the_output_and_ends_a_child_that_has_detached(self, sandbox_env):
        with pytest.raises(SandboxTimeoutError) as raised:
            await sandbox_env.exec(["sh", "-c", "setsid sleep 601 & echo begun; sleep 602"], timeout=2)
        assert raised.value.reason == "command"
        assert raised.value.truncated_output in ("begun\n", "")
        assert "sleep 60" not in (await sandbox_env.exec(["ps", "ax"])).stdout

    async def test_cancelling_a_call_ends_its_command(self, sandbox_env):
        async def is_sleeping():
            return "sleep 603" in (await sandbox_env.exec(["ps", "ax"])).stdout

        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(sandbox_env.exec, ["sleep", "603"])
                while not await is_sleeping():
                    pass
                tasks.cancel_scope.cancel()
            while await is_sleeping():
                pass

    async def test_output_past_inspects_limit_is_an_error(self, sandbox_env):
        with override_max_exec_output_size(4096):
            both = await sandbox_env.exec(["sh", "-c", "head -c 4096 /dev/zero | tee /dev/stderr"])
            assert (len(both.stdout), len(both.stderr)) == (4096, 4096)
            for size in "4097", "1M":
                with pytest.raises(OutputLimitExceededError):
                    await sandbox_env.exec(["head", "-c", size, "/dev/zero"])

    async def test_a_command_that_cannot_start_is_a_result(self, sandbox_env):
        for command, cwd, cause in (["absent"], None, "absent"), (["a\0"], None, "NUL"), (["ls"], "no", "no"):
            result = await sandbox_env.exec(command, cwd=cwd)
            assert not result.success
            assert cause in result.stderr

    async def test_a_sandbox_that_is_gone_is_not_taken_for_a_missing_file(self, sandbox_env):
        running = await sandbox_env._sandbox.start()
        running.server.endpoint.call("DELETE", running.route)
        for call in sandbox_env.read_file("a"), sandbox_env.exec(["true"]):
            with pytest.raises(SandboxUnavailableError):
                await call

    def test_a_compose_file_is_applied_or_refused(self, scratch):
        text = """
            services:
              default:
                image: debian:12
                command: tail -f /dev/null
                init: true
                network_mode: none
                mem_limit: 2gb
                working_dir: /app
                environment: [A=b=c]
        """
        options = {"image": "debian:12", "memory": "2gb", "cwd": "/app", "env": {"A": "b=c"}}
        assert options_of(str(scratch.file("compose.yaml", text))) == options
        for more in {"volumes": ["/a:/b"]}, {"command": "serve"}, {"build": "."}, {"environment": ["KEY"]}:
            with pytest.raises(InvalidRequestError):
                options_of(ComposeConfig.model_validate({"services": {"default": {"image": "a", **more}}}))
        with pytest.raises(InvalidRequestError, match="cannot build"):
            options_of("Dockerfile")

    def test_a_token_cannot_reach_the_log(self):
        with pytest.raises(InvalidRequestError, match="SHUTFAST_TOKEN"):
            ShutfastConfig(token="secret")
