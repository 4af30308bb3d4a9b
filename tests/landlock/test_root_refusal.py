"""Root's own folders are refused under `landlock`, briefly, with a fix that can be pasted."""

import os
import subprocess
import sys

import pytest

from support import REPOSITORY
from support.hosts import HOSTS
from support.needs import need
from support.users import USERS

pytestmark = pytest.mark.parametrize("user", USERS[:1], ids=str)

PROGRAM = """
import shutfast, sys
try:
    with shutfast.Sandbox({}) as sandbox:
        print(sandbox.run("open('made', 'w')").exit_code)
except shutfast.IsolationUnavailableError as error:
    print(error)
"""


@pytest.fixture
def denied(shutfast, user, workspace):
    need(user.is_root, "root")
    os.chown(workspace, 0, 0)
    return shutfast.under(HOSTS["filtered"])


def test_the_flag_comes_first_and_works(denied, workspace):
    words = ["--workspace", workspace, "--", "touch", "made"]
    message, fix = denied.run(*words).stderr.splitlines()
    assert message == (
        f"shutfast: nothing ran: this needs --waive privileges, because only root can write `{workspace}`"
    )
    assert fix.startswith("  fix: add --waive privileges to ")
    assert not (workspace / "made").exists()
    assert denied.run("--waive", "privileges", *words).status == 0
    assert (workspace / "made").exists()


def test_python_is_given_its_keyword_and_a_config_its_key(denied, scratch, workspace):
    def printed(options):
        env = denied.env | {"PYTHONPATH": str(REPOSITORY / "python"), "SHUTFAST_BIN": str(denied.binary)}
        words = [sys.executable, "-c", PROGRAM.format(options)]
        return subprocess.check_output(
            words, env=env, cwd=denied.env["HOME"], preexec_fn=denied.before_exec, text=True
        )

    keyword = f"workspace={str(workspace)!r}"
    assert printed(keyword).startswith('nothing ran: this needs waive=["privileges"], ')
    assert printed(f'{keyword}, waive=["privileges"]') == "0\n"
    table = f"filesystem.workspace = '{workspace}'\n"
    config = scratch.file("config/shutfast.toml", table)
    assert 'this needs `waive = ["privileges"]`, ' in printed(f"config_file={str(config)!r}")
    config.write_text(f'waive = ["privileges"]\n{table}')
    assert printed(f"config_file={str(config)!r}") == "0\n"


def test_no_waiver_is_offered_where_it_would_not_help(denied, scratch, workspace):
    scratch.given_to(USERS[-1]).own(workspace)
    closed = scratch.file("closed", mode=0o600)
    os.chown(closed, 0, 0)
    said = denied.refusal(
        "--workspace", workspace, "--read", closed, "--", "true", code="isolation_unavailable"
    )
    assert f"code runs as uid {USERS[-1].uid}" in said
    assert "--waive" not in said


def test_a_folder_that_the_owner_cannot_pass_through_is_named(denied, scratch):
    project = scratch.given_to(USERS[-1]).folder("home/project")
    os.chown(project.parent, 0, 0)
    project.parent.chmod(0o700)
    words = ["--workspace", project, "--", "touch", "made"]
    assert f"cannot pass through `{project.parent}`" in denied.refusal(*words, code="isolation_unavailable")
    project.parent.chmod(0o701)
    assert denied.run(*words).status == 0
