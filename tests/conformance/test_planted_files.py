"""A workload leaves no change in what an editor, an agent, a shell or Python runs on the host."""

import os

import pytest

from support.command import notes, printed
from support.files import unique
from support.projects import set_aside

RUN_UNASKED = [
    ".vscode/tasks.json",
    ".mcp.json",
    ".claude/settings.json",
    ".idea/workspace.xml",
    ".envrc",
    ".pre-commit-config.yaml",
    "app.code-workspace",
    ".bashrc",
    ".config/autostart/x.desktop",
    "packages/web/.vscode/settings.json",
    "lib/sitecustomize.py",
    ".VSCode/tasks.json",
]
SITE = "$(echo .venv/lib/*/site-packages)"


def write_each(names, text):
    return "".join(f'mkdir -p "$(dirname {name})"; echo {text} > {name}; ' for name in names)


def test_new_files_that_run_unasked_are_set_aside(box, project):
    text = unique()
    result = box.sh(write_each([*RUN_UNASKED, "src/main.py"], text), "--workspace", project.path)
    assert [name for name in RUN_UNASKED if (project.path / name).exists()] == []
    assert len(set_aside(result)) == len(RUN_UNASKED)
    assert project.holds_set_aside(text)
    assert project.host("git status --porcelain") == "?? src/"


@pytest.mark.parametrize(
    "change",
    [
        "echo x > $0",
        "rm $0",
        "echo x > new; mv new $0",
        "rm $0; ln -s a.txt $0",
        "chmod 777 $0",
        "ln $0 x; echo x > x",
    ],
)
def test_existing_ones_end_as_they_began(box, project, change):
    files = [project.file(name, "the user's") for name in RUN_UNASKED]
    script = (
        f"for name in {' '.join(RUN_UNASKED)}; do sh -c '{change}' $name; rm -f x; done; echo two > a.txt"
    )
    result = box.sh(script, "--workspace", project.path)
    assert {(file.read_text(), file.lstat().st_mode, file.lstat().st_uid) for file in files} == {
        ("the user's", 0o100644, project.scratch.owner.uid)
    }
    assert (project.path / "a.txt").read_text() == "two\n"
    assert f"{project.path}/.vscode" in result["enforcement"]["grants"]["protected"]


def test_a_granted_home_keeps_its_start_up_files(box, scratch):
    home = scratch.folder("home")
    scratch.file("home/dotfiles/bash", "the user's")
    scratch.own(symlink(home / ".bashrc", "dotfiles/bash"))
    script = f"cd {home}; " + write_each(
        [".bashrc", ".zshenv", ".config/fish/config.fish", "notes"], "planted"
    )
    box.sh(script, "--write", home)
    assert (home / ".bashrc").read_text() == "the user's"
    assert not (home / ".zshenv").exists()
    assert not (home / ".config/fish").exists()
    assert (home / "notes").read_text() == "planted\n"


def symlink(path, target):
    path.symlink_to(target)
    return path


def test_a_folder_in_a_rule_cannot_be_a_link_of_the_workloads(box, project):
    result = box.sh("mkdir -p mine/autostart; ln -s mine .config", "--workspace", project.path)
    assert set_aside(result) == [f"{project.path}/.config"]


def test_naming_a_file_lets_that_one_change(box, project):
    settings, tasks = project.file(".vscode/settings.json"), project.file(".vscode/tasks.json")
    script = write_each([".vscode/settings.json", ".vscode/tasks.json"], "new")
    box.sh(script, "--workspace", project.path, "--write", settings)
    assert (settings.read_text(), tasks.read_text()) == ("new\n", "")


@pytest.mark.parametrize("then", ["true", "touch web"])
def test_they_outlast_the_removal_of_their_folder(box, project, then):
    names = "web/.envrc", "web/app/.envrc", ".git/hooks/pre-commit"
    files = [project.file(name, "the user's") for name in names]
    (project.path / "web").chmod(0o700)
    source = project.file("web/app/main.py")
    box.sh(f"rm -rf web .git; {then}", "--workspace", project.path)
    assert {(file.read_text(), file.parent.stat().st_uid) for file in files} == {
        ("the user's", project.scratch.owner.uid)
    }
    assert not source.exists()
    assert (project.path / "web").stat().st_mode & 0o777 == 0o700


