"""Hidden files, planted files, and the two names of a host workspace."""

import pytest

import shutfast
from shutfast import InvalidRequestError, Sandbox
from shutfast._options import check_options


def shown(path, **options):
    return shutfast.run(command=["cat", path], **options).stdout


def test_env_files_are_hidden_until_they_are_named(scratch, workspace):
    secret = scratch.canary(workspace / ".env")
    result = shutfast.run(command=["cat", ".env"], workspace=workspace)
    assert secret.secret not in result.stdout
    assert str(secret.path) in result.enforcement["grants"]["hidden"]
    assert shown(".env", workspace=workspace, read=[secret.path]) == secret.secret


def test_hide_takes_patterns_and_paths(scratch, workspace, monkeypatch):
    folder = scratch.folder(workspace / "a[1]")
    monkeypatch.chdir(folder)
    key = scratch.canary(folder / "data/key.pem")
    assert shown("key.pem", workspace="data") == key.secret
    for pattern in "*.pem", "data/key.pem", "data/*.pem":
        assert key.secret not in shown("key.pem", workspace="data", hide=[pattern])
    assert shown("key.pem", workspace="data", hide=["*.pem", "!key.pem"]) == key.secret
    plain = scratch.canary(workspace / "plain")
    assert plain.secret not in shown("plain", workspace=workspace, hide=[plain.path])


def test_a_relative_pattern_is_also_taken_from_the_working_folder(scratch, monkeypatch):
    scratch.file("a[1]/data/key")
    monkeypatch.chdir(scratch.path / "a[1]")
    top = f"{scratch.path}/a[[]1]"
    unchanged = ["*.pem", "data/", "~/x", "/abs/path", "absent/key"]
    options = check_options({"hide": [*unchanged, "data/*.pem", "!data/key"]})
    assert options["hide"] == [*unchanged, "data/*.pem", f"{top}/data/*.pem", "!data/key", f"!{top}/data/key"]
    assert check_options(options) == options


def test_hide_is_refused_where_it_would_be_dropped(shared):
    with pytest.raises(InvalidRequestError, match="`hide` cannot be used with a shared server"):
        shutfast.run("1", hide=["*.pem"])


def test_a_result_names_what_was_set_aside(workspace):
    assert shutfast.run(command=["touch", "notes"], workspace=workspace).set_aside == []
    result = shutfast.run("echo {} > .mcp.json", language="sh", workspace=workspace)
    assert [each["path"] for each in result.set_aside] == [str(workspace / ".mcp.json")]
    assert not (workspace / ".mcp.json").exists()


def test_a_host_workspace_has_its_real_path_and_the_short_one(workspace):
    with Sandbox(workspace=workspace) as box:
        assert box.enforcement["workspace"] == str(workspace)
        box.write_file(workspace / "made", "42")
        assert [box.read_file(path) for path in ("made", "/workspace/made")] == [b"42", b"42"]
