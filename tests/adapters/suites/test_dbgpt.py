"""DB-GPT's own tool functions, after `install()`."""

import asyncio
import importlib.util
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from dbgpt_sandbox.sandbox.execution_layer import local_runtime
from dbgpt_sandbox.sandbox.execution_layer.base import ExecutionStatus, SessionConfig

import shutfast.dbgpt
from shutfast import IsolationUnavailableError
from support import REPOSITORY
from support.files import unique
from support.listeners import listen
from support.syscalls import without_any_back_end

wait = asyncio.run
CSV = "region,units\nNorth,40\nSouth,2\n"


@pytest.fixture(scope="module")
def app(public_folder):
    """DB-GPT, imported before `install()`. It reads its folders from the environment as it is imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DBGPT_HOME", str(public_folder / "dbgpt"))
        patch.setenv("DBGPT_SKILLS_DIR", str(public_folder / "dbgpt/skills"))
        from dbgpt.agent.skill.manage import initialize_skill
        from dbgpt.component import SystemApp
        from dbgpt.configs.model_config import PILOT_PATH, SKILLS_DIR, STATIC_MESSAGE_IMG_PATH
        from dbgpt_app.openapi.api_v1 import tools
        from dbgpt_app.openapi.api_v1.subagent.react_tools import make_react_tools

        initialize_skill(SystemApp())
        folders = {
            "pilot": Path(PILOT_PATH),
            "skills": Path(SKILLS_DIR),
            "images": Path(STATIC_MESSAGE_IMG_PATH),
        }
        yield SimpleNamespace(tools=tools, subagent_tools=make_react_tools, **folders)


class Conversation:
    """The main agent's and a subagent's tools, each wrapped to take Python code and give its text."""

    def __init__(self, app, upload):
        self.app, self.upload = app, upload
        self.state = {"conv_id": unique("conversation"), "file_path": str(upload)}
        self.folder = app.pilot / "tmp" / self.state["conv_id"]
        self.main = {
            "code_interpreter": app.tools.make_code_interpreter(self.state),
            "shell_interpreter": app.tools.make_shell_interpreter(self.state),
            "execute_skill_script_file": app.tools.make_execute_skill_script_file(self.state),
        }
        self.subagent = app.subagent_tools(self.state)

    def chunks(self, tool, code):
        agent, name = tool.split()
        function = getattr(self, agent)[name]
        if name == "execute_skill_script_file":
            return json.loads(wait(function(self.skill(code), "job.py", {})))["chunks"]
        shell = name == "shell_interpreter"
        return json.loads(wait(function(f"python - <<'END'\n{code}\nEND" if shell else code)))["chunks"]

    def say(self, tool, code):
        return "\n".join(each["content"] for each in self.chunks(tool, code) if each["output_type"] == "text")

    def shell(self, line):
        return json.loads(wait(self.main["shell_interpreter"](line)))["chunks"][1]["content"]

    def skill(self, code):
        scripts = self.app.skills / unique("skill") / "scripts"
        scripts.mkdir(parents=True)
        (scripts / "job.py").write_text(code)
        return scripts.parent.name


TOOLS = [
    f"{agent} {name}"
    for agent in ("main", "subagent")
    for name in ("code_interpreter", "shell_interpreter", "execute_skill_script_file")
]
every_tool = pytest.mark.parametrize("tool", TOOLS)


@pytest.fixture
def chat(app, scratch):
    conversation = Conversation(app, scratch.file("uploads/sales.csv", CSV))
    shutfast.dbgpt.install()
    return conversation


@every_tool
def test_code_reads_its_csv_and_leaves_no_marker_on_the_host(either, chat, tool):
    marker = Path("/tmp", unique("marker"))
    code = f"""
import csv
total = sum(int(row["units"]) for row in csv.DictReader(open("{chat.upload}")))
open("{marker}", "w").write("x")
open("total.txt", "w").write(str(total))
print("total", total)
"""
    assert "total 42" in chat.say(tool, code)
    assert not marker.exists()
    assert (chat.folder / "total.txt").read_text() == "42"


BARE = """
import asyncio, shutfast.dbgpt
try:
    {install}
except shutfast.IsolationUnavailableError:
    print("install refused")
from dbgpt_sandbox.sandbox.execution_layer import base, local_runtime
from dbgpt.util.code_utils import execute_code
session = asyncio.run(local_runtime.LocalRuntime().create_session("s", base.SessionConfig(language="bash")))
print(asyncio.run(session.execute("touch {folder}/shell")).status.value)
try:
    execute_code("touch {folder}/agent", lang="sh", work_dir="work", use_docker=False)