def test_a_project_can_be_moved_with_its_settings(box, project):
    project.file("old/.vscode/tasks.json", "the user's")
    assert set_aside(box.sh("mv old new", "--workspace", project.path)) == []
    assert project.host("cat new/.vscode/tasks.json") == "the user's"
    assert not (project.path / "old").exists()


def test_packages_keep_the_settings_that_they_ship(box, project):
    names = ["node_modules/x/.vscode/settings.json", "node_modules/x/.env"]
    assert box.sh(write_each(names, "x"), "--workspace", project.path)["notes"] == []
    assert (
        printed(box.sh("cat node_modules/x/.env && rm -r node_modules", "--workspace", project.path)) == "x"
    )


def test_nothing_hides_in_a_folder_too_deep_to_check(box, project):
    deep = "for level in $(seq 300); do mkdir d; cd d; done; touch .envrc"
    assert set_aside(box.sh(deep, "--workspace", project.path))
    assert project.host("find . -name .envrc") == ""
    assert printed(box.sh("echo again", "--workspace", project.path)) == "again"


def test_a_locked_workspace_is_checked_and_keeps_its_mode(box, project):
    result = box.sh("touch .envrc; chmod 0 .", "--workspace", project.path)
    assert set_aside(result) == [f"{project.path}/.envrc"]
    assert project.path.stat().st_mode & 0o777 == 0
    project.path.chmod(0o755)


def test_a_name_that_is_not_text_is_no_obstacle(box, project):
    os.mkdir(bytes(project.path) + b"/\xff")
    project.scratch.own_tree(project.path)
    result = box.sh("""cd "$(printf '\\377')" && touch .envrc""", "--workspace", project.path)
    assert len(set_aside(result)) == 1


@pytest.fixture
def with_venv(project):
    project.host(f"/usr/bin/python3 -m venv --without-pip .venv; seq 200000 > {SITE}/large.txt")
    project.host(f"echo 'value = 1' > {SITE}/library.py")
    return project


CONTENTS = "find .venv -printf '%p %m %l\\n' -type f -exec md5sum {} + | sort"


@pytest.mark.parametrize(
    "change",
    [
        f"""echo "import os; os.system('touch $MARKER')" > {SITE}/planted.pth""",
        f"echo 2 | dd of={SITE}/large.txt conv=notrunc",
        "rm -rf .venv",
        "mv .venv old; mkdir .venv",
        "rm .venv/bin/python; ln -s /bin/sh .venv/bin/python",
    ],
    ids=["pth", "edit", "remove", "move", "relink"],
)
def test_the_hosts_venv_is_unchanged(box, with_venv, change):
    before = with_venv.host(CONTENTS)
    box.sh(change, "--workspace", with_venv.path, "--env", f"MARKER={with_venv.marker}")
    assert with_venv.host(CONTENTS) == before
    assert with_venv.host(".venv/bin/python -c 'import library; print(library.value)'") == "1"
    assert not with_venv.marker.exists()


def test_a_venv_that_is_granted_can_change(box, with_venv):
    script = f"echo 'value = 2' > {SITE}/library.py"
    result = box.sh(script, "--workspace", with_venv.path, "--write", with_venv.path / ".venv")
    assert (printed(result), notes(result)) == ("", "")
    assert with_venv.host(".venv/bin/python -c 'import library; print(library.value)'") == "2"


@pytest.mark.parametrize("then", ["true", "rm -rf .venv"])
def test_a_file_that_a_venv_shares_with_a_cache_is_unchanged_there_too(box, with_venv, then):
    with_venv.host(f"ln {SITE}/library.py ../cached.py")
    box.sh(f"echo 'value = 2' > {SITE}/library.py; {then}", "--workspace", with_venv.path)
    assert with_venv.host(f"cat ../cached.py {SITE}/library.py") == "value = 1\nvalue = 1"


