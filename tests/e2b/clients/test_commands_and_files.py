"""Commands, terminals, files and watches, through E2B's own client."""

import asyncio
import io
import urllib.request

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FilesystemEventType,
    FileType,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)

from support.host import WAIT


def failure(sandbox, script, **options):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(script, **options)
    return raised.value


def test_a_command_has_its_variables_folder_and_exit_code():
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    sandbox.files.make_dir("inner")
    done = sandbox.commands.run("echo $A $B $PWD; echo é >&2", envs={"B": "own"}, cwd="inner")
    assert (done.stdout, done.stderr) == ("sandbox own /home/user/inner\n", "é\n")
    assert failure(sandbox, "exit 3").exit_code == 3
    assert failure(sandbox, "kill -9 $$").exit_code == -1
    assert sandbox.commands.run("python -c 'print(\"x\" * 5_000_000)'").stdout == "x" * 5_000_000 + "\n"
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.3)


def test_a_background_command_is_listed_reached_again_and_killed(sandbox):
    reader = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "b"}, timeout=0)
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], dict(listed.envs)) == (reader.pid, "cat", {"A": "b"})
    reader.disconnect()
    again = sandbox.commands.connect(reader.pid)
    sandbox.commands.send_stdin(reader.pid, "typed")
    assert next(iter(again))[0] == "typed"
    assert sandbox.commands.kill(reader.pid)
    failure(sandbox, f"kill -0 {reader.pid}")
    assert not sandbox.commands.kill(reader.pid)
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(reader.pid)


def test_a_command_whose_sandbox_is_killed_says_so(sandbox):
    sleeper = sandbox.commands.run("sleep 600", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        sleeper.wait()


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"31 101" in b"".join(shown)


def test_root_is_not_pretended_and_other_users_are_unknown(sandbox):
    assert sandbox.commands.run("id -un", user="root").stdout == "user\n"
    assert "ran as `user`" in failure(sandbox, "touch /usr/planted", user="root").error
    with pytest.raises(AuthenticationException, match="no user"):
        sandbox.commands.run("true", user="ada")


def test_files_are_written_described_moved_and_removed(sandbox):
    files = sandbox.files
    written = files.write_files([{"path": "a/b/é.txt", "data": "é"}, {"path": "/tmp/c", "data": b"\xff"}])
    assert [each.path for each in written] == ["/home/user/a/b/é.txt", "/tmp/c"]
    files.write("~/a-z", io.BytesIO(b"x" * 300_000), gzip=True, metadata={"Author": "ada"})
    assert files.read("a-z") == "x" * 300_000
    assert files.read("/tmp/c", format="bytes") == b"\xff"

    moved = files.rename("a-z", "a/z")
    assert (moved.owner, moved.group, moved.permissions) == ("user", "user", "-rw-r--r--")
    assert (moved.size, moved.metadata) == (300_000, {"author": "ada"})
    sandbox.commands.run("ln -s b a/link")
    assert files.get_info("a/link").symlink_target == "/home/user/a/b"
    assert files.get_info("a/b").type == FileType.DIR
    assert [entry.name for entry in files.list("/home/user", depth=3)] == ["a", "b", "é.txt", "link", "z"]

    assert (files.make_dir("new"), files.make_dir("new")) == (True, False)
    files.remove("a")
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(NotFoundException):
        files.read("a/z")


def test_signed_urls_upload_and_download(sandbox):
    urllib.request.urlopen(sandbox.upload_url("signed"), b"content").close()
    with urllib.request.urlopen(sandbox.download_url("signed", use_signature_expiration=600)) as reply:
        assert reply.read() == b"content"


def test_a_polled_watch_has_the_changes_of_calls_that_have_returned(sandbox):
    watch = sandbox.files.watch_dir("", recursive=True)
    sandbox.files.make_dir("inner")
    sandbox.commands.run("rmdir inner")
    seen = [(event.type, event.name) for event in watch.get_new_events()]
    assert seen == [(FilesystemEventType.CREATE, "inner"), (FilesystemEventType.REMOVE, "inner")]
    assert watch.get_new_events() == []
    watch.stop()


def test_the_async_client_streams_a_watch():
    async def first_event():
        sandbox, events = await AsyncSandbox.create(), asyncio.Queue()
        watch = await sandbox.files.watch_dir("/home/user", events.put_nowait)
        await sandbox.commands.run("mkdir made")
        event = await asyncio.wait_for(events.get(), WAIT)
        await watch.stop()
        return event.type, event.name

    assert asyncio.run(first_event()) == (FilesystemEventType.CREATE, "made")
