"""The magics that run no shell code, and what else a notebook lets code do."""

import re

from support.command import ending, printed
from support.server import one_user

pytestmark = one_user


def shown(result):
    printed(result)
    return [value["text/plain"] for value in result["results"]]


def test_settings_for_a_front_end_are_accepted(box):
    cell = """
        %matplotlib inline
        %config InlineBackend.figure_format = 'retina'  # it's sharper
        %load_ext autoreload
        get_ipython().run_line_magic('matplotlib', 'inline')
        from IPython import get_ipython
        get_ipython().run_line_magic('pwd', '')
    """
    result = box.python(cell)
    assert (shown(result), result["stdout"], result["stderr"]) == (["'/workspace'"], "", "")


def test_folders_and_variables(box):
    result = box.python("folder = 'a b'\n!mkdir 'a b'\n%cd {folder}\n!pwd")
    assert printed(result).splitlines() == ["/workspace/a b"] * 2
    assert shown(box.python("%cd -q -\nhere = %pwd\nhere")) == ["'/workspace'"]
    assert "FileNotFoundError" in box.python("%cd absent")["stderr"]
    assert printed(box.python("%env A=$folder\n%env B c\n!echo $A $B")) == "env: A=a b\nenv: B=c\na b c"
    assert shown(box.python("%env A")) == ["'a b'"]


def test_timing(box):
    result = box.python("%%time\nn = 6\nn * 7")
    assert shown(result) == ["42"]
    assert re.fullmatch(r"CPU times: user .*\nWall time: [\d.]+ \w?s\n", result["stdout"])
    assert shown(box.python("%time m = n + 1\nk = %time m + 1\nk")) == ["8"]
    assert shown(box.python("%%time\nimport asyncio\nawait asyncio.sleep(0, 5)")) == ["5"]
    assert shown(box.python("%%time\n5;")) == []
    assert "of 2 runs, 3 loops each" in printed(box.python("calls = []\n%timeit -n 3 -r2 calls.append(n)"))
    assert "of 1 run, 2 loops each" in printed(box.python("%%timeit -n2 -r 1 a = 1\nb = a\ncalls.append(b)"))
    assert shown(box.python("t = %timeit -oq -n1 -r1 n\nt.loops, calls")) == [str((1, [6] * 6 + [1] * 2))]
    assert "function calls" in printed(box.python("%prun sorted(calls)"))


def test_files_are_written_and_run(box):
    script = "import pickle, sys\nclass Mine: pass\npickle.dumps(Mine())\ntext = '{n} $n'\n"
    assert printed(box.python(f"%%writefile src/a.py\n{script}")) == "Writing src/a.py"
    printed(box.python("%%writefile -a src/a.py\nif __name__ == '__main__': print(sys.argv[1:]); sys.exit()"))
    assert box.get("src/a.py").content.startswith(script.encode())
    assert printed(box.python("n = 1\n%run src/a.py $n 'b c'\nprint(text)")) == "['1', 'b c']\n{n} $n"
    box.put("b.py", b"n += 1\n1 / (n - 3)").ok()
    assert shown(box.python("%run -i b\nn")) == ["2"]
    assert 'File "b.py", line 2' in box.python("%run -i b.py")["stderr"]


def test_capture(box):
    result = box.python("%%capture kept\nprint('a')\n!echo b; echo c >&2\ndisplay(1)\n2")
    assert (shown(result), result["stdout"], result["stderr"]) == ([], "", "")
    result = box.python("kept.show()")
    assert (shown(result), result["stdout"], result["stderr"]) == (["1", "2"], "a\nb\n", "c\n")


def test_markup(box):
    assert box.python("%%html\n<b>{a}</b>")["results"][0]["text/html"] == "<b>{a}</b>"
    assert box.python("%%markdown\n# a")["results"][0]["text/markdown"] == "# a"


def test_variables_are_listed_described_and_reset(box):
    box.python("n = 1\ndef double(n):\n    'Twice n.'\n    return 2 * n")
    assert printed(box.python("%who")).split() == ["double", "n"]
    assert printed(box.python("%whos int")).split()[3:] == ["n", "int", "1"]
    brief = printed(box.python("double?"))
    assert ("double(n)" in brief, "Twice n." in brief, "return" in brief) == (True, True, False)
    assert "return 2 * n" in printed(box.python("??double"))
    assert printed(box.python("absent?")) == "Object `absent` not found."
    assert printed(box.python("%reset -f\n%who")) == "Interactive namespace is empty."


def test_autoreload(box):
    module = "def f(): return {0}\nclass C:\n    def m(self): return {0}\n"
    box.put("mine.py", module.format(1).encode()).ok()
    printed(box.python("%load_ext autoreload\n%autoreload 2\nfrom mine import *\nc = C()"))
    for n in 2, 3:
        box.put("mine.py", module.format(n).encode()).ok()
        assert shown(box.python("f(), c.m()")) == [f"({n}, {n})"]


def test_an_unknown_magic_is_named_with_the_known_ones(box):
    for cell, expected in {
        "n = 1\n%absent a": "UsageError: line 2: there is no magic `%absent` here. The magics are %",
        "%%sql\nselect 1": "UsageError: line 1: there is no magic `%%sql` here.",
        "%writefile a": "UsageError: line 1: `%writefile` is not a line magic; write `%%writefile`",
        "%load_ext sql": "UsageError: line 1: the extension `sql` needs IPython's own shell",
    }.items():
        result = box.python(cell)
        assert ending(result) == ("exited", 1)
        assert result["stderr"].startswith(expected)


def test_the_workspace_cannot_shadow_what_magics_import(box):
    for name in "random", "shlex", "inspect", "subprocess", "typing":
        box.put(f"{name}.py", b"raise SystemExit('shadowed')").ok()
    assert printed(box.python("%cd -q .\n!echo a")) == "a"


def test_input_exit_and_event_loops(box):
    assert "`stdin`" in box.python("n = 1; input('Name: ')")["stderr"]
    assert shown(box.python("input()", stdin="a\n")) == ["'a'"]
    assert printed(box.python("print('a'); exit(); print('b')")) == "a"
    assert ending(box.python("quit(2)")) == ("exited", 2)
    for cell in (
        "import asyncio\nasyncio.run(asyncio.sleep(0, n))",
        "asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, n))",
        "task = asyncio.create_task(asyncio.sleep(0, n))\nawait task",
        "await asyncio.sleep(0)\nasyncio.run(asyncio.sleep(0, n))",
        "own = asyncio.new_event_loop(); asyncio.set_event_loop(own); n",
        "int(asyncio.get_event_loop() is own)",
        "    m = n\n    m  # ends with;",
    ):
        assert shown(box.run(code=cell)) == ["1"], cell
    assert shown(box.python("n;  # hidden")) == []
