"""`run_batch`, and `preload`."""

import pytest

import shutfast


def test_results_come_in_order_and_a_refusal_spoils_no_other(capsys):
    programs = [
        f"import sys, time; time.sleep({9 - n} / 100); print({n}, 'decimal' in sys.modules)" for n in range(9)
    ]
    extra = [{"code": "print(input())", "stdin": "given"}, {"command": ["rm", "x"]}, "1 / 0"]
    *results, given, refused, failed = shutfast.run_batch(
        programs + extra, concurrency=4, progress=True, preload=["decimal"], gate={"deny": ["rm"]}
    )
    assert [result.stdout for result in results] == [f"{n} True\n" for n in range(9)]
    assert all(result.enforcement["warm"] for result in results)
    assert (given.stdout, type(refused), failed.exit_code) == ("given\n", shutfast.DeniedError, 1)
    assert "12/12, 2 failed" in capsys.readouterr().err


def test_there_is_no_bar_off_a_terminal(capsys):
    assert (shutfast.run_batch([]), shutfast.run_batch(["1"])[0].ok, capsys.readouterr().err) == (
        [],
        True,
        "",
    )


@pytest.mark.parametrize(
    ("programs", "options", "named"),
    [
        ("print(1)", {}, "list"),
        ([{"cod": ""}], {}, "`code`"),
        ([""], {"concurrency": 0}, "concurrency"),
        ([""], {"preload": ["absent"]}, "No module named"),
    ],
)
def test_a_mistake_in_the_call_is_raised_before_anything_runs(programs, options, named):
    with pytest.raises(shutfast.InvalidRequestError, match=named):
        shutfast.run_batch(programs, **options)
