"""The patch, and the question on a terminal."""

import pytest

from review.reviewing import Reviewer, tree
from support.terminal import on_terminal

QUESTION = "Apply these changes?"
EVERY_KIND = r"""
printf 'two' >> a.txt; printf 'x\r\ny\rz\n' > 'with space'; printf '\377\0\1' > binary
printf '\2' >> old-binary
chmod +x script; ln -sf b link; rm becomes-link; ln -s a.txt becomes-link; : > empty; rm was-empty gone
rm -r folder; echo file > folder; echo odd > "$(printf 'odd\n\377"')"
mkdir -p node_modules/x; echo 1 > node_modules/x/y
"""


def test_a_piped_diff_is_a_patch_that_git_takes(review: Reviewer):
    project = review.project
    project.host(
        r"printf '\0\1' > old-binary; touch script becomes-link was-empty; ln -s a link; seq 9 > gone"
    )
    project.host("mkdir folder; echo x > folder/x; cp -a . ../patched")
    changes_id = review.keep(EVERY_KIND)
    project.scratch.file("patch", review.changes("diff", changes_id).raw_stdout)
    project.host("cd ../patched; git apply ../patch")
    review.apply(changes_id)
    assert tree(project.scratch.path / "patched") == tree(project.path)


def test_a_patch_names_what_it_cannot_hold(overlay: Reviewer):
    changes_id = overlay.keep("mkdir empty; mkfifo pipe; chmod 666 a.txt; git tag marked; echo x > .envrc")
    lines = overlay.changes("diff", changes_id).output.splitlines()
    for named in "empty/", "pipe  (FIFO)", "a.txt  (mode 644 -> 666)", ".git/refs/tags/marked", ".envrc":
        assert any(line.startswith("#") and line.endswith(named) for line in lines), named


@pytest.mark.parametrize(
    ("answer", "is_applied", "is_kept"), [("y", True, False), ("", False, True), ("d", False, False)]
)
def test_a_terminal_shows_the_changes_and_asks(
    overlay: Reviewer, answer: str, is_applied: bool, is_kept: bool
):
    script = (
        "echo two >> a.txt; git commit -qam inside; mkdir node_modules; cd node_modules; touch a b; exit 3"
    )
    with on_terminal(overlay.shutfast, *overlay.options, "--", "sh", "-c", script) as terminal:
        terminal.expect(QUESTION)
        terminal.type(answer + "\n")
        assert terminal.exit_status() == 3
        assert terminal.modes() == terminal.first_modes
    for shown in "\x1b[32m+two", "modified a.txt", "modified .git/refs/heads/main", "node_modules/: 2 added":
        assert shown.encode() in terminal.screen
    assert b".git/objects/" not in terminal.screen
    assert (overlay.project.host("cat a.txt") == "one\ntwo") == is_applied
    assert bool(overlay.listed()) == is_kept


def test_the_run_can_neither_answer_the_question_nor_drive_the_terminal_through_its_files(overlay: Reviewer):
    script = r"""
        printf 'a\033[2Jb\342\200\256c\377\rd\n' > "$(printf 'name\033[8m\nfake\377')"
        echo y > /dev/tty; echo 'Go on?'; read line; echo ended
    """
    with on_terminal(overlay.shutfast, *overlay.options, "--", "sh", "-c", script) as terminal:
        terminal.expect("Go on?")
        terminal.type("y\ny\ny\n")
        terminal.expect(QUESTION)
        terminal.type("n\n")
        assert terminal.exit_status() == 0
    shown = terminal.screen.split(b"ended")[-1].decode()
    assert r"+a\u{1b}[2Jb\u{202e}c\xff\rd" in shown
    assert r"name\u{1b}[8m\nfake\xff" in shown
    assert not {"\x1b[2J", "\x1b[8m", "\u202e"} & {
        shown[at : at + size] for at in range(len(shown)) for size in (1, 4)
    }
    assert overlay.project.host("ls") == "a.txt"
    assert len(overlay.listed()) == 1


def test_ctrl_c_at_the_question_keeps_the_changes(overlay: Reviewer):
    with on_terminal(overlay.shutfast, *overlay.options, "--", "touch", "b.txt") as terminal:
        terminal.expect(QUESTION)
        terminal.type("\x03")
        assert terminal.exit_status() == 130
    assert overlay.listed()[0]["added"] == ["b.txt"]
