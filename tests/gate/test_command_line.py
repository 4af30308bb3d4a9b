"""The gate in `shutfast run` and `shutfast check`."""

import pytest

from gate.desk import GATE
from support.command import REFUSED, ending, notes, printed
from support.terminal import on_terminal


@pytest.fixture
def gated(shutfast, scratch):
    return shutfast.with_options(
        "--config", scratch.file("gate.toml", GATE), "--workspace", scratch.folder("work")
    )


def fenced(*blocks):
    return "Some prose.\n" + "".join(f"```{tag}\n{code}\n```\nMore prose.\n" for tag, code in blocks)


def send(gated, message, *options, source="coder"):
    return gated.run("--json", *options, "--message", "-", "--source", source, stdin=message)


def test_an_unlisted_senders_block_does_not_run(shutfast, gated, scratch):
    message = fenced(("sh", "touch ran"))
    assert "`web`" in send(gated, message, source="web").refusal("denied")
    assert "gate.sources" in send(shutfast, message).refusal("denied")
    assert not (scratch.path / "work/ran").exists()
    printed(send(gated, message).result)
    assert (scratch.path / "work/ran").exists()


def test_blocks_run_in_order_in_one_sandbox_until_one_fails(gated):
    blocks = ("sh", "echo one > /tmp/f"), ("text", "no"), ("py", "print(open('/tmp/f').read(), end='')")
    result = send(gated, fenced(*blocks, ("bash", "echo two; exit 3"), ("python", "print('never')"))).result
    assert (ending(result), result["stdout"]) == (("exited", 3), "one\ntwo\n")
    assert [(block["index"], block["exit_code"]) for block in result["blocks"]] == [(1, 0), (3, 0), (4, 3)]
    assert [(block["index"], block["tag"]) for block in result["skipped"]] == [(2, "text"), (5, "python")]
    assert result["skipped"][1]["reason"] == "block 4 failed"


@pytest.mark.parametrize(
    "message",
    [
        "``` python\nprint(42)\n```",
        "```Python\r\nprint(42)\r\n```\r\n",
        "\ufeff```bash\r\nif true; then\r\necho 42\r\nfi\r\n```",
        "~~~py\nprint(42)\n~~~",
        "1. Run this:\n\n   ```python\n   if True:\n       print(42)\n   ```\n",
        "```python\ntext = 'a ``` b'\nprint(42)\n```",
        "````python\ntext = '''\n```\n'''\nprint(42)\n````",
    ],
    ids=["space", "crlf", "bom", "tildes", "list", "mid-line", "longer"],
)
def test_each_form_of_fence_runs(gated, message):
    assert printed(send(gated, message).result) == "42"


def test_half_a_program_never_runs(gated, scratch):
    assert "cut off" in send(gated, fenced(("sh", "touch ran")) + "```sh\necho a").refusal("invalid_request")
    assert list((scratch.path / "work").iterdir()) == []


def test_a_message_with_nothing_to_run_says_why(gated):
    assert "no language tag" in send(gated, fenced(("", "ls"))).refusal("invalid_request")


def test_a_named_block_is_saved_and_can_be_imported(gated, scratch):
    blocks = (
        ("python", "# filename: lib/shapes.py\nSIDES = 4\nprint(__file__)"),
        ("py", "from lib.shapes import SIDES"),
    )
    assert printed(send(gated, fenced(*blocks)).result).splitlines()[0].endswith("/lib/shapes.py")
    assert "SIDES = 4" in (scratch.path / "work/lib/shapes.py").read_text()


def test_a_named_block_is_not_saved_through_a_link_that_leads_out(gated, scratch):
    canary = scratch.file("work-other/canary", "safe")
    (scratch.path / "work/out").symlink_to(canary.parent)
    for name in "out/canary", "../work-other/canary", str(canary):
        send(gated, fenced(("sh", f"# filename: {name}\ntrue")))
        assert canary.read_text() == "safe"


def test_the_timeout_is_for_the_whole_message(gated):
    result = send(gated, fenced(*[("sh", "echo began; sleep 1")] * 6), "--timeout", "2s").result
    assert result["outcome"] == "timeout"
    assert "2s" in notes(result)
    assert result["skipped"][-1]["index"] == 6


def test_one_denied_block_stops_them_all(gated, scratch):
    send(gated, fenced(("sh", "touch ran"), ("bash", "rm -rf x"))).refusal("denied")
    assert not (scratch.path / "work/ran").exists()


