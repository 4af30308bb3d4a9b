"""A git file that is too large or closed to the user is never taken for an absent one."""

import pytest

from support.command import printed
from support.files import unique
from support.projects import set_aside

MAX_CONFIG_BYTES = 4 << 20
MAX_POINTER_BYTES = 1 << 20
NAMES_A_SCRIPT = "[core]\n\tpager = ./pager.sh\n"


@pytest.fixture
def shutfast(shutfast, scratch):
    return shutfast.with_env(HOME=scratch.folder("home"))


@pytest.fixture(params=["repository", "included", "user"])
def config(request, scratch, project):
    """A config file that applies to the project, and has git run its `pager.sh`."""
    project.file("pager.sh", "cat")
    if request.param == "user":
        return scratch.file("home/.gitconfig", NAMES_A_SCRIPT)
    if request.param == "included":
        project.host("git config include.path ../settings")
        return project.file("settings", NAMES_A_SCRIPT)
    return project.file(".git/config", (project.path / ".git/config").read_text() + NAMES_A_SCRIPT)


def pad(path, size):
    """git ignores blank lines at the end of these files."""
    path.write_bytes(path.read_bytes().ljust(size, b"\n"))


def protected(shutfast, folder):
    return shutfast.enforcement("--workspace", folder)["grants"]["protected"]


def test_a_config_over_the_limit_is_refused(shutfast, project, config):
    pad(config, MAX_CONFIG_BYTES)
    assert str(project.path / "pager.sh") in protected(shutfast, project.path)
    pad(config, MAX_CONFIG_BYTES + 1)
    refusal = shutfast.refusal("--workspace", project.path, "--", "touch", "ran", code="too_large")
    assert f"{config.name}` is over the limit of 4M" in refusal
    assert "make that file smaller" in refusal
    assert not (project.path / "ran").exists()


def test_a_config_that_the_user_may_not_read_is_refused(shutfast, project, config):
    assert str(project.path / "pager.sh") in protected(shutfast, project.path)
    config.chmod(0)
    if shutfast.user.is_root:
        assert str(project.path / "pager.sh") in protected(shutfast, project.path)
        return
    refusal = shutfast.refusal("--workspace", project.path, "--", "true", code="isolation_unavailable")
    assert f"{config.name}`; let this user read that file" in refusal


@pytest.mark.parametrize("name", ["commondir", "gitdir"])
def test_a_worktrees_pointer_over_the_limit_is_refused(shutfast, project, name):
    project.host("git worktree add -q ../other")
    pointer = project.path / ".git/worktrees/other" / name
    pad(pointer, MAX_POINTER_BYTES)
    assert str(pointer) in protected(shutfast, project.path)
    pad(pointer, MAX_POINTER_BYTES + 1)
    refusal = shutfast.refusal("--workspace", project.path, "--", "true", code="too_large")
    assert f"`{pointer}` is over the limit of 1M" in refusal


def test_a_password_in_a_config_over_the_limit_stays_hidden(shutfast, project):
    password = unique()
    project.host(f"git remote add origin https://me:{password}@example.com/a")
    config = project.path / ".git/config"
    read = [f"head -c 1000 {config}", "--read", project.path]
    assert "https://example.com/a" in printed(shutfast.sh(*read))
    pad(config, MAX_CONFIG_BYTES + 1)
    result = shutfast.sh(*read)
    assert password not in printed(result)
    assert result["enforcement"]["grants"]["hidden"] == [str(config)]


@pytest.mark.parametrize("spoil", ["truncate -s 5M", "chmod 0"])
@pytest.mark.parametrize("name", ["settings", "clone/.git/config", "clone/.git/commondir", "other/.git"])
def test_one_that_a_run_leaves_is_set_aside_with_the_rest(shutfast, project, name, spoil):
    project.host("git config include.path ../settings")
    hook = "clone/.git/hooks/pre-commit"
    script = f"""mkdir other && git init -q clone && mkdir -p clone/.git/hooks && touch {hook}
        echo 'gitdir: /nowhere' >> {name} && {spoil} {name}"""
    undone = set_aside(shutfast.sh(script, "--workspace", project.path))
    assert {str(project.path / name), str(project.path / hook)} <= set(undone)
    assert set_aside(shutfast.sh("true", "--workspace", project.path)) == []
