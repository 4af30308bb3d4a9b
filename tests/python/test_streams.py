"""Output as it comes."""

import pytest

import shutfast
from shutfast import InvalidRequestError


def test_output_arrives_while_the_code_runs(either):
    with shutfast.Sandbox() as box:
        out, err = [], []

        def answer(text):
            out.append(text)
            box.write_file("seen", "")

        script = "echo first; until [ -e seen ]; do sleep 0.01; done; echo last >&2"
        result = box.run(script, language="sh", on_stdout=answer, on_stderr=err.append, timeout=20)
    assert (result.ok, "".join(out), "".join(err)) == (True, "first\n", "last\n")
    assert (result.stdout, result.stderr) == ("first\n", "last\n")


def test_a_stream_is_whole_where_the_result_is_cut():
    pieces = []
    result = shutfast.run("print('€' * 100_000)", on_stdout=pieces.append, output_limit="1K")
    assert "".join(pieces) == "€" * 100_000 + "\n"
    assert result.truncated


def test_a_callback_that_raises_ends_the_run(box, sleeper):
    def give_up(_):
        sleeper.wait_for(1)
        raise BrokenPipeError("mine")

    with pytest.raises(BrokenPipeError, match="mine"):
        box.run(f"echo go; {sleeper}", language="sh", on_stdout=give_up)
    sleeper.wait_for(0)


def test_a_refusal_is_raised_from_a_stream_too():
    with pytest.raises(InvalidRequestError, match="cobol"):
        shutfast.run("1", language="cobol", on_stdout=print)


def test_an_async_callback_needs_the_async_client():
    async def callback(_):
        pass

    with pytest.raises(InvalidRequestError, match="use AsyncSandbox"):
        shutfast.run("print(1)", on_stdout=callback)
