"""Shells that keep their folder, variables and functions from run to run."""

import pytest

from support.client import Reply
from support.host import wait_until
from support.server import one_user

AWKWARD = "a 'b' \"c\" $d `e` \\ é\n\t\x01!"


def bash(box, code, shell="main", **fields):
    return box.run(code=code, language="bash", shell=shell, **fields)


def said(box, code, **fields):
    result = bash(box, code, **fields)
    assert (result["exit_code"], result["stderr"], result["notes"]) == (0, "", []), result
    return result["stdout"]


def test_a_shell_keeps_its_state_and_shares_it_with_no_other(box):
    setup = """
        mkdir 'a b'; cd 'a b'; umask 027; set -o pipefail; shopt -s extglob
        plain=$1; export shared=2; declare -a list=(x 'y z'); declare -A map=(['k ]']=v); declare -ri n=3
        unset LANG; PATH=/nowhere:$PATH
        greet() { case $1 in +(b) | aa) echo "hello $1";; esac; }; export -f greet
        shopt -u extglob
    """
    said(box, setup, args=[AWKWARD])
    show = """
        echo "${PWD##*/} $(umask) ${LANG-unset} ${PATH%%:*} ${list[1]} ${map['k ]']} ${n@a}"
        false | true || echo pipefail; greet aa; sh -c 'echo "$shared ${plain-private}"'; printf %s "$plain"
    """
    for _ in range(2):
        assert (
            said(box, show) == f"a b 0027 unset /nowhere y z v ir\npipefail\nhello aa\n2 private\n{AWKWARD}"
        )
    fresh = 'echo "${PWD##*/} ${shared-none}"'
    assert said(box, fresh, shell="other") == box.run(code=fresh, language="bash")["stdout"]


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("exit 3", 3), ("set -e; false; x=late", 1), ("\nif", 2), ("trap 'echo bye' EXIT", 0), ("set -ux", 0)],
)
def test_a_shell_outlives_the_end_of_a_script(box, code, exit_code):
    assert bash(box, f"x=kept; {code}")["exit_code"] == exit_code
    result = bash(box, "echo $x")
    assert (result["stdout"], result["exit_code"], result["notes"]) == ("kept\n", 0, [])
    assert "shutfast" not in result["stderr"]


def test_a_script_that_ends_inside_a_function_leaves_no_locals(box):
    code = """
        x=global; declare -A map=([k]=v)
        inner() { local x=inner; local -n alias=map; local -r fixed=1; exit 1; }
        outer() { local x=outer map=1 own=1 PATH=; inner; }
        outer
    """
    assert bash(box, code)["exit_code"] == 1
    assert said(box, 'env echo "$x ${map[k]} ${own-}${fixed-}${alias[k]-}"') == "global v \n"


def test_a_run_that_cannot_save_leaves_the_shell_as_it_was_and_says_so(box):
    said(box, "x=old")
    for code, limits, outcome, cause in [
        ("x=new; sleep 300", {"timeout": "200ms"}, "timeout", "killed"),
        ("x=new; exec true", {}, "exited", "exec"),
        ("x=$(head -c 1100000 /dev/zero | tr '\\0' a)", {}, "exited", "over 1M"),
    ]:
        result = bash(box, code, limits=limits)
        assert result["outcome"] == outcome
        assert cause in result["notes"][-1]
        assert said(box, "echo $x") == "old\n"


def test_each_run_has_its_own_streams_lines_folder_and_variables(box):
    said(box, "mkdir a b; cd a; x=1 y=1")
    result = bash(box, 'cat; echo "${PWD##*/} $x $y"\nabsent', stdin="in\n", cwd="b", env={"x": "2"})
    assert (result["stdout"], result["exit_code"]) == ("in\nb 2 1\n", 127)
    assert "line 2: absent" in result["stderr"]
    assert said(box, 'test -t 1 && printf "${PWD##*/} $x"', terminal={}) == "b 2"


def test_nothing_runs_in_place_of_a_folder_that_is_gone(box):
    said(box, "mkdir build; touch precious; cd build; x=kept")
    box.sh("rmdir build")
    result = bash(box, "rm -f *")
    assert (result["exit_code"], "nothing ran" in result["stderr"]) == (1, True)
    assert said(box, "echo * $x") == "precious kept\n"


