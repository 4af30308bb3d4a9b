"""Python code that runs once, as a script, can have shell lines and magics too."""

from support.command import ending, printed
from support.server import one_user

CODE = """%matplotlib inline
import sys
from IPython.display import Markdown, display
word = sys.argv[1]
!echo {word}
display(Markdown("# b"))
'not shown'
"""


def test_one_shot_code_runs_its_shell_lines(shutfast, scratch):
    assert printed(shutfast.result("--code", scratch.file("a.py", CODE), "--", "a")) == "a\n# b"


@one_user
def test_a_messages_python_blocks_run_theirs(shutfast, scratch):
    config = scratch.file("gate.toml", 'gate = { sources = ["coder"], deny = ["mkfs"] }')
    message = "```python\n!echo a > f\n```\n```python\n# filename: b.py\n!cat f b.py\n1 / 0\n```"
    result = shutfast.result("--config", config, "--message", "-", "--source", "coder", stdin=message)
    assert ending(result) == ("exited", 1)
    assert result["stdout"] == "a\n# filename: b.py\n!cat f b.py\n1 / 0\n"
    assert result["stderr"].splitlines()[1:3] == [
        '  File "/workspace/b.py", line 3, in <module>',
        "    1 / 0",
    ]


@one_user
def test_code_that_may_draw_a_chart_is_still_an_ordinary_script(api):
    code = """# {}
import atexit, multiprocessing, os, sys
def double(n): return 2 * n
if __name__ == "__main__":
    atexit.register(print, "at exit")
    print(os.path.basename(__file__), sys.argv == [__file__, "a"], sys.path[0] == os.path.dirname(__file__))
    print(len(open(__file__).readlines()), [name for name in dir() if not name.startswith("__")])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(double, [21]))
    double(None)
"""
    for fields in {}, {"filename": "src/a.py"}:
        plain, chart = (
            api.fresh.run(code=code.format(word), args=["a"], **fields) for word in ("", "seaborn")
        )
        assert "True True" in plain["stdout"]
        for key in "exit_code", "stdout", "stderr":
            assert chart[key] == plain[key]


@one_user
def test_such_a_script_flushes_its_files_and_is_no_notebook(api):
    box = api.sandbox()
    code = """
        from IPython import display, get_ipython
        file = open("a", "w"); file.write(str(get_ipython()))
    """
    printed(box.python(code, stateful=False))
    assert box.get("a").content == b"None"


@one_user
def test_workers_get_the_functions_of_a_script_that_python_cannot_import(api):
    code = """
        import multiprocessing
        def echo(n):
            lines = !echo {n}
            return lines
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(echo, [1, 2]))
    """
    assert printed(api.fresh.python(code)) == "[['1'], ['2']]"
