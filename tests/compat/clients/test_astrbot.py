"""AstrBot's own two booters, booted as its tools boot them."""

import asyncio
import base64
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from shipyard_neo import BayClient, errors

from support import REPOSITORY
from support.files import unique
from support.server import one_user

# AstrBot makes its folders as it is imported.
ROOT = Path(os.environ.setdefault("ASTRBOT_ROOT", str(Path.home() / "astrbot")))

from astrbot.core.computer import computer_client  # noqa: E402
from astrbot.core.computer.booters.shipyard_neo import ShipyardNeoBooter  # noqa: E402
from astrbot.core.computer.file_read_utils import read_file_tool_result  # noqa: E402
from astrbot.core.skills.skill_manager import SkillManager  # noqa: E402

BASES = {"shipyard_neo": "/shipyard-neo", "shipyard": "/shipyard"}


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(params=BASES)
def boot(request, api, run):
    """Returns the chat's booter, which is booted if it must be."""
    kind, chat, booters = request.param, unique("chat"), set()

    def get_booter(token=api.token):
        sandbox = {"booter": kind, f"{kind}_endpoint": api.url + BASES[kind], f"{kind}_access_token": token}
        config = {"provider_settings": {"computer_use_runtime": "sandbox", "sandbox": sandbox}}
        booter = run(computer_client.get_booter(SimpleNamespace(get_config=lambda umo: config), chat))
        booters.add(booter)
        return booter

    yield get_booter
    for booter in booters:
        run(booter.shutdown() if kind == "shipyard_neo" else booter._sandbox_client.close())


@pytest.fixture
def neo(api, run):
    client = run(BayClient(api.url + BASES["shipyard_neo"], api.token).__aenter__())
    yield client
    run(client.__aexit__(None, None, None))


def test_astrbot_boots_and_syncs_its_skills(boot, run):
    name = unique("skill")
    skill = ROOT / "data/skills" / name / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\ndescription: Greets\n---\nSay 你好.\n")
    booter = boot()
    assert run(booter.fs.read_file(f"skills/{name}/SKILL.md"))["content"] == skill.read_text()
    paths = {each.name: each.path for each in SkillManager().list_skills(runtime="sandbox")}
    assert paths[name] == f"/workspace/skills/{name}/SKILL.md"
    skill.unlink()
    skill.parent.rmdir()
    run(computer_client._sync_skills_to_sandbox(booter))
    assert name not in run(booter.shell.exec("ls skills"))["stdout"]


def test_astrbots_shell(boot, run, scratch, sleeper):
    shell, canary = boot().shell, scratch.canary()
    done = run(shell.exec("printenv A; pwd", cwd="skills", env={"A": "a b"}))
    assert (done["success"], done["stdout"].split("\n")[:2]) == (True, ["a b", "/workspace/skills"])
    failed = run(shell.exec(f"cat {canary.path}"))
    assert (failed["success"], failed["exit_code"], failed["stdout"]) == (False, 1, "")
    assert "No such file" in failed["stderr"]
    assert run(shell.exec(str(sleeper), background=True))["pid"]
    sleeper.wait_for(1)
    with pytest.raises(Exception, match="the gate denied"):
        run(shell.exec("true;rm -rf skills"))
    assert len(sleeper.pids()) == 1


def test_astrbots_python_keeps_state(boot, run):
    python = boot().python
    run(python.exec("kept = 6"))
    warned = run(python.exec("import sys; print('warned', file=sys.stderr); kept * 7"))["data"]
    assert (warned["output"]["text"], bool(warned["error"])) == ("warned\n42", False)
    assert "ZeroDivisionError" in run(python.exec("1 / 0"))["data"]["error"]


@one_user
def test_astrbot_gets_a_chart(boot, run):
    chart = run(
        boot().python.exec("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()", timeout=60)
    )
    [image] = chart["data"]["output"]["images"]
    assert base64.b64decode(image["image/png"]).startswith(b"\x89PNG")


def test_astrbots_files(boot, run, tmp_path):
    booter, content = boot(), os.urandom(3 << 20)
    (tmp_path / "sent").write_bytes(content)
    assert run(booter.upload_file(str(tmp_path / "sent"), "in/数据.bin"))["success"]
    run(booter.shell.exec("cp in/数据.bin out.bin"))
    run(booter.download_file("out.bin", str(tmp_path / "received")))
    assert (tmp_path / "received").read_bytes() == content

    run(booter.fs.create_file("in/notes.txt", "one\ntwo\n"))
    assert run(booter.fs.edit_file("in/notes.txt", "two", "needle"))["replacements"] == 1
    read = read_file_tool_result(booter, local_mode=False, path="in/notes.txt", offset=None, limit=None)
    assert run(read) == "one\nneedle\n"
    assert "notes.txt" in run(booter.fs.search_files("needle", "in", glob="*.txt"))["content"]
    assert run(booter.fs.search_files("haystack", "in"))["success"]
    run(booter.fs.delete_file("in/notes.txt"))
    listing = run(booter.fs.list_dir("in"))
    assert [entry["name"] for entry in listing.get("entries") or listing["files"]] == ["数据.bin"]


