"""Notes use the words of the entrance, and tell only the operator what the host has."""

import re
import signal

import pytest

import shutfast
from shutfast._lifecycle import Lifecycle
from shutfast._modes import BLOCKING, run_blocking
from shutfast._operations import Operations
from support import web


def keywords_in(note: str) -> dict:
    return eval(f"dict({re.search(r' with ([a-z_]+=.*[]}])', note)[1]})")


def test_a_private_servers_fixes_are_keywords_that_work(scratch, monkeypatch):
    canary = scratch.canary("home/data/sales.csv")
    monkeypatch.setenv("HOME", str(scratch.path / "home"))
    with web.site() as site:
        for code, output in [
            (f"import urllib.request as web; print(web.urlopen('{site.url}').read().decode())", "hello"),
            (f"print(open('{canary.path}').read())", canary.secret),
        ]:
            [note] = shutfast.run(code).notes
            assert shutfast.run(code, **keywords_in(note)).stdout.strip() == output


def test_a_cell_and_a_file_call_are_explained(scratch):
    folder = scratch.folder("data")
    canary = scratch.canary()
    with shutfast.Sandbox(read=[folder]) as box:
        assert keywords_in(*box.run(f"open('{canary.path}')").notes) == {"read": [str(canary.path)]}
        assert box.run("1 / 0").notes == box.run(f"open('{canary.path}.tpyo')").notes == []
        with pytest.raises(shutfast.NotFoundError, match=r"read=\["):
            box.read_file(canary.path)
        with pytest.raises(shutfast.DeniedError) as denied:
            box.write_file(folder / "new", "x")
    with shutfast.Sandbox(read=[folder], **keywords_in(denied.value.remedy)) as box:
        box.write_file(folder / "new", "x")
    assert (folder / "new").read_text() == "x"


def test_a_relative_path_is_looked_for_in_the_callers_present_folder(scratch, monkeypatch):
    canary = scratch.canary("project/sales.csv")
    assert shutfast.run("open('sales.csv')").notes == []
    monkeypatch.chdir(canary.path.parent)
    assert keywords_in(*shutfast.run("open('sales.csv')").notes) == {"read": [str(canary.path)]}


def test_limits_and_refusals_are_named_as_keywords():
    assert "`output_limit=`" in shutfast.run("print('x' * 2000)", output_limit="1K").notes[0]
    assert "`timeout=`" in shutfast.run("import time; time.sleep(9)", timeout=0.2).notes[0]
    assert 'language="bash"' in shutfast.run(command=["ls -l"]).notes[0]
    with pytest.raises(shutfast.InvalidRequestError, match=r"^`output_limit=`: `lots` is not a size"):
        shutfast.run("1", output_limit="lots")
    with pytest.raises(shutfast.DeniedError, match="`gate=`"):
        shutfast.run(command=["ls"], gate={"deny": ["ls"]})
    with shutfast.Sandbox() as box, pytest.raises(shutfast.DeniedError, match="`allow_hosts=`"):
        box.install("greeting")


def test_a_config_files_fix_is_a_key_that_works(scratch):
    canary = scratch.canary()
    code = f"print(open('{canary.path}').read())"
    [note] = shutfast.run(code, config_file=scratch.file("etc/a.toml")).notes
    assert "operator" not in note
    config = scratch.file("etc/b.toml", note.split("`")[-2])
    assert shutfast.run(code, config_file=config).stdout.strip() == canary.secret


def test_a_tenant_learns_nothing_of_the_hosts_files_and_the_operators_fix_works(serving, scratch):
    server = serving()
    canary = scratch.canary()
    code = f"print(open('{canary.path}').read())"
    [note] = shutfast.run(code).notes
    assert "the operator can" in note
    server.reload(note.split("`")[-2]).ok(204)
    assert shutfast.run(code).stdout.strip() == canary.secret
    server.reload("").ok(204)
    canary.path.unlink()
    assert shutfast.run(code).notes == [note]
    assert shutfast.run("open('tpyo')").notes == shutfast.run("open('/tmp/tpyo')").notes == []


def test_a_model_behind_an_adapter_learns_nothing_of_the_hosts_files(scratch):
    canary = scratch.canary()
    box = Operations(Lifecycle({}), BLOCKING)
    [note] = run_blocking(box.run(f"open('{canary.path}')")).notes
    assert "the operator can show it with read=[" in note
    canary.path.unlink()
    assert run_blocking(box.run(f"open('{canary.path}')")).notes == [note]
    run_blocking(box.close())


def test_a_timeout_of_none_needs_a_profile_that_has_it(shared):
    assert shutfast.run("1", timeout="none", url="").ok
    with pytest.raises(shutfast.InvalidRequestError, match=r"`none` is above the 60s.*`limits\.timeout`"):
        shutfast.run("1", timeout="none")


def test_a_run_that_a_shutdown_cancels_says_so(serving):
    server = serving("server.shutdown_grace = '1ms'")
    result = shutfast.run(
        "print('started', end=''); import time; time.sleep(60)",
        on_stdout=lambda _: server.process.send_signal(signal.SIGTERM),
    )
    assert (result.outcome, "shutting down" in result.notes[0]) == ("cancelled", True)
