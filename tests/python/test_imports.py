"""Code cannot change what the caller will import, or the call is refused with the fix."""

import json
import site
import sys
import zipfile
from importlib.util import spec_from_file_location
from types import ModuleType, SimpleNamespace

import pytest

import shutfast
from shutfast import InvalidRequestError, Sandbox

FIX = r"in `write=\[...\]` as well as `workspace`"


@pytest.fixture
def on_path(monkeypatch):
    def add(*entries):
        monkeypatch.setattr(sys, "path", [*map(str, entries), *sys.path])

    return add


def shell(line, **options):
    return shutfast.run(line, language="sh", **options)


def can_write(path, **options):
    return shell(f"echo planted >> {path}", **options).ok


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: Sandbox(workspace=folder).start(),
        lambda folder: shutfast.run("1", write=[folder]),
        lambda folder: shutfast.run_batch(["1"], workspace=folder),
    ],
    ids=["workspace", "write", "batch"],
)
def test_a_folder_that_the_caller_imports_from_is_refused(workspace, on_path, call):
    call(workspace)
    on_path(workspace)
    with pytest.raises(InvalidRequestError, match=FIX):
        call(workspace)


def test_the_working_folder_counts_and_both_fixes_work(scratch, workspace, on_path, monkeypatch):
    monkeypatch.chdir(workspace)
    on_path("")
    with pytest.raises(InvalidRequestError, match="imports from it"):
        shell("true", workspace=".")
    assert can_write("made", workspace=scratch.folder(workspace / "data"))
    assert can_write("made", workspace=".", write=["."])


def test_a_link_to_such_a_folder_is_refused_from_either_side(scratch, workspace, on_path):
    alias, other = scratch.path / "alias", scratch.folder("other")
    alias.symlink_to(workspace)
    (scratch.path / "to-other").symlink_to(other)
    on_path(alias, other)
    for grant in workspace, scratch.path / "to-other":
        with pytest.raises(InvalidRequestError, match="imports from it"):
            shell("true", workspace=grant)


def test_an_entry_inside_the_workspace_is_read_only_unless_it_is_named(scratch, workspace, on_path):
    source = scratch.folder(workspace / "lib/src")
    on_path(source)
    assert not can_write("lib/src/new.py", workspace=workspace)
    assert not can_write(source / "new.py", write=[workspace])
    assert not shell("mv lib moved", workspace=workspace).ok
    assert list(source.iterdir()) == []
    assert can_write("lib/notes", workspace=workspace)
    assert can_write("lib/src/new.py", workspace=workspace, write=[source])


def test_a_zip_file_on_the_path_is_read_only(workspace, on_path):
    with zipfile.ZipFile(workspace / "lib.zip", "w") as archive:
        archive.writestr("inner/tool.py", "")
    on_path(workspace / "lib.zip/inner")
    assert not can_write("lib.zip", workspace=workspace)
    assert not shell("rm lib.zip", workspace=workspace).ok
    assert can_write("other.zip", workspace=workspace)
    with pytest.raises(InvalidRequestError, match="imports from it"):
        shell("true", write=[workspace / "lib.zip"])


def test_an_entry_that_does_not_exist_yet_is_refused(scratch, workspace, on_path):
    on_path(workspace / "later")
    with pytest.raises(InvalidRequestError, match="until it exists"):
        shell("true", workspace=workspace)
    scratch.folder(workspace / "later")
    assert can_write("made", workspace=workspace)


def test_the_users_packages_count_before_they_are_on_the_path(workspace, monkeypatch):
    monkeypatch.setattr(site, "USER_SITE", str(workspace / ".local/site-packages"))
    monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
    assert shell("true", workspace=workspace).ok
    monkeypatch.setattr(site, "ENABLE_USER_SITE", True)
    with pytest.raises(InvalidRequestError, match="until it exists"):
        shell("true", workspace=workspace)


def test_an_entry_by_way_of_a_link_in_the_workspace_is_refused(scratch, workspace, on_path):
    (workspace / "lib").symlink_to(scratch.folder("elsewhere"))
    assert shell("true", workspace=workspace).ok
    on_path(workspace / "lib")
    with pytest.raises(InvalidRequestError, match="which code could replace"):
        shell("true", workspace=workspace)


def test_a_module_that_is_a_link_into_the_workspace_is_read_only(scratch, workspace, on_path):
    on_path(scratch.folder("lib"))
    (scratch.path / "lib/tool.py").symlink_to(scratch.file(workspace / "tool.py"))
    assert [can_write(name, workspace=workspace) for name in ("tool.py", "other.py")] == [False, True]


