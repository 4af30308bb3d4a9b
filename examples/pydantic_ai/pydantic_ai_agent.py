"""An agent that writes a file, and runs it in a later turn. The model is scripted, so it needs no key."""

import asyncio

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from shutfast.pydantic_ai import ShutfastCapability

code = "print('sum of squares:', sum(n * n for n in range(11)))"
turns = iter(
    [
        ModelResponse([ToolCallPart("write_file", {"path": "squares.py", "text": code})]),
        ModelResponse([TextPart("I wrote squares.py.")]),
        ModelResponse([ToolCallPart("shell", {"line": "python squares.py"})]),
        ModelResponse([TextPart("Done.")]),
    ]
)
sandboxes = ShutfastCapability()
agent = Agent(FunctionModel(lambda messages, info: next(turns)), capabilities=[sandboxes])


@agent.tool
async def write_file(ctx: RunContext, path: str, text: str) -> str:
    await ctx.workspace.write_text(path, text)
    return "written"


@agent.tool
async def shell(ctx: RunContext, line: str) -> str:
    result = await ctx.workspace.run(line, shell=True, timeout=30)
    print(f"$ {line}\n{result.stdout}", end="")
    return f"{result.stdout}{result.stderr}exit code {result.exit_code}"


async def main() -> None:
    first = await agent.run("Write a program that adds the squares up to 10.")
    # The history names the sandbox, so this run finds the file.
    second = await agent.run("Now run it.", message_history=first.all_messages())
    print(second.output)
    if ref := second.workspace.ref:
        await sandboxes.destroy(ref)


asyncio.run(main())
