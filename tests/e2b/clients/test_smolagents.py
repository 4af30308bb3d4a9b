"""The E2B executor of smolagents, with a scripted model."""

import os

import pytest
from smolagents import ChatMessage, CodeAgent, Model

from support.e2b import E2bApi


@pytest.fixture
def e2b_api(own_server):
    """The code that smolagents sends first imports numpy and Pillow."""
    return E2bApi(own_server.start(f'python.interpreter = "{os.environ["CHART_PYTHON"]}"').client())


class Scripted(Model):
    def __init__(self, *cells):
        super().__init__()
        self.cells = list(cells)

    def generate(self, messages, **_):
        return ChatMessage(role="assistant", content=f"<code>\n{self.cells.pop(0)}\n</code>")


def test_an_agent_keeps_its_variables_past_an_error_and_gives_its_answer(e2b_api):
    model = Scripted("total = start * 2\nprint(total)", "1 / 0", "final_answer({'total': total})")
    with CodeAgent([], model, executor_type="e2b", verbosity_level=0) as agent:
        assert agent.run("Double it.", additional_args={"start": 21}) == {"total": 42}
        _, first, second, _ = agent.memory.steps
    assert "42" in first.observations
    assert "ZeroDivisionError" in str(second.error)
    assert e2b_api.client.sandbox_ids() == []