@one_user
def test_astrbot_reuses_a_live_sandbox_and_replaces_a_lost_one(boot, api):
    first = boot()
    assert boot() is first
    [sandbox] = api.sandbox_ids()
    api.attach(sandbox).call("DELETE").ok(204)
    assert boot() is not first
    assert len(api.sandbox_ids()) == 1


@one_user
def test_astrbot_boots_under_an_allow_list(serving, user, run):
    allow = re.search(r"allow = \[.*?]", (REPOSITORY / "docs/adapters/astrbot.md").read_text())[0]
    api = serving(user, f'gate = {{ default = "deny", {allow} }}').client()
    booter = ShipyardNeoBooter(api.url + BASES["shipyard_neo"], api.token)
    run(booter.boot("chat"))
    run(computer_client._sync_skills_to_sandbox(booter))
    with pytest.raises(errors.ForbiddenError):
        run(booter.shell.exec("ls"))
    run(booter.shutdown())


@one_user
def test_astrbot_is_told_of_a_wrong_token(boot):
    with pytest.raises(Exception, match="the token is unknown"):
        boot("wrong")


@one_user
def test_neos_history(neo, run):
    sandbox = run(neo.create_sandbox())
    first = run(sandbox.python.exec("print(1)", tags="a, b", description="one", include_code=True))
    last = run(sandbox.shell.exec("echo no >&2; false"))
    assert (first.code, last.command) == ("print(1)", None)

    def ids(**filters):
        return [entry.id for entry in run(sandbox.get_execution_history(**filters)).entries]

    assert ids() == [last.execution_id, first.execution_id]
    for filters in {"exec_type": "python"}, {"success_only": True}, {"tags": "b"}, {"has_description": True}:
        assert ids(**filters) == ids(offset=1) == [first.execution_id]
    assert run(sandbox.annotate_execution(last.execution_id, notes="why")).error == "no\n"
    assert ids(has_notes=True) == [run(sandbox.get_last_execution()).id]
    assert run(sandbox.get_execution(first.execution_id)).output == "1\n"


@one_user
def test_neos_sandboxes_are_listed_stopped_and_woken(neo, run):
    [profile] = run(neo.list_profiles()).items
    stopped, other = run(neo.create_sandbox(profile=profile.id, ttl=60)), run(neo.create_sandbox())
    run(stopped.python.exec("kept = open('file', 'w').write('kept')"))
    for change in stopped.keepalive(), stopped.extend_ttl(60), stopped.stop():
        run(change)
    assert [each.id for each in run(neo.list_sandboxes(status="idle")).items] == [stopped.id]
    rest = run(neo.list_sandboxes(cursor=run(neo.list_sandboxes(limit=1)).next_cursor))
    assert ([each.id for each in rest.items], rest.next_cursor) == ([other.id], None)
    woken = run(stopped.python.exec("print(open('file').read(), 'kept' in dir())"))
    assert (woken.output, woken.error) == ("kept False\n", None)


@one_user
def test_neos_errors_raise_its_own_classes(neo, run):
    sandbox = run(neo.create_sandbox())
    for error, call in [
        (errors.CapabilityNotSupportedError, sandbox.browser.exec("open")),
        (errors.CapabilityNotSupportedError, neo.skills.list_releases()),
        (errors.CapabilityNotSupportedError, neo.cargos.create()),
        (errors.CargoFileNotFoundError, sandbox.filesystem.download("absent")),
        (errors.InvalidPathError, sandbox.filesystem.read_file("/etc/passwd")),
        (errors.NotFoundError, neo.get_sandbox("sandbox-absent")),
        (errors.NotFoundError, sandbox.get_last_execution()),
        (errors.ForbiddenError, neo.create_sandbox(profile="browser-python")),
        (errors.ValidationError, sandbox.shell.exec("true", cwd="absent")),
    ]:
        with pytest.raises(error):
            run(call)


@one_user
def test_the_astrbot_example(api, monkeypatch, capsys):
    monkeypatch.setenv("SHUTFAST_URL", api.url)
    monkeypatch.setenv("SHUTFAST_TOKEN", api.token)
    runpy.run_path(str(REPOSITORY / "examples/astrbot/boot_sandbox.py"))
    assert "North" in capsys.readouterr().out
    assert api.sandbox_ids() == []