except shutfast.IsolationUnavailableError:
    print("agent refused")
"""


def test_with_no_back_end_nothing_runs_even_if_the_error_is_ignored(program, workspace):
    broken = without_any_back_end()
    printed = program(BARE.format(install="shutfast.dbgpt.install()", folder=workspace), under=broken)
    assert printed.endswith("install refused\nerror\nagent refused\n")
    assert list(workspace.iterdir()) == []
    program(BARE.format(install="pass", folder=workspace), under=broken)
    assert sorted(path.name for path in workspace.iterdir()) == ["agent", "shell"]


@every_tool
def test_with_no_server_a_tool_says_so_and_runs_nothing(chat, tool, workspace, monkeypatch):
    monkeypatch.setenv("SHUTFAST_URL", "not a URL")
    monkeypatch.setenv("SHUTFAST_TOKEN", "any")
    assert "server's URL" in chat.say(tool, f"open('{workspace}/ran', 'w')")
    assert list(workspace.iterdir()) == []


@every_tool
def test_code_has_no_key_no_host_file_and_no_network_unless_granted(chat, tool, scratch, monkeypatch):
    key, canary = unique(), scratch.canary()
    monkeypatch.setenv("MODEL_KEY", key)
    with listen("tcp", scratch.path) as listener:
        code = f"""