def test_runs_take_turns_but_a_background_run_is_a_subshell(api, box):
    said(box, "x=0")
    fields = {"language": "bash", "shell": "main"}
    run = box.submit(code="read line; echo $x; x=9", background=True, open_stdin=True, **fields).ok(202)["id"]
    with box.send(code="sleep 0.1; x=$((x + 1))", **fields) as first:
        said(box, "sleep 0.1; x=$((x + 1))")
        Reply.read(first).ok()
    api.post(f"/v1/runs/{run}/stdin", b"\n").ok(204)
    assert api.wait(run)["stdout"] == "0\n"
    assert said(box, "echo $x") == "2\n"


def test_a_shell_outlasts_a_stop_but_not_a_rollback(server, box):
    snapshot = box.snapshot()["id"]
    said(box, "mkdir a; cd a; x=kept")
    server.admin.post(f"/v1/admin/sandboxes/{box.id}/stop").ok(204)
    wait_until(lambda: box.info()["status"] == "stopped", "the sandbox has stopped")
    assert bash(box, 'echo "${PWD##*/} $x"')["stdout"] == "a kept\n"
    box.rollback(snapshot).ok()
    assert bash(box, 'echo "${x-none}"')["stdout"] == "none\n"


@one_user
def test_a_request_that_no_shell_can_take_is_refused(api, box):
    good = {"code": "true", "language": "bash", "shell": "main"}
    api.fresh.submit(**good).refusal("invalid_request")
    for wrong in {"language": "sh"}, {"shell": "../a"}, {"shell": ""}, {"filename": "a"}, {"code": "a\0"}:
        box.submit(**good | wrong).refusal("invalid_request")
    assert box.run(**good)["exit_code"] == 0


@one_user
def test_the_gate_judges_each_run_and_all_that_the_shell_restores(own_server):
    server = own_server.start('gate = { deny = ["rm -r"], ask = ["touch"] }')
    api = server.client()
    box = api.sandbox()
    fields = {"language": "bash", "shell": "main"}
    box.submit(code="rm -r x", **fields).refusal("denied")

    # An approval covers one run, so the function must not let later runs do the same unasked.
    code = "mark() { touch marked; }; safe() { echo safe; }; list=(a b)"
    pending = box.submit(code=code, **fields).ok(202)
    server.admin.post(f"/v1/approvals/{pending['approval']['id']}/approve").ok()
    assert api.wait(pending["id"])["exit_code"] == 0
    result = bash(box, 'safe; echo "${list[1]}"; mark')
    assert (result["stdout"], result["exit_code"]) == ("safe\nb\n", 127)
    assert any("not kept `mark`" in note for note in result["notes"])

    # The code can write the file from which the host reads the state.
    forge = r"""
        mkdir victim; file=${0%/*/*}/shell-main; end=${0%/*}
        printf '%s\0' '' '' "$PWD"$'\n' 22 $'declare -- a=1; rm -r victim\n' $'declare -- b="2"\n' > "$file"
        printf 'end %s' "${end##*/}" >> "$file"; trap - EXIT; exit
    """
    assert said(box, forge) == ""
    assert bash(box, 'echo "$a$b"')["stdout"] == "2\n"
    assert box.names() == ["victim"]
    assert {row.get("shell") for row in server.details("run_started")} == {"main"}


@one_user
def test_two_runs_cannot_do_the_arithmetic_on_text_that_one_may_not(box):
    listed = {"default": "deny", "allow": ["echo", "read", "count"]}
    hidden = "a[$(rmdir victim)]"
    cases = [
        ({"deny": ["rmdir"]}, f"x='{hidden}'", "y=$x; echo $((y))"),
        ({"deny": ["rmdir"]}, "count() { echo $((x)); }", f"x='{hidden}'; count"),
        (listed, "read x", "echo $((x))"),
        (listed, "x='a[$' y='(rmdir victim)]'; echo", "echo $(($x$y))"),
        (listed, "count() { echo $((x)); }", "read x; count"),
    ]
    for number, (gate, *steps) in enumerate(cases):
        for shell, fields in (f"gated{number}", {"extra_gate": gate}), (f"control{number}", {}):
            box.sh("mkdir -p victim")
            results = [bash(box, step, shell, stdin=f"{hidden}\n", **fields) for step in steps]
            assert box.names() == (["victim"] if fields else []), (steps, results)
            assert any("not kept" in note for note in results[-1]["notes"]) == bool(fields)

    said(box, "n=2 list=(3 4) word=text; count() { echo $((n + list[1])); }", extra_gate=listed)
    assert said(box, "count; echo $word", extra_gate=listed) == "6\ntext\n"
