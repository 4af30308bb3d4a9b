"""A cell's shell code passes the gate as any other does."""

import pytest

from gate.desk import GATE, Desk
from support.command import printed
from support.server import one_user

pytestmark = one_user


@pytest.fixture
def desk(own_server):
    return Desk(own_server, GATE)


def test_a_denied_shell_line_keeps_the_whole_cell_from_running(desk):
    victim = desk.server.scratch.folder("marks/victim")
    mark = f"open('{desk.folder}/log', 'a').write('ran\\n')\n"
    box = desk.api.sandbox()
    for spelling in "!{}", "if 0:\n    a = !{}", "%{}", "%time !{}", "%%bash\n{}", "%%capture\n!{}":
        cell = mark + spelling.format(f"rm -rf {victim}")
        for runner in box, desk.api.fresh:
            assert "`rm -r`" in runner.submit(code=cell).refusal("denied")
        box.submit(code=cell, background=True).refusal("denied")
        box.submit(message=f"```python\n{cell}\n```", source="coder").refusal("denied")
    assert (victim.exists(), desk.runs) == (True, 0)
    printed(box.python(f"{mark}!rmdir {victim}"))
    assert (victim.exists(), desk.runs) == (False, 1)


def test_a_shell_line_waits_for_approval(desk):
    run, approval = desk.ask(desk.api.sandbox(), code=f"!{desk.script}", language="python")
    assert desk.runs == 0
    desk.decide(approval).ok()
    assert (printed(desk.api.wait(run)), desk.runs) == ("ran", 1)


def test_a_value_adds_words_and_never_a_command(desk):
    victim = desk.server.scratch.folder("marks/victim")
    box = desk.api.sandbox()
    for value in "; {}", "$({})", "'; {}; '", '"; {}; "', "`{}`":
        value = value.format(f"rm -r {victim}")
        cell = f"a = {value!r}\n!echo {{a}}; echo '{{a}}'; echo \"$a\""
        assert printed(box.python(cell)).splitlines() == [value] * 3
    desk.ask(box, code=f"a = '-r'\n!rm {{a}} {victim}", language="python")
    run, approval = desk.ask(box, code="a = 'echo a | tr a b'\n!{a}", language="python")
    desk.decide(approval).ok()
    assert printed(desk.api.wait(run)) == "b"
    assert victim.exists()


def test_a_value_runs_no_command_from_a_subscript(box):
    gate = {"deny": ["touch"]}
    values = 'n = "a[$(touch canary)]"; start = "a[$"; end = "(touch canary)]"; one = 1\n'
    for line in "echo $(( {n} + 1 ))", "[[ {n} -gt 1 ]]", "echo $(( {start}{end} ))":
        assert "holds a substitution" in box.python(f"{values}!{line}", extra_gate=gate)["stderr"]
    assert "canary" not in box.names()
    assert printed(box.python(values + "![[ {one} -gt 0 ]] && echo $(( {one} + 1 ))", extra_gate=gate)) == "2"


def test_env_sets_the_variable_that_the_gate_read(box):
    box.python("%env BASH_ENV\u00a0x", extra_gate={"deny": ["touch"]})
    assert printed(box.python("import os; print('BASH_ENV' in os.environ)")) == "False"


@pytest.mark.parametrize("gate", [{"deny": ["touch"]}, {"shell": False}, {"languages": ["python"]}])
def test_get_ipython_runs_shell_code_only_where_no_gate_would_read_it(box, gate):
    box.submit(code="!touch a", extra_gate=gate).refusal("denied")
    calls = [
        "system('touch {name}')",
        "getoutput('touch $name')",
        "run_line_magic('ls', '; touch {name}')",
        "run_cell_magic('bash', '', 'touch ' + name)",
    ]
    for name, call in zip("abcd", calls, strict=True):
        cell = f"name = '{name}'\nget_ipython().{call}"
        assert "the gate must read" in box.python(cell, extra_gate=gate)["stderr"]
        assert name not in box.names()
        printed(box.python(cell))
        assert name in box.names()


def test_check_judges_shell_lines(shutfast, scratch):
    config = scratch.file("gate.toml", GATE)
    for line, status in ("!ls", 0), ("!rm -r a", 1), ("!ls | tee a", 2):
        done = shutfast.call("check", "--config", config, "--code", scratch.file("a.py", f"a = 1\n{line}"))
        assert done.status == status, done


def test_another_server_runs_a_shell_line_as_our_gate_read_it(shutfast, scratch, api):
    remote = f'backend = "remote"\nremote.url = "{api.url}"\n'
    code = scratch.file("a.py", "a = 'a; echo b'\n!echo {a}")
    for gate, expected in ("", "a\nb"), (GATE, "a; echo b"):
        config = scratch.file("remote.toml", remote + gate)
        result = shutfast.with_env(SHUTFAST_TOKEN=api.token).result("--config", config, "--code", code)
        assert printed(result) == expected
