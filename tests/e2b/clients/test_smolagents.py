"""The E2B executor of smolagents, with a scripted model."""

from smolagents import ChatMessage, CodeAgent, Model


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
