"""Real pip and npm, against an index on loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import printed
from support.needs import SYSTEM_PATH, need, need_program
from support.server import one_user
from support.web import publish_npm_package, publish_wheel

IMPORT = "import greeting; print(greeting.WORD)"


@pytest.fixture
def config(site):
    need(subprocess.run(["/usr/bin/python3", "-c", "import pip"]).returncode == 0, "the system's pip")
    publish_wheel(site)
    publish_npm_package(site)
    return f"""
        network.allow = ["{site.host}"]
        packages = {{ pip_index = "{site.url}/simple", npm_registry = "{site.url}/npm" }}
    """


def install(box, *packages, **fields):
    return box.call("POST", "/packages", {"packages": packages, **fields})


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_pip_and_npm_install_into_a_place_that_lasts(own_server, config, backend):
    need_program("npm")
    api = own_server.start(f'{config}\nbackend = "{backend}"').client()
    box = api.sandbox()
    assert "ModuleNotFoundError" in box.python(IMPORT)["stderr"]
    assert "Successfully installed" in printed(install(box, "greeting==1.0").ok())
    assert printed(box.python(IMPORT)) == "from pip"
    assert "added 1 package" in printed(install(box, "greeting", manager="npm").ok())
    own_server.restart()
    box = own_server.again(api).attach(box.id)
    assert printed(box.python(IMPORT)) == printed(box.sh("greeting")) == "from pip"
    assert printed(box.run(code="console.log(require('greeting').word)", language="javascript")) == "from npm"
    assert "ModuleNotFoundError" in own_server.again(api).sandbox().python(IMPORT)["stderr"]


@one_user
@pytest.mark.parametrize("in_venv", [False, True])
def test_a_workspace_keeps_what_a_run_installed(shutfast, scratch, workspace, config, venv_python, in_venv):
    box = shutfast.with_options("--workspace", workspace, *(["--python", venv_python] if in_venv else []))
    printed(box.sh("python3 -m pip install greeting", "--config", scratch.file("c.toml", config)))
    assert printed(box.python(IMPORT)) == "from pip"


@one_user
def test_an_install_meets_the_gate_and_takes_no_options(own_server, config, site):
    box = own_server.start(config + 'gate.deny = ["pip install"]').client().sandbox()
    assert "pip install" in install(box, "greeting").refusal("denied")
    assert "not a package" in install(box, "--index-url=http://a.invalid").refusal("invalid_request")
    assert "0 `packages`" in install(box).refusal("invalid_request")
    assert site.seen == []


@one_user
def test_an_install_with_no_network_says_what_the_operator_must_do(box):
    assert "network.allow" in install(box, "greeting").refusal("denied")


@one_user
def test_an_index_must_be_allowed_and_have_no_password(shutfast, scratch):
    for url, named in (
        ("https://a.invalid/simple", "network.allow"),
        ("https://u:hunter2@a.invalid", "secret"),
    ):
        said = shutfast.refusal(
            "--config", scratch.file("c.toml", f'packages.pip_index = "{url}"'), "--", "true"
        )
        assert named in said
        assert "hunter2" not in said


@one_user
def test_dbgpts_configure_installs_its_dependencies(own_server, config):
    api, task = own_server.start(config).client(), {"user_id": "u", "task_id": "t"}
    api.post("/dbgpt/api/connect", task | {"image_type": "python"}).ok()
    for package, status in ("absent", "error"), ("greeting", "success"):
        answer = api.post("/dbgpt/api/configure", task | {"config_info": {"dependencies": [package]}}).ok()
        assert answer["status"] == status, answer
    request = {"session_id": "u_t", "code_type": "python", "code_content": IMPORT}
    assert api.post("/dbgpt/api/execute", request).ok()["output"] == "from pip\n"


@pytest.fixture
def online(shutfast, scratch, workspace, config):
    return shutfast.with_options("--workspace", workspace, "--config", scratch.file("c.toml", config))


def test_a_venv_that_code_makes_gets_its_own_installs(online, workspace, venv_python):
    box = online.with_options("--python", venv_python)
    printed(box.sh("pip install greeting && python -m venv e && e/bin/pip install greeting"))
    assert len(list(workspace.glob("e/lib/*/site-packages/greeting.py"))) == 1
    assert len(list(workspace.glob(".packages/lib/*/site-packages/greeting.py"))) == 1


@one_user
def test_a_venv_without_pip_installs_in_the_workspace_or_in_itself_if_it_is_writable(
    online, scratch, workspace
):
    venv = scratch.path / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True, env={})
    scratch.own_tree(venv)
    box = online.with_options("--python", venv / "bin/python")
    assert printed(box.sh(f"python -m pip -q install greeting && python -c '{IMPORT}'")) == "from pip"
    assert list(venv.glob("lib/*/site-packages/greeting.py")) == []
    shutil.rmtree(workspace / ".packages")
    printed(box.sh("python -m ensurepip && python -m pip install greeting", "--write", venv))
    assert len(list(venv.glob("lib/*/site-packages/greeting.py"))) == 1


@one_user
def test_uv_from_a_home_folder_uses_the_configured_index(online, scratch):
    built = Path(sys.prefix, "bin/uv")
    need(built.exists(), "the uv that scripts/test installs")
    uv = Path(shutil.copy(built, scratch.folder("home/.local/bin")))
    box = online.with_env(PATH=f"{uv.parent}:{SYSTEM_PATH}")
    assert printed(box.sh("uv -q venv e && uv -q pip install -p e greeting && e/bin/greeting")) == "from pip"
