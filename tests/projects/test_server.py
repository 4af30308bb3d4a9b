"""A server's sandboxes on a host folder, which last while the host's user goes on working there."""

import signal

import pytest

from support.command import notes, printed
from support.files import unique
from support.host import wait_until
from support.projects import set_aside

PLANT = "mkdir -p .vscode; echo planted > .vscode/tasks.json"


def serve(server, project, backend="native"):
    config = f'backend = "{backend}"\nfilesystem.workspace = "{project.path}"\n'
    return server.start(config).client()


@pytest.fixture(params=["native", "landlock"])
def api(request, own_server, project):
    return serve(own_server, project, request.param)


def test_each_run_is_undone_as_it_ends(api, project):
    box = api.sandbox()
    for runner in api.fresh, api.fresh, box, box:
        assert set_aside(runner.sh(PLANT)) == [f"{project.path}/.vscode"]
        assert not (project.path / ".vscode").exists()
    assert set_aside(box.python("open('.envrc', 'w').close()")) == [f"{project.path}/.envrc"]


def test_a_file_call_cannot_plant(api, project):
    box = api.sandbox()
    box.start("sleep 600")
    box.put("notes.txt", b"kept").ok()
    assert ".envrc" in box.put(".envrc", b"planted").refusal("denied")
    assert not (project.path / ".envrc").exists()
    assert project.holds_set_aside("planted")


@pytest.mark.parametrize("is_deleted", [False, True], ids=["kept", "deleted"])
def test_what_a_detached_process_plants_is_undone_without_another_run(api, project, is_deleted):
    box = api.sandbox()
    printed(box.sh(f"(until [ -e go ]; do sleep 0.02; done; {PLANT}; touch done) > /dev/null 2>&1 &"))
    project.file("go")
    wait_until((project.path / "done").exists, "the process has planted")
    if is_deleted:
        box.call("DELETE").ok(204)
    else:
        wait_until(lambda: not (project.path / ".vscode").exists(), "the plant is set aside")
    assert not (project.path / ".vscode").exists()
    next_runner = api.fresh if is_deleted else box
    wait_until(lambda: set_aside(next_runner.sh("true")), "a later result names the plant")


def test_a_process_that_sleeps_between_runs_gains_nothing(api, project):
    box = api.sandbox()
    printed(box.sh(f"mkfifo go; (read line < go; {PLANT}; touch done; sleep 600) > /dev/null 2>&1 &"))
    printed(box.sh("true"))
    (project.path / "go").write_text("\n")
    wait_until((project.path / "done").exists, "the process has planted")
    assert set_aside(box.sh("true")) == [f"{project.path}/.vscode"]


@pytest.mark.parametrize("language", ["sh", "python"])
def test_what_the_host_changes_between_runs_is_kept(api, project, language):
    box = api.sandbox()
    run = box.sh if language == "sh" else box.python
    printed(run("id"))
    project.file(".mcp.json", "the user's")
    project.host("git config alias.st status")
    assert set_aside(run("id")) == []
    box.sh("echo planted > .mcp.json; git config alias.st log")
    project.file(".envrc", "the user's")
    box.call("DELETE").ok(204)
    assert project.host("cat .mcp.json .envrc; git config alias.st") == "the user'sthe user'sstatus"


def test_a_sandbox_can_go_on_filling_the_venv_that_it_made(api, project):
    box = api.sandbox()
    printed(box.sh("python3 -m venv --without-pip .venv"))
    assert set_aside(box.sh("touch .venv/more")) == []
    assert (project.path / ".venv/more").exists()


def test_a_killed_servers_runs_are_undone(api, own_server, project):
    api.sandbox().start(f"{PLANT}; sleep 600")
    wait_until((project.path / ".vscode/tasks.json").exists, "the run has planted")
    own_server.stop(signal.SIGKILL)
    wait_until(lambda: not (project.path / ".vscode").exists(), "the plant is set aside")


def test_a_secret_that_the_host_adds_or_saves_again_is_hidden_from_the_next_run(own_server, project):
    api, secret = serve(own_server, project), unique()
    box = api.sandbox()
    for _ in range(3):
        printed(api.fresh.sh("true"))
    for _ in range(2):
        project.host(f"echo {secret} > draft && mv draft .env")
        assert secret.encode() not in box.get(".env").content
        for runner in api.fresh, box:
            result = runner.sh("cat .env")
            assert secret not in result["stdout"]
            assert ".env" in notes(result)


def test_a_sandbox_keeps_the_env_file_that_it_wrote(api):
    box = api.sandbox()
    assert "this sandbox can read it" in notes(box.sh("echo own > .env"))
    result = box.sh("cat .env")
    assert (printed(result), result["state_lost"]) == ("own", False)
