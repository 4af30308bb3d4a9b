"""DB-GPT's own tool functions, after `install()`."""

import asyncio
import importlib.util
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from dbgpt_sandbox.sandbox.execution_layer import local_runtime
from dbgpt_sandbox.sandbox.execution_layer.base import ExecutionStatus, SessionConfig

import shutfast.dbgpt
from shutfast import IsolationUnavailableError
from support import REPOSITORY
from support.files import unique
from support.hosts import is_filtered
from support.listeners import listen
from support.needs import need_program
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
    session = wait(runtime.create_session("one", SessionConfig(timeout=60, max_memory=64 << 20)))
    assert wait(session.execute("open('kept', 'w').write('42')")).status is ExecutionStatus.SUCCESS
    assert wait(session.execute("print(open('kept').read())")).output == "42\n"
    brief = wait(runtime.create_session("brief", SessionConfig(timeout=1)))
    assert wait(brief.execute("import time; time.sleep(9)")).status is ExecutionStatus.TIMEOUT
    assert wait(runtime.destroy_session("brief"))
    hungry = "import time; held = b'x' * (200 << 20); time.sleep(30)"
    assert wait(session.execute(hungry)).status is ExecutionStatus.RESOURCE_LIMIT
    assert wait(session.get_status())["enforcement"]["backend"] == ("landlock" if is_filtered() else "native")
    wait(runtime.create_session("empty", SessionConfig()))
    assert (wait(runtime.cleanup_expired_sessions(-1)), wait(runtime.list_sessions())) == (1, ["one"])
    assert wait(session.execute("print(open('kept').read())")).output == "42\n"
    assert wait(runtime.destroy_session("one"))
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


def published_by(chat, tool, path, before="", stream="stdout"):
    """The contents of the images that the app publishes when a script prints `path` as its chart."""
    document = {"charts": {"sales": path}, "chunks": [{"output_type": "image", "content": path}]}
    code = f"""# skills/generate_charts.py
import os, sys
{before}
print({json.dumps(document)!r}, file=sys.{stream})
sys.exit({stream == "stderr"})"""
    earlier = set(chat.app.images.glob("*"))
    chat.chunks(tool, code)
    return {image.read_text() for image in set(chat.app.images.glob("*")) - earlier}


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if "code_interpreter" not in tool])
def test_only_what_the_sandbox_made_is_published(chat, scratch, tool, monkeypatch):
    image = scratch.canary("host/private.png").path
    monkeypatch.chdir(image.parent)
    chat.folder.mkdir(parents=True)
    (chat.folder / "link").symlink_to(image.parent)
    climbing = f"{chat.folder}/{os.path.relpath(image, chat.folder)}"
    for path in str(image), climbing, image.name, f"{chat.folder}/link/{image.name}":
        assert published_by(chat, tool, path) == set()
    assert published_by(chat, tool, str(image), stream="stderr") == set()
    assert published_by(chat, tool, f"{chat.folder}/l.png", f"os.symlink('{image}', 'l.png')") == set()
    for path in image, chat.folder / "own.png":
        draw = f"os.makedirs('{path.parent}', exist_ok=True); open('{path}', 'w').write('drawn')"
        assert published_by(chat, tool, str(path), draw) == {"drawn"}


@pytest.mark.parametrize("agent", ["main", "subagent"])
def test_a_scripts_name_cannot_show_a_host_file_as_its_source(chat, scratch, agent):
    canary, skill = scratch.canary(), chat.skill("print('own source')")
    run = getattr(chat, agent)["execute_skill_script_file"]
    assert "print('own source')" in wait(run(skill, "scripts/job.py", {}))
    for name in os.path.relpath(canary.path, chat.app.skills / skill / "scripts"), f"scripts/{canary.path}":
        said = wait(run(skill, name, {}))
        assert (canary.secret in said, "outside the skill's folder" in said) == (False, True)


def test_the_html_tool_publishes_only_the_conversations_files(chat, scratch, workspace):
    canary = scratch.canary()
    shutfast.dbgpt.install(write=[workspace])
    chat.shell(
        f"echo '<p>made</p>' | tee report.html {workspace}/report.html; ln -s {canary.path} {workspace}/l"
    )
    secret = scratch.file(workspace / ".env", canary.secret)
    climbing = chat.folder / os.path.relpath(canary.path, chat.folder)
    main = chat.app.tools.make_html_interpreter(chat.state, str(chat.app.skills))
    for tool in main, chat.subagent["html_interpreter"]:
        for folder in chat.folder, workspace:
            assert "<p>made</p>" in wait(tool(file_path=str(folder / "report.html")))
        for path in canary.path, climbing, workspace / "l", secret:
            said = wait(tool(file_path=str(path)))
            assert (canary.secret in said, "not one of this conversation's" in said) == (False, True)


def test_scripts_names_are_checked_when_dbgpt_is_imported_after_install(program):
    printed = program("""
        import asyncio, sys, shutfast.dbgpt
        shutfast.dbgpt.install()
        print("dbgpt._private.config" in sys.modules)
        from dbgpt.agent.skill.manage import get_skill_manager
        try:
            asyncio.run(get_skill_manager().execute_skill_script_file("skill", "../job.py"))
        except shutfast.DeniedError:
            print("refused")
    """)
    assert printed.split()[-2:] == ["False", "refused"]


def in_folder(folder, line):
    config = SessionConfig(language="bash", working_dir=str(folder))
    session = wait(local_runtime.LocalRuntime().create_session("one", config))
    return wait(session.execute(line))