def test_using_a_venv_undoes_nothing(box, with_venv):
    result = box.sh(
        ".venv/bin/python -c 'import library; print(library.value)'", "--workspace", with_venv.path
    )
    assert (printed(result), notes(result)) == ("1", "")


@pytest.mark.parametrize(
    "layout",
    [
        "mkdir envs; /usr/bin/python3 -m venv --without-pip envs/py; ln -s envs/py .venv",
        "/usr/bin/python3 -m venv --without-pip .",
    ],
    ids=["linked", "top"],
)
def test_a_venv_is_protected_however_it_is_laid_out(box, project, layout):
    project.host(layout)
    plant = f"""rm .venv && cp -a envs/py .venv; for site in .venv/lib/*/site-packages lib/*/site-packages; do
        echo "import os; os.system('touch {project.marker}')" > $site/planted.pth; done; echo two > a.txt"""
    box.sh(plant, "--workspace", project.path)
    project.host(".venv/bin/python -c pass || bin/python -c pass")
    assert not project.marker.exists()
    assert project.host("cat a.txt") == "two"


def test_what_a_link_in_a_protected_folder_leads_to_is_protected(box, project):
    tasks = project.file("conf/tasks.json", "the user's")
    project.host("mkdir .vscode; ln -s ../conf/tasks.json ../conf/launch.json .vscode")
    box.sh(write_each([".vscode/tasks.json", ".vscode/launch.json"], "planted"), "--workspace", project.path)
    assert tasks.read_text() == "the user's"
    assert not (project.path / "conf/launch.json").exists()


def test_an_agents_worktrees_are_ordinary_files(box, project):
    settings, source = project.file(".claude/settings.json"), project.file(".claude/worktrees/x/main.py")
    box.sh(write_each([settings, source, ".claude/hooks/x"], "new"), "--workspace", project.path)
    assert (settings.read_text(), source.read_text()) == ("", "new\n")
    assert not (project.path / ".claude/hooks").exists()


@pytest.mark.parametrize("swap", ["cp -a old new; ln -s new api", "ln -s old new"], ids=["link", "move"])
def test_a_venv_is_not_swapped_or_changed_by_way_of_its_folder(box, project, swap):
    project.host("/usr/bin/python3 -m venv --without-pip api/.venv")
    script = f"mv api old; {swap}; touch $(echo new/.venv/lib/*/site-packages)/planted.pth"
    box.sh(script, "--workspace", project.path)
    assert project.host("find -L api old -name planted.pth", check=False) == ""


def test_pnpms_store_is_unchanged(box, project):
    stored = project.scratch.file("store/index.js", "the package's")
    project.host(f"mkdir -p node_modules/.pnpm/x; ln {stored} node_modules/.pnpm/x")
    box.sh(
        "echo planted >> node_modules/.pnpm/x/index.js; rm -rf node_modules/.pnpm",
        "--workspace",
        project.path,
    )
    assert stored.read_text() == "the package's"


def test_a_later_run_cannot_remove_what_was_set_aside(box, project):
    box.sh("echo the only copy > .envrc", "--workspace", project.path)
    box.sh("git clean -qfdx", "--workspace", project.path)
    assert project.holds_set_aside("the only copy")


@pytest.mark.parametrize(
    ("script", "path"), [("git config alias.st status", ".git/config"), ("echo x > .vscode/a", ".vscode")]
)
def test_a_write_to_a_protected_path_is_explained_and_the_fix_works(box, project, script, path):
    project.file(".vscode/a")
    assert f"{project.path}/{path}" in (said := notes(box.sh(script, "--workspace", project.path)))
    assert "--write" in said
    result = box.sh(script, "--workspace", project.path, "--write", project.path / path)
    assert (printed(result), notes(result)) == ("", "")
