"""Shell lines, and the magics that run shell code."""

import subprocess

import pytest

from support import web
from support.command import ending, printed
from support.needs import need
from support.server import one_user

pytestmark = one_user

RULES = {"deny": ["mkfs"]}
VALUES = "import shlex, sys; name = 'a b'; n = 3; items = {'k': 1.5}; PATH = 'mine'\n"


@pytest.mark.parametrize("gate", [{}, RULES], ids=["open", "gated"])
def test_shell_lines_run_as_in_a_notebook(box, gate):
    for cell, expected in {
        "print(1)\n!echo 2\nprint(3)": "1\n2\n3",
        "for i in range(2):\n    !echo {i} $i": "0 0\n1 1",
        "def f(local):\n    !echo {local + 1} $local\nf(1)": "2 1",
        "!echo a \\\n  b\r\n!echo c\r\n": "a b\nc",
        "!printf '%s|' {name} '{name}' \"$name\" '$name'": "a|b|a b|a b|$name|",
        "!echo {items['k']:.2f} {n * 2} \"{name!r}\" $n.txt $sys.platform": "1.50 6 'a b' 3.txt linux",
        "!echo $PATH {n} $PWD $$PWD ${PWD}": "mine 3 /workspace /workspace /workspace",
        "!echo a b | awk '{print $2}'; echo {{n}} {absent} x{1,2} {1..2}": "b\n{n} {absent} x1 x2 1 2",
        '!echo \'{"a": {"b": 1}}\'': '{"a": {"b": 1}}',
        "!echo \"$(echo '{name}')\"": "a b",
        "lines = !echo a; echo b c >&2\nprint(lines, lines.s, lines.grep('c'))": "['a', 'b c'] a b c ['b c']",
        "!exit 3\nprint(_exit_code)": "3",
        "!false": "",
        "%mkdir -p d/e\n%ls d": "e",
        "%%bash\nfor n in 1 2; do\n  [[ $n == 2 ]] && echo {n} $n\ndone": "{n} 2",
        "# a comment\n\n%%sh\necho a": "a",
        '%%bash -s "$name" {n}\necho "$1|$2"': "a b|3",
        "%%script cat\n$n `x`\nEND_": "$n `x`\nEND_",
        "%%python\nprint(6 * 7)": "42",
        "%%bash\ncat <<'.' | wc -c; echo $#\n" + "$é\\\n" * 50_000 + ".": "250000\n0",
        "a = '''\n!echo no\n'''\nb = (7\n%n)\nc = 7 \\\n%n\n!echo {len(a)} $b $c": "10 1 1",
    }.items():
        assert printed(box.run(code=VALUES + cell, extra_gate=gate)) == expected, cell


def test_with_no_gate_a_value_is_shell_code(box):
    cell = "command = 'echo a | tr a b'\n!{command}\n!printf '%s|' {shlex.quote(name)}"
    assert printed(box.run(code=VALUES + cell)) == "b\na b|"


def test_a_failed_script_is_an_error_unless_it_is_told_otherwise(box):
    result = box.python("%%bash\necho out; echo error >&2; exit 3")
    assert (ending(result), result["stdout"]) == (("exited", 1), "out\n")
    assert result["stderr"].startswith("error\n")
    assert "exit status 3" in result["stderr"]
    printed(box.python("%%bash --out text --no-raise-error\necho out; exit 3"))
    assert printed(box.python("print(repr(text))")) == r"'out\n'"


def test_a_traceback_has_the_cells_own_lines(box):
    for header in "", "%%time\n", "%%capture\n%%time\n":
        stderr = box.python(f"{header}!echo a \\\n b\nx = !true\n1 / 0")["stderr"]
        assert f", line {header.count('%%') + 4}, in <module>\n    1 / 0\n" in stderr
        assert "shutfast" not in stderr
        assert "__notebook__" not in stderr
    assert box.python("%time 1 / 0")["stderr"].count("%time 1 / 0") == 1
    result = box.python("!touch ran\ndef (")
    assert '", line 2\n' in result["stderr"]
    assert box.names() == []


def test_a_timeout_ends_a_shell_line_and_keeps_the_variables(box, sleeper):
    result = box.python(f"kept = 42\n!{' '.join(sleeper.argv)}\nkept = 0", limits={"timeout": "1s"})
    assert result["outcome"] == "timeout"
    sleeper.wait_for(0)
    assert printed(box.python("print(kept)")) == "42"


@pytest.mark.parametrize(
    ("install", "in_venv"),
    [
        ("%pip install -q greeting", False),
        ("!pip install -q greeting", True),
        (
            "import subprocess, sys; subprocess.run([sys.executable, *'-m pip install -q greeting'.split()])",
            False,
        ),
    ],
    ids=["magic", "in a venv", "subprocess"],
)
def test_a_package_is_usable_in_the_cell_that_installed_it(own_server, venv_python, install, in_venv):
    need(subprocess.run(["/usr/bin/python3", "-c", "import pip"]).returncode == 0, "the system's pip")
    with web.site() as site:
        web.publish_wheel(site)
        config = f'network.allow = ["{site.host}"]\npackages.pip_index = "{site.url}/simple"\n'
        config += f'python.interpreter = "{venv_python}"' * in_venv
        box = own_server.start(config).client().sandbox()
        cell = f"{install}\nimport greeting; greeting.main()\n!python3 -c 'import greeting; greeting.main()'"
        assert printed(box.python(cell)) == "from pip\nfrom pip"


def test_a_cell_that_ends_with_a_failed_install_has_failed(box):
    box.put(".packages/bin/pip9", b"#!/bin/sh\nexit 3", mode="755").ok()
    assert ending(box.python("!pip9 install a")) == ("exited", 3)
    assert printed(box.python("!pip9 install a\nprint('went on')")) == "went on"


def test_a_bare_command_is_told_its_mark(box):
    for cell, fix in {"ls": "!ls", "pwd": "!pwd", "cd /tmp": "%cd /tmp", "cat a b": "!cat a b"}.items():
        assert f"write `{fix}`" in box.run(code=cell)["stderr"]
    for cell in "ls = absent", "cat + 1", "tail = (":
        assert "write `" not in box.run(code=cell)["stderr"]