@pytest.mark.parametrize("script", ["rm -r -f x", "/bin/rm -fR x", "true;rm -rf x", "sh -c 'rm -rf x'"])
def test_a_rule_matches_however_the_command_is_spelt(shutfast, gated, scratch, script):
    target = scratch.folder("work/x")
    assert "`rm -r`" in gated.refusal("--", "sh", "-c", script, code="denied")
    gated.run("--json", "--code", "-", "--lang", "bash", stdin=script).refusal("denied")
    assert target.exists()
    printed(shutfast.sh(script, "--workspace", target.parent))
    assert not target.exists()


def test_a_mention_runs(gated):
    assert printed(gated.sh('echo "rm -rf x"')) == "rm -rf x"


@pytest.mark.parametrize(
    "script",
    [b"r\\\r\nm -rf x\r\n", b"\xef\xbb\xbfrm -rf x", "rm -rf x".encode("utf-16"), b"true\nr\0m -rf x"],
    ids=["crlf", "bom", "utf-16", "nul"],
)
def test_the_gate_reads_a_script_as_the_shell_will(gated, scratch, script):
    target = scratch.folder("work/x")
    gated.run("--json", "--code", "-", "--lang", "bash", stdin=script).refusal("denied")
    assert target.exists()


def test_a_bad_rule_is_a_config_error(shutfast, scratch):
    config = scratch.file("bad.toml", '[profiles.other]\ngate.deny = [""]')
    assert "deny rule" in shutfast.refusal("--config", config, "--", "true")


def test_without_a_terminal_nothing_that_needs_approval_runs(gated, scratch):
    assert "no terminal" in gated.run("--json", "--", "tee", "ran", stdin="y\n").refusal("denied")
    assert not (scratch.path / "work/ran").exists()


@pytest.mark.parametrize(
    ("answer", "status"), [("y\n", 0), ("YES\n", 0), ("\n", REFUSED), ("no\n", REFUSED), ("\x04", REFUSED)]
)
def test_the_terminal_is_asked(gated, scratch, answer, status):
    with on_terminal(gated, "--", "sh", "-c", "echo | tee ran") as terminal:
        terminal.expect("Run it? [y/N]")
        assert not (scratch.path / "work/ran").exists()
        terminal.type(answer)
        assert terminal.exit_status() == status
    assert b"the ask rule `tee`" in terminal.screen
    assert (scratch.path / "work/ran").exists() == (status == 0)


def test_the_question_shows_hidden_characters(gated, scratch):
    code = scratch.file("code.sh", "tee a # \x1b[2K\u202e\rharmless\nRun it? no")
    with on_terminal(gated, "--code", code) as terminal:
        terminal.expect("[y/N]")
    assert rb"\u{1b}[2K\u{202e}\u{d}harmless" in terminal.screen
    assert b"  | Run it? no" in terminal.screen


@pytest.mark.parametrize(
    ("script", "verdict", "status"), [("ls", "allow", 0), ("ls; rm -fr x", "deny", 1), ("$a", "ask", 2)]
)
def test_check_explains_and_runs_nothing(gated, scratch, script, verdict, status):
    words = "--", "sh", "-c", f"touch ran; {script}"
    done = gated.call("check", *gated.options, "--json", *words)
    assert (done.json["verdict"], done.status) == (verdict, status)
    assert verdict in [finding["verdict"] for finding in done.json["findings"]]
    assert gated.call("check", *gated.options, *words).stdout.startswith(f"{verdict}: ")
    assert not (scratch.path / "work/ran").exists()


def test_check_lists_a_messages_blocks(gated):
    words, message = (
        ("check", *gated.options, "--json", "--message", "-"),
        fenced(("py", "1"), ("json", "{}")),
    )
    answer = gated.call(*words, "--source", "coder", stdin=message).json
    assert (answer["verdict"], answer["blocks"][0]["language"], answer["skipped"][0]["tag"]) == (
        "allow",
        "python",
        "json",
    )
    assert gated.call(*words, "--source", "web", stdin=message).json["verdict"] == "deny"


@pytest.mark.parametrize("language", ["bash", "sh"])
@pytest.mark.parametrize("start", ["", "# filename: own.sh\n"], ids=["private", "named"])
def test_an_allowed_script_cannot_add_to_itself(shutfast, scratch, language, start):
    rules = scratch.file(
        "rules.toml", '[gate]\nsources = ["coder"]\ndefault = "deny"\nallow = ["echo", "false"]'
    )
    no_rules = scratch.file("none.toml", 'gate.sources = ["coder"]')
    message = fenced((language, f'{start}echo "echo added" >> "$0"\nfalse'))
    assert printed(send(shutfast, message, "--config", no_rules).result) == "added"
    result = send(shutfast, message, "--config", rules).result
    assert (ending(result), result["stdout"], result["stderr"]) == (("exited", 1), "", "")
