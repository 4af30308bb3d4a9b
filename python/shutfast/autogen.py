"""AutoGen: a code executor, and an agent that runs only what its listed senders wrote."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shutfast._errors import DeniedError, InvalidRequestError, TooLargeError, needs_extra
from shutfast._lifecycle import Lifecycle
from shutfast._modes import ASYNC
from shutfast._operations import Operations
from shutfast._options import (
    Options,
    StrPath,
    check_list,
    check_options,
    gate_sources,
    refuse_credentials,
    refuse_sources,
    wrong_type,
)
from shutfast._results import Enforcement, Result, with_notes
from shutfast._server import url_of

with needs_extra("autogen"):
    from autogen_agentchat.agents import BaseChatAgent
    from autogen_agentchat.base import Response
    from autogen_agentchat.messages import BaseChatMessage, TextMessage
    from autogen_core import CancellationToken, Component, ComponentModel
    from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult
    from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["GatedExecutorAgent", "ShutfastExecutor"]

# The exit codes of AutoGen's own executors.
_NOT_RUN = 1
_CANCELLED = 125
_NEVER_SAVED = ("token", "approver_token", "approve", "env")
# A loaded executor takes each variable's value from its own process, under this prefix.
_ENV_PREFIX = "SHUTFAST_ENV_"
_FILENAME = re.compile(r"# filename:([^:\n]*)")


@dataclass
class _ExecutorResult(CodeResult):
    code_file: str | None = None
    enforcement: Enforcement | None = None


class _ExecutorConfig(BaseModel):
    # The keys are the executor's options, and it refuses one that it does not know.
    model_config = ConfigDict(extra="allow")


class ShutfastExecutor(CodeExecutor, Component[_ExecutorConfig]):
    """Runs code blocks in one shutfast sandbox, each as a new process.

    `work_dir` is `workspace` under AutoGen's name, and is made if it is missing.
    """

    component_config_schema = _ExecutorConfig
    component_provider_override = "shutfast.autogen.ShutfastExecutor"

    def __init__(self, *, work_dir: StrPath | None = None, **options: Unpack[Options]) -> None:
        if work_dir is not None:
            if options.get("workspace") is not None:
                raise InvalidRequestError("`work_dir` and `workspace` are the same option", "give one")
            options["workspace"] = work_dir
        self._options = check_options(options)
        if work_dir is not None:
            os.makedirs(self._options["workspace"], exist_ok=True)
        self._sandbox = Operations(Lifecycle(self._options), ASYNC)

    async def start(self) -> None:
        await self._sandbox.start()

    async def stop(self) -> None:
        # AutoGen may use an executor again without starting it.
        used = self._sandbox
        self._sandbox = Operations(Lifecycle(self._options), ASYNC)
        await used.close()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        refuse_sources(self._options, "an executor never learns the sender: use GatedExecutorAgent")
        total = _ExecutorResult(exit_code=0, output="")
        for block in code_blocks:
            run_options: dict[str, Any] = {"language": block.language.strip().lower(), "stateful": False}
            filename = None
            if comment := _FILENAME.match(block.code):
                running = await self._sandbox.start()
                try:
                    filename = _in_workspace(comment[1].strip(), running.enforcement["workspace"])
                except InvalidRequestError as error:
                    return _ExecutorResult(_NOT_RUN, f"{total.output}{error}\n")
                run_options["filename"] = filename
            result = await self._run(block.code, run_options, cancellation_token)
            total.exit_code = result.exit_code
            total.output += result.output
            total.code_file = total.code_file or filename
            total.enforcement = result.enforcement or total.enforcement
            if result.exit_code != 0:
                break
        return total

    async def _run(
        self, code: str | None, run_options: dict[str, Any], token: CancellationToken
    ) -> _ExecutorResult:
        """Returns a refusal of this code for the model to read. Raises if there is no sandbox at all."""
        sandbox = self._sandbox
        # An executor reads no files, so `download_limit` bounds the output.
        limit = self._options.get("download_limit")
        run_options = {**run_options, "merge_stderr": True, "download_limit": limit}

        async def work() -> _ExecutorResult:
            await sandbox.start()
            try:
                result = await sandbox.run_checked(code, run_options)
            except (DeniedError, InvalidRequestError, TooLargeError) as error:
                return _ExecutorResult(_NOT_RUN, f"shutfast: {error}\n")
            return _ExecutorResult(result.exit_code, _text(result), enforcement=result.enforcement)

        return await _unless_cancelled(work, token)

    def _to_config(self) -> _ExecutorConfig:
        saved = {key: each for key, each in self._options.items() if key not in _NEVER_SAVED}
        # Nothing tells a secret from any other value, so only the names are saved.
        if names := list(self._options.get("env", {})):
            saved["env_names"] = names
        # With neither its token nor a URL, the loaded executor would quietly use a private server.
        if "token" in self._options:
            saved["url"] = refuse_credentials("url", url_of(self._options))
        return _ExecutorConfig(**saved)

    @classmethod
    def _from_config(cls, config: _ExecutorConfig) -> Self:
        options = config.model_dump()
        if names := check_list("env_names", options.pop("env_names", [])):
            given = check_options({"env": options.get("env") or {}})["env"]
            options["env"] = {name: _saved_variable(name) for name in names if name not in given} | given
        return cls(**options)


def _saved_variable(name: str) -> str:
    """Reads a prefixed variable, because the loading process may use `name` itself for another value."""
    variable = f"{_ENV_PREFIX}{name}"
    if variable not in os.environ:
        message = f"the saved executor needs the variable `{name}`, whose value is never saved"
        raise InvalidRequestError(message, f'set {variable}, or add it to "env" in the saved config')
    return os.environ[variable]


def _in_workspace(name: str, workspace: str) -> str:
    """A host workspace has two absolute names: its real path, and /workspace."""
    path = posixpath.normpath(posixpath.join(workspace, name))
    for top in f"{workspace}/", "/workspace/":
        if path.startswith(top):
            return path.removeprefix(top)
    raise InvalidRequestError("Filename is not in the workspace", "give a relative path")


def _text(result: Result) -> str:
    skipped = "".join(
        f"shutfast: skipped a `{each['tag']}` block: {each['reason']}\n" for each in result.skipped
    )
    return skipped + with_notes(result.stdout + result.stderr, result)


async def _unless_cancelled(
    work: Callable[[], Awaitable[_ExecutorResult]], token: CancellationToken
) -> _ExecutorResult:
    cancelled = _ExecutorResult(_CANCELLED, "shutfast: cancelled\n")
    if token.is_cancelled():
        return cancelled
    loop = asyncio.get_running_loop()
    task = asyncio.ensure_future(work())

    def cancel() -> None:
        # A token may be cancelled from any thread, and after this loop has closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(task.cancel)

    token.add_callback(cancel)
    try:
        return await task
    except asyncio.CancelledError:
        if token.is_cancelled():
            return cancelled
        raise


class _AgentConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    code_executor: ComponentModel
    sources: list[str]
    description: str


class GatedExecutorAgent(BaseChatAgent, Component[_AgentConfig]):
    """Runs the code blocks in messages from `sources`, and from nobody else.

    Each of their messages goes to the gate whole, with its sender's name.
    """

    component_config_schema = _AgentConfig
    component_provider_override = "shutfast.autogen.GatedExecutorAgent"

    def __init__(
        self,
        name: str = "executor",
        code_executor: ShutfastExecutor | None = None,
        *,
        sources: Sequence[str],
        description: str = "A sandboxed terminal that runs Python and shell scripts in fenced code blocks.",
    ) -> None:
        super().__init__(name=name, description=description)
        if code_executor is not None and not isinstance(code_executor, ShutfastExecutor):
            raise wrong_type("code_executor", code_executor, "a ShutfastExecutor: no other has a gate")
        self._sources = check_list("sources", sources)
        if not all(isinstance(source, str) for source in self._sources):
            raise InvalidRequestError(
                "`sources` holds something other than names", "give each agent's `name`"
            )
        self._executor = code_executor or ShutfastExecutor()
        self._owns_executor = code_executor is None

    @property
    def produced_message_types(self) -> Sequence[type[BaseChatMessage]]:
        return (TextMessage,)

    async def on_messages(
        self, messages: Sequence[BaseChatMessage], cancellation_token: CancellationToken
    ) -> Response:
        replies = []
        for message in messages:
            # A message without a fence is not a request to run anything.
            if not isinstance(message, TextMessage) or not re.search("```|~~~", message.content):
                continue
            admitted = self._admitted()
            # Such a message is not sent at all, so that nothing about its text can fail the turn.
            if message.source not in admitted and "*" not in admitted:
                refusal = (
                    f"shutfast: nothing ran: the source `{message.source}` is not listed in `sources=`\n"
                )
                replies.append(_reply(message.source, _ExecutorResult(_NOT_RUN, refusal)))
                continue
            run_options = {
                "message": message.content,
                "source": message.source,
                "gate": {"sources": admitted},
            }
            result = await self._executor._run(None, run_options, cancellation_token)
            replies.append(_reply(message.source, result))
            # A refusal does not stop the rest, or any peer could silence the listed senders.
            if result.enforcement and result.exit_code != 0:
                break
        content = "\n".join(replies) or "There is no code to run. Put it in a ```python or ```bash block."
        return Response(chat_message=TextMessage(content=content, source=self.name))

    async def on_reset(self, cancellation_token: CancellationToken) -> None:
        """Files are kept, as by AutoGen's own agent. `ShutfastExecutor.restart` discards them."""

    async def close(self) -> None:
        if self._owns_executor:
            await self._executor.stop()

    def _admitted(self) -> list[str]:
        """Where the executor's gate lists sources too, a sender must be in both lists."""
        executor_sources = gate_sources(self._executor._options)
        if "*" in self._sources:
            return executor_sources
        return [source for source in self._sources if source in executor_sources or "*" in executor_sources]

    def _to_config(self) -> _AgentConfig:
        executor = self._executor.dump_component()
        return _AgentConfig(
            name=self.name, code_executor=executor, sources=self._sources, description=self.description
        )

    @classmethod
    def _from_config(cls, config: _AgentConfig) -> Self:
        executor = ShutfastExecutor.load_component(config.code_executor)
        agent = cls(config.name, executor, sources=config.sources, description=config.description)
        agent._owns_executor = True
        return agent


def _reply(sender: str, result: _ExecutorResult) -> str:
    if result.enforcement is None:
        return f"The code from {sender} has no result.\n{result.output}"
    if result.exit_code != 0:
        return f"The code from {sender} failed with exit code {result.exit_code}.\n{result.output}"
    return result.output if result.output.strip() else f"The code from {sender} ran, and printed nothing."