def test_the_running_script_counts_even_when_its_folder_is_not_on_the_path(scratch, workspace, program):
    source = f"""if True:
        import sys, shutfast
        del sys.path[0]
        try:
            print(shutfast.run("1", workspace="{workspace}").ok)
        except shutfast.InvalidRequestError as error:
            print(error.message)
    """
    assert "has loaded" in program(scratch.file(workspace / "main.py", source))
    assert program(scratch.file("elsewhere/main.py", source)) == "True\n"


def test_an_imported_package_counts(scratch, workspace, monkeypatch):
    package = ModuleType("plugins")
    package.__path__ = [str(scratch.folder(workspace / "plugins"))]
    assert shell("true", workspace=workspace).ok
    monkeypatch.setitem(sys.modules, "plugins", package)
    with pytest.raises(InvalidRequestError, match="has loaded"):
        shell("true", workspace=workspace)


def test_an_editable_install_with_an_import_hook_is_read_only(scratch, workspace, on_path, monkeypatch):
    first = scratch.file(workspace / "mine/__init__.py")
    scratch.file("site/mine-1.0.dist-info/direct_url.json", json.dumps({"dir_info": {"editable": True}}))
    on_path(scratch.path / "site")
    assert can_write("mine/before.py", workspace=workspace)
    specs = {"mine": spec_from_file_location("mine", first)}
    hook = SimpleNamespace(find_spec=lambda name, *_: specs.get(name))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, hook])
    assert [can_write(name, workspace=workspace) for name in ("mine/after.py", "notes")] == [False, True]


@pytest.mark.parametrize(
    ("grant", "files", "is_refused"),
    [
        ("data", ["data/left.py"], False),
        ("time", [], False),
        ("deep/code", [], False),
        ("package/output", ["package/__init__.py"], False),
        ("code", [], True),
        ("tool", ["tool.py"], True),
        ("package", ["package/__init__.py"], True),
        ("package/tool", ["package/__init__.py", "package/tool.py"], True),
        ("__pycache__", [], True),
        ("sitecustomize", [], True),
    ],
)
def test_a_subfolder_is_refused_only_if_it_could_be_a_module(scratch, on_path, grant, files, is_refused):
    on_path(scratch.folder("project"))
    for name in files:
        scratch.file(f"project/{name}")
    folder = scratch.folder(f"project/{grant}")
    if is_refused:
        with pytest.raises(InvalidRequestError, match=FIX):
            shell("true", workspace=folder)
    else:
        assert can_write("made", workspace=folder)


def test_a_subfolder_that_an_earlier_entry_wins_over_is_allowed(scratch, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(scratch.folder("project"))])
    assert can_write("made", workspace=scratch.folder("project/code"))


def test_a_venv_in_the_workspace_is_read_only(scratch, workspace, on_path):
    scratch.file(workspace / ".venv/pyvenv.cfg", "home = /usr/bin\n")
    on_path(scratch.folder(workspace / ".venv/lib/site-packages"))
    assert can_write("made", workspace=workspace)
    assert not can_write(".venv/lib/site-packages/planted.pth", workspace=workspace)


def test_an_entry_is_read_only_under_landlock_too(scratch, workspace, on_path):
    on_path(scratch.folder(workspace / "src"))
    # Under `landlock`, root's workload cannot write root's folders.
    options = {"workspace": workspace, "backend": "landlock", "python": "/usr/bin/python3"}
    for folder in workspace, workspace / "src":
        folder.chmod(0o777)
    assert shell("touch made", **options).ok
    assert not shell("touch src/planted.py", **options).ok
    assert shell("touch src/planted.py", **options, write=[workspace]).ok


def test_a_config_files_grants_are_checked_too(scratch, workspace, on_path):
    def run(name, keys):
        return shell("true", config_file=scratch.file(f"{name}.toml", f"filesystem = {{ {keys} }}"))

    source = scratch.folder(workspace / "src")
    on_path(source)
    with pytest.raises(InvalidRequestError, match=r"add it to `filesystem\.read`"):
        run("around", f'workspace = "{workspace}"')
    assert run("read", f'workspace = "{workspace}", read = ["{source}"]').ok
    with pytest.raises(InvalidRequestError, match=r"both `filesystem\.workspace` and"):
        run("same", f'write = ["{source}"]')
    assert run("consent", f'workspace = "{source}", write = ["{source}"]').ok