def test_secrets_in_a_copied_folder_stay_on_the_host_and_are_not_lost(chat, scratch, workspace):
    names = ".env", "sub/.env.local", ".ssh/id", "key.pem", "sub/private/a", ".env.example", "data"
    files = {name: scratch.canary(workspace / name) for name in names}

    def seen():
        output = in_folder(workspace, f"cat {' '.join(names)}").output
        return [name for name, file in files.items() if file.secret in output]

    assert seen() == ["key.pem", "sub/private/a", ".env.example", "data"]
    shutfast.dbgpt.install(hide=["*.pem", "sub/private"], read=[workspace / ".env"])
    assert seen() == [".env", ".env.example", "data"]
    in_folder(workspace, "rm -r sub data; echo x | tee sub key.pem")
    assert [name for name, file in files.items() if not file.path.exists()] == ["data"]
    assert files["key.pem"].path.read_text() == files["key.pem"].secret


@pytest.mark.parametrize(
    "name",
    [
        ".git/hooks/pre-commit",
        ".git/config",
        ".git/commondir",
        "nested/.git/config",
        "linked/.git",
        "bare/HEAD",
        "own-hooks/pre-commit",
        ".vscode/tasks.json",
        ".mcp.json",
        ".envrc",
        "env/lib/planted.pth",
        "lib/module.py",
    ],
)
def test_what_the_host_would_run_is_not_copied_back(chat, scratch, workspace, monkeypatch, name):
    settings = scratch.file(workspace / ".git/config", "[core]\n\thooksPath = own-hooks\n")
    scratch.file(workspace / "env/pyvenv.cfg")
    monkeypatch.syspath_prepend(scratch.folder(workspace / "lib"))
    result = in_folder(workspace, f"mkdir -p $(dirname {name}); echo planted | tee {name} .gitignore")
    assert f"were not kept, such as '{workspace / name}'" in result.error
    holders = [path for path in workspace.rglob("*") if path.is_file() and "planted" in path.read_text()]
    assert holders == [workspace / ".gitignore"]
    in_folder(workspace, "rm -r .git")
    assert settings.exists()


def test_a_commit_is_copied_back(chat, workspace):
    git = f"{need_program('git')} -c user.name=a -c user.email=a@localhost"
    assert in_folder(workspace, f"{git} init -q; touch a; {git} add a; {git} commit -qm first").exit_code == 0
    assert in_folder(workspace, f"{git} log --format=%s").output == "first\n"


def test_a_copy_does_not_change_a_files_other_names(chat, scratch, workspace):
    canary = scratch.canary()
    os.link(canary.path, workspace / "twin")
    in_folder(workspace, "echo changed > twin")
    assert ((workspace / "twin").read_text(), canary.path.read_text()) == ("changed\n", canary.secret)


def test_code_cannot_add_a_host_file_to_the_uploads(chat, scratch):
    canary = scratch.canary()
    chat.state["files_json_path"] = str(scratch.file(chat.folder / "files.json", "{}"))
    chat.shell(f"echo '{json.dumps({'a': str(canary.path)})}' > files.json")
    assert "No such file" in chat.shell(f"cat {canary.path}")


def test_a_working_folder_that_the_app_imports_from_is_refused(chat, workspace, monkeypatch):
    from dbgpt.util.code_utils import execute_code

    monkeypatch.syspath_prepend(workspace)
    assert "imports from it" in execute_code("touch a.py", lang="sh", work_dir=str(workspace))[1]
    assert execute_code("touch a.py", lang="sh", work_dir=str(workspace / "coding"))[0] == 0
    assert list(workspace.rglob("a.py")) == [workspace / "coding/a.py"]


def test_a_write_grant_on_dbgpts_own_folders_is_refused(chat, workspace):
    assert chat.shell("echo ran") == "ran"
    shutfast.dbgpt.install(write=[chat.app.pilot])
    assert "reaches DB-GPT's own" in chat.shell("echo ran")
    shutfast.dbgpt.install(write=[workspace])
    assert chat.shell("echo ran") == "ran"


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


def test_files_are_copied_in_beside_grants(chat, scratch):
    inner = chat.folder / "sub"
    inner.mkdir(parents=True)
    for name in "granted", "copied":
        (inner / name).write_text(name)
    shutfast.dbgpt.install(read=[scratch.file("uploads/other.csv", CSV), inner / "granted"])
    assert chat.shell(f"cat sub/copied {chat.upload} > sub/new && head -1 sub/new") == "copiedregion,units"
    assert (inner / "new").exists()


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
    seconds = sys.modules[chat.app.tools.make_code_interpreter.__module__].EXECUTION_TIMEOUT_SECONDS

    async def main():
        running = asyncio.create_task(chat.main["code_interpreter"](f"os.system('{sleeper}')"))
        await asyncio.to_thread(sleeper.wait_for, 1)
        # The event loop's clock jumps past the timeout.
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + seconds)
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


def test_the_launcher_takes_a_waiver_before_the_arguments_of_dbgpt():
    words = ["--waive", "privileges", "start", "--help"]
    done = subprocess.run([sys.executable, "-m", "shutfast.dbgpt", *words], capture_output=True, text=True)
    assert (done.returncode, "webserver" in done.stdout) == (0, True), done.stderr


def test_the_example_runs(program):
    printed = program(REPOSITORY / "examples/dbgpt/analyse_upload.py")
    assert "North" in printed
    assert "marker on the host: False" in printed