import os, socket
print(os.environ.get("MODEL_KEY"), os.path.exists("{canary.path}"), flush=True)
{listener.dial}"""
        assert "None False" in chat.say(tool, code)
        assert not listener.was_reached()
        shutfast.dbgpt.install(read=[canary.path], env={"MODEL_KEY": key}, waive=["network"])
        assert f"{key} True" in chat.say(tool, code)
        assert listener.was_reached()


def test_the_back_end_is_visible_before_and_after_a_run(chat):
    runtime = local_runtime.LocalRuntime()
    assert (
        shutfast.dbgpt.install()["isolation"]
        == wait(runtime.health_check())["enforcement"]["isolation"]
        == "full"
    )
    assert (runtime.supports_language("python"), runtime.supports_language("cobol")) == (True, False)
    session = wait(runtime.create_session("one", SessionConfig(timeout=2, max_memory=64 << 20)))
    assert wait(session.execute("open('kept', 'w').write('42')")).status is ExecutionStatus.SUCCESS
    assert wait(session.execute("print(open('kept').read())")).output == "42\n"
    assert wait(session.execute("import time; time.sleep(9)")).status is ExecutionStatus.TIMEOUT
    hungry = "import time; held = b'x' * (200 << 20); time.sleep(1)"
    assert wait(session.execute(hungry)).status is ExecutionStatus.RESOURCE_LIMIT
    assert wait(session.get_status())["enforcement"]["backend"] == "native"
    assert (wait(runtime.list_sessions()), wait(runtime.cleanup_expired_sessions(-1))) == (["one"], 1)
    assert not os.path.exists(session.work_dir)


def test_a_session_that_disables_the_network_is_refused_where_it_is_open(chat):
    session = wait(local_runtime.LocalRuntime().create_session("one", SessionConfig(network_disabled=True)))
    assert wait(session.execute("1")).exit_code == 0
    shutfast.dbgpt.install(waive=["network"])
    assert "nothing ran" in wait(session.execute("1")).error


def test_a_chart_reaches_the_app(chat):
    code = (
        "import matplotlib.pyplot as plt; pd.read_csv(FILE_PATH).plot(); plt.savefig(PLOT_DIR + '/chart.png')"
    )
    [url] = [each["content"] for each in chat.chunks(TOOLS[0], code) if each["output_type"] == "image"]
    assert (chat.app.images / Path(url).name).read_bytes().startswith(b"\x89PNG")


def test_quick_analysis_and_several_uploads(chat, scratch):
    assert "North" in wait(chat.app.tools.make_execute_analysis(chat.state)())
    second = scratch.canary("uploads/second")
    chat.state["files_json_path"] = str(
        scratch.file("uploads/files.json", json.dumps({"b": str(second.path)}))
    )
    assert chat.say(TOOLS[0], "print(open(json.load(open(FILES_JSON))['b']).read())") == second.secret


def test_a_skill_has_its_own_files_and_cannot_change_them(chat):
    name = chat.skill("import helper, os; os.remove(helper.__file__); print(helper.ANSWER)")
    helper = chat.app.skills / name / "scripts/helper.py"
    helper.write_text("ANSWER = 6 * 7")
    assert "42" in wait(chat.main["execute_skill_script_file"](name, "job.py", {}))
    assert helper.exists()


def test_a_skills_folder_is_never_written_whatever_the_output_folder(chat):
    from dbgpt.agent.skill.manage import get_skill_manager

    name = chat.skill(
        "import helper, os; os.remove(helper.__file__); open(helper.__file__ + 'x', 'w'); open('out', 'w')"
        "; print(6 * 7)"
    )
    scripts = chat.app.skills / name / "scripts"
    (scripts / "helper.py").touch()
    for output in None, str(chat.app.skills):
        assert "42" in wait(get_skill_manager().execute_skill_script_file(name, "job.py", {}, output))
        assert sorted(path.name for path in scripts.iterdir()) == ["helper.py", "job.py"]
    assert (chat.app.skills / "out").exists()


def test_granted_skills_can_be_run_from_the_shell_too(chat):
    name = chat.skill("print(6 * 7)")
    line = f"python {chat.app.skills / name}/scripts/job.py"
    assert "No such file" in chat.shell(line)
    shutfast.dbgpt.install(read=[chat.app.skills])
    assert chat.shell(line) == "42"
    assert "42" in wait(chat.main["execute_skill_script_file"](name, "job.py", {}))


def test_the_model_cannot_name_a_host_folder_as_a_skill(chat, scratch):
    canary = scratch.canary("host/scripts/canary")
    scratch.file("host/scripts/job.py", f"print(open('{canary.path}').read())")
    outside, run = (
        os.path.relpath(scratch.path / "host", chat.app.skills),
        chat.main["execute_skill_script_file"],
    )
    inside = chat.skill("print('ran')")
    assert "ran" in wait(run(inside, "job.py", {}))
    for names in (
        (outside, "job.py"),
        (str(scratch.path / "host"), "job.py"),
        (inside, f"../../{outside}/scripts/job.py"),
    ):
        assert "outside the skill's folder" in wait(run(*names, {}))


@every_tool
def test_a_conversations_id_cannot_name_a_host_folder(chat, tool, scratch):
    canary = scratch.canary()
    chat.state["conv_id"] = str(canary.path.parent)
    assert "leads out of its folder" in chat.say(tool, "print(open('canary').read())")


def test_the_folder_keeps_what_the_code_did_to_it(chat):
    chat.shell("mkdir -p d/e empty; echo 1 > d/e/f; touch gone kind; echo 'echo 4' > tool; chmod +x tool")
    untouched = (chat.folder / "tool").stat().st_mtime_ns
    assert chat.shell("cat d/e/f; ./tool; rm gone kind; mkdir kind; echo 5 > d/e/f") == "1\n4"
    names = sorted(str(path.relative_to(chat.folder)) for path in chat.folder.rglob("*"))
    assert names == ["d", "d/e", "d/e/f", "empty", "kind", "tool"]
    assert ((chat.folder / "d/e/f").read_text(), (chat.folder / "kind").is_dir()) == ("5\n", True)
    assert (chat.folder / "tool").stat().st_mtime_ns == untouched


def test_code_leaves_no_link_for_the_app_to_follow(chat, scratch):
    canary = scratch.canary()
    made = f"ln -s {canary.path} _run.py; mkfifo pipe; touch plain; chmod 777 plain; ls | wc -l"
    assert chat.shell(made) == "3"
    assert [(path.name, stat.S_IMODE(path.lstat().st_mode)) for path in chat.folder.iterdir()] == [
        ("plain", 0o755)
    ]
    chunks = chat.chunks(TOOLS[0], f"os.symlink('{canary.path}', 'chart.png')")
    assert [each for each in chunks if each["output_type"] == "image"] == []
    assert canary.path.read_text() == canary.secret


def test_code_cannot_take_the_name_of_dbgpts_own_script(chat):
    chat.say(TOOLS[0], "os.remove('_run.py'); os.makedirs('_run.py/in'); os.mkdir('_run.py.d')")
    assert [path.name for path in chat.folder.iterdir()] == ["_run.py.d"]
    assert "42" in chat.say(TOOLS[0], "print(6 * 7)")


def test_a_link_that_was_in_the_folder_is_not_read_or_written_through(chat, scratch):
    canary = scratch.canary()
    chat.folder.mkdir(parents=True)
    (chat.folder / "file").symlink_to(canary.path)
    (chat.folder / "folder").symlink_to(canary.path.parent)
    assert chat.shell("ls | wc -l; mkdir folder; echo x | tee file folder/canary kept > /dev/null") == "0"
    assert (canary.path.read_text(), (chat.folder / "kept").read_text()) == (canary.secret, "x\n")


def test_sparse_files_cannot_fill_the_hosts_disk(chat):
    shutfast.dbgpt.install(disk="8M")
    assert "too large to keep" in chat.shell("truncate -s 6M a b c d")
    assert list(chat.folder.iterdir()) == []
    assert chat.shell("truncate -s 6M a; echo kept") == "kept"


def test_a_large_upload_does_not_use_up_the_shells_memory(chat):
    os.truncate(chat.upload, 270 << 20)
    assert chat.shell(f"wc -c < {chat.upload}") == str(270 << 20)


def test_dbgpts_own_timeout_ends_the_code(chat, sleeper, monkeypatch):
    monkeypatch.setattr(
        sys.modules[chat.app.tools.make_code_interpreter.__module__], "EXECUTION_TIMEOUT_SECONDS", 5
    )

    async def main():
        running = asyncio.create_task(chat.main["code_interpreter"](f"os.system('{sleeper}')"))
        await asyncio.to_thread(sleeper.wait_for, 1)
        assert "timed out" in await running
        await asyncio.to_thread(sleeper.wait_for, 0)

    wait(main())


def test_the_gate_sees_the_code(chat):
    seen = []
    shutfast.dbgpt.install(
        gate={"default": "ask"}, approve=lambda approval: bool(seen.append(approval.request))
    )
    assert "nothing ran" in chat.say(TOOLS[0], "print('the model wrote this')")
    assert "the model wrote this" in seen[0]["code"]


def test_the_code_agent_moves(chat, scratch):
    from dbgpt.agent.expand.actions.code_action import CodeAction

    planted = scratch.folder("outside") / "planted.py"
    blocks = [("python", f"# filename: {planted}\nprint(6 * 7)"), ("sh", "id -un")]
    exit_code, logs = CodeAction().execute_code_blocks(blocks)
    assert (exit_code, logs.split(), planted.exists()) == (0, ["42", "sandbox"], False)


def test_code_agents_share_no_folder(chat):
    from dbgpt.agent.expand.actions.code_action import CodeAction
    from dbgpt.util.code_utils import execute_code

    mine, look = CodeAction(), [("sh", "ls")]
    folder = Path(mine.execute_code_blocks([("sh", "touch mine; pwd")])[1].strip())
    assert mine.execute_code_blocks(look) == (0, "\nmine\n")
    assert CodeAction().execute_code_blocks(look) == (0, "\n")
    assert [execute_code("ls; touch left", lang="sh")[:2] for _ in range(2)] == [(0, "")] * 2
    del mine
    assert not folder.exists()


def test_other_subprocesses_are_left_alone(chat, workspace):
    async def main():
        await (await asyncio.create_subprocess_exec("touch", workspace / "ran")).wait()

    wait(main())
    assert (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("path", "file", "old", "new"),
    [
        (
            "the shell tool",
            "dbgpt_app/openapi/api_v1/tools/shell_interpreter.py",
            "= LocalRuntime()",
            "= Other()",
        ),
        (
            "the Python tool",
            "dbgpt_app/openapi/api_v1/tools/code_interpreter.py",
            "proc.kill()",
            "os.system('')",
        ),
        ("skill scripts", "dbgpt/agent/skill/manage.py", "create_subprocess_exec", "create_subprocess_shell"),
    ],
)
def test_a_path_that_cannot_be_redirected_is_named(chat, scratch, monkeypatch, path, file, old, new):
    package = file.partition("/")[0]
    spec = importlib.util.find_spec(package)
    only_source = lambda _, names: [name for name in names if name in ("static", "__pycache__")]  # noqa: E731
    shutil.copytree(spec.submodule_search_locations[0], scratch.path / package, ignore=only_source)
    monkeypatch.setattr(spec, "submodule_search_locations", [str(scratch.path / package)])
    shutfast.dbgpt.install()
    changed = scratch.path / file
    changed.write_text(changed.read_text().replace(old, new))
    with pytest.raises(IsolationUnavailableError, match=rf"^could not redirect {path} \([^;]*\); install"):
        shutfast.dbgpt.install()


def test_the_launcher_installs_and_then_is_dbgpts_command(program, scratch, monkeypatch):
    monkeypatch.setenv("DBGPT_HOME", str(scratch.path))
    done = subprocess.run(
        [sys.executable, "-m", "shutfast.dbgpt", "start", "--help"], capture_output=True, text=True
    )
    assert (done.returncode, "webserver" in done.stdout) == (0, True), done.stderr
    assert "shutfast: native back end, isolation full" in done.stderr


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/dbgpt/analyse_upload.py")
    assert "North" in printed
    assert "marker on the host: False" in printed
