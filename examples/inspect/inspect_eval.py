"""An evaluation whose model uses the bash tool. The model is scripted, so it needs no key.

Give it an image's name to run in that image, and none to run on this host's programs.
"""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

turns = [
    ModelOutput.for_tool_call("mockllm/model", "bash", {"command": "sort -n numbers.txt | tail -1"}),
    ModelOutput.from_content("mockllm/model", "It is 42."),
]
for turn in turns:
    # Otherwise Inspect downloads a tokenizer to count with.
    turn.usage = ModelUsage()

sample = Sample(
    input="What is the largest number in numbers.txt?",
    target="42",
    files={"numbers.txt": "7\n19\n"},
    setup="echo 42 >> numbers.txt",
)
task = Task(
    dataset=[sample],
    solver=[use_tools(bash(timeout=60)), generate()],
    scorer=includes(),
    sandbox=("shutfast", sys.argv[1]) if sys.argv[1:] else "shutfast",
)

[log] = eval(task, model=get_model("mockllm/model", custom_outputs=turns), display="none")
if not log.samples or log.status != "success":
    sys.exit(f"the evaluation failed: {log.error}")
for message in log.samples[0].messages:
    print(f"{message.role}: {message.text.strip()}")
