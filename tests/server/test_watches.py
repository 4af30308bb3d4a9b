"""File watches."""

from contextlib import ExitStack

from support.host import wait_until


def changes_until(events, last):
    """The changes before the creation of `last`, as `TYPE PATH`, with no repeats in a row."""
    seen = []
    for name, data in events:
        change = f"{data['type']} {data['path']}" if name == "change" else name
        if change == f"created {last}":
            return seen
        if seen[-1:] != [change]:
            seen.append(change)
    raise AssertionError(f"the stream ended after {seen}")


def try_watch(box, **query):
    return box.call("GET", "/files/watch", **query)


def test_a_watch_reports_each_kind_of_change_in_its_own_folder(box):
    box.sh("mkdir -p top/inner")
    with box.watch(path="top") as events:
        box.sh("cd top; echo x >a; chmod 600 a; mv a b; rm b; touch inner/unseen ../unseen; mkdir end")
        assert changes_until(events, "end") == [
            *("created a", "modified a", "attributes a", "renamed a", "created b", "removed b")
        ]
        box.put(b"top/\xff", b"").ok()
        assert next(events) == ("change", {"type": "created", "path": "\ufffd", "path_base64": "/w=="})


def test_an_upload_shows_no_temporary_name(box):
    with box.watch() as events:
        box.put("file", b"first").ok()
        box.sh("mkdir between")
        box.put("file", b"second").ok()
        box.sh("mkdir end")
        assert changes_until(events, "between") == ["created file", "attributes file", "modified file"]
        assert changes_until(events, "end") == ["modified file"]


def test_a_recursive_watch_follows_folders_that_come_move_and_go(box):
    box.sh("mkdir -p top/old/deep outside; ln -s ../outside top/link")
    with box.watch(path="top", recursive="true") as events:
        box.sh("mkdir top/old/deep/seen outside/unseen; mkdir -p top/new/a/b/c")
        assert changes_until(events, "new/a/b/c")[:2] == ["created old/deep/seen", "created new"]
        box.sh("mv top/old top/moved; mv top/new gone")
        box.sh("mkdir gone/a/unseen top/moved/deep/end")
        assert changes_until(events, "moved/deep/end")[-3:] == ["renamed old", "created moved", "renamed new"]
        box.sh("mv top elsewhere")
        assert "removed or moved" in list(events)[-1][1]["error"]["message"]


def test_a_watch_has_only_the_workloads_rights(box):
    # In the workspace, an ordinary user's server unlocks a folder for a moment whenever it measures the disk.
    box.sh("touch file; cd /tmp; mkdir -p open closed/inner; chmod 300 closed")
    for path in "/tmp/closed", "/proc", "/proc/self/fd":
        try_watch(box, path=path).refusal("denied")
    try_watch(box, path="absent").refusal("not_found")
    try_watch(box, path="file").refusal("invalid_request")
    with box.watch(path="/tmp", recursive="true") as events:
        assert box.sh("cd /tmp; mkdir closed/secret closed/inner/secret open/end")["exit_code"] == 0
        assert changes_until(events, "open/end") == []


def test_only_the_tenant_can_watch(server, api, stranger, box):
    try_watch(server.anonymous.attach(box.id)).refusal("unauthorized")
    try_watch(server.client(api.tenant, "--role", "approve").attach(box.id)).refusal("denied")
    try_watch(stranger.attach(box.id)).refusal("not_found")
    try_watch(box, unheard_of=1).refusal("invalid_request")


def test_watches_are_limited_take_no_process_and_end_with_their_caller_or_sandbox(box):
    with box.watch() as kept:
        with ExitStack() as stack:
            for _ in range(31):
                stack.enter_context(box.watch())
            assert "32 watches" in try_watch(box).refusal("quota_exceeded")
            assert box.processes() == []
        wait_until(lambda: try_watch(box, path="absent").status == 404, "there is room for a watch")
        box.call("DELETE").ok(204)
        assert [(name, data["error"]["code"]) for name, data in kept] == [("error", "sandbox_lost")]


def test_a_reader_that_is_behind_holds_up_no_code_and_is_told(box):
    flood = """
        import os
        files = [os.open(letter * 250, os.O_CREAT | os.O_WRONLY) for letter in "ab"]
        for count in range(200_000):
            os.pwrite(files[count % 2], b"x", 0)
    """
    with box.watch() as events:
        assert box.python(flood)["exit_code"] == 0
        assert any(name == "overflow" for name, _ in events)
