"""A cancel and the timeout both apply while a run's files are being written."""

import pytest

from support.client import Reply
from support.command import ending, notes, printed
from support.host import wait_until
from support.server import one_user

FILES = [{"path": f"files/{number}", "content": "x"} for number in range(1000)]
MARK = {"command": ["touch", "marker"]}


def written(server, box):
    return len(list((server.state / "workspaces" / box.id).glob("files/[0-9]*")))


@pytest.mark.parametrize("how", ["cancel", "hang up"])
def test_a_run_cancelled_while_its_files_are_written_never_starts(server, api, box, how):
    with box.send(files=FILES, **MARK) as connection:
        wait_until(lambda: written(server, box), "the first file is written")
        (run,) = box.in_progress()
        if how == "cancel":
            assert api.cancel(run["id"]) == Reply.read(connection).ok()
    result = api.wait(run["id"])
    assert ending(result) == ("cancelled", 137)
    assert "never started" in notes(result)
    assert written(server, box) < len(FILES)
    assert box.names() == ["files"]
    printed(box.run(files=FILES[:3], **MARK))
    assert box.names() == ["files", "marker"]


@one_user
def test_writing_files_counts_toward_the_timeout(runner):
    result = runner.sh("echo ran", files=FILES, limits={"timeout": "20ms"})
    assert (ending(result), result["stdout"]) == (("timeout", 124), "")
    assert "never started" in notes(result)
    assert "20ms" in notes(result)
    assert printed(runner.sh("echo ran", files=FILES[:3])) == "ran"


@one_user
def test_a_stream_whose_program_never_starts_still_has_its_events(box):
    with box.stream(files=FILES, limits={"timeout": "20ms"}, **MARK) as events:
        assert [name for name, _ in events] == ["started", "result"]
    assert "marker" not in box.names()
