"""An agent that writes a file and runs it, in one sandbox. The model is scripted, so it needs no key."""

from typing import Any

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage

from shutfast.deepagents import ShutfastBackend


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> "ScriptedModel":
        return self


def call(tool: str, **arguments: str) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": tool}])


code = "print('sum of squares:', sum(n * n for n in range(11)))"
turns = [
    call("write_file", file_path="/workspace/squares.py", content=code),
    call("execute", command="python squares.py"),
    AIMessage("Done."),
]

with ShutfastBackend() as backend:
    agent = create_deep_agent(model=ScriptedModel(messages=iter(turns)), backend=backend)
    for message in agent.invoke({"messages": [HumanMessage("Add the squares up to 10.")]})["messages"]:
        if message.text:
            print(f"--- {message.type}\n{message.text}")
