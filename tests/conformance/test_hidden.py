"""Secrets in a grant are hidden, git sees no change, and none is lost."""

import shlex

import pytest

from support.command import PATIENCE, notes, printed
from support.files import unique

SECRET = unique("secret")
HIDDEN = [".env", ".env.local", "services/api/deep/down/.env.production", ".aws/credentials", ".netrc"]


def shows_secret(box, script, *options):
    return SECRET in box.sh(script, *options)["stdout"]


@pytest.mark.parametrize("name", HIDDEN)
def test_a_secret_is_hidden_until_it_is_named(box, project, name):
    project.file(name, SECRET)
    named = project.path / name.removesuffix("/credentials")
    cat = ["--workspace", project.path, "--", "cat", name]
    result = box.result(*cat)
    assert SECRET not in result["stdout"]
    assert result["enforcement"]["grants"]["hidden"] == [str(named)]
    assert f"--read {named}" in notes(result)
    assert printed(box.result("--read", named, *cat)) == SECRET


def test_a_secret_that_is_shown_for_reading_ends_unchanged(box, project):
    secret = project.file(".env", SECRET)
    box.sh("echo x > .env; rm .env", "--workspace", project.path, "--read", secret)
    assert secret.read_text() == SECRET
    assert printed(box.sh("echo x > .env", "--workspace", project.path, "--write", secret)) == ""
    assert secret.read_text() == "x\n"


def test_what_only_looks_like_a_secret_stays(box, project):
    names = [".env.example", ".env.local.sample", "venv/.env/notes", ".npmrc", ".environment"]
    for name in names:
        project.file(name, "shown=1\n")
    result = box.result("--workspace", project.path, "--", "cat", *names)
    assert (printed(result).split(), notes(result)) == (["shown=1"] * len(names), "")


def test_credentials_in_a_granted_home_are_hidden(box, scratch):
    home = scratch.folder("home")
    for name in ".ssh/id_ed25519", ".config/gh/hosts.yml", ".claude/.credentials.json":
        scratch.file(home / name, SECRET)
    scratch.file(home / ".npmrc", f"//registry.example/:_authToken={SECRET}")
    scratch.file(home / ".ssh/known_hosts", "known")
    everything = f"grep -r . {home}; ls -a {home}/.ssh"
    for flag in "--read", "--write", "--workspace":
        seen = box.sh(everything, flag, home)["stdout"]
        assert SECRET not in seen
        assert "id_ed25519" not in seen
    assert not shows_secret(box, everything, "--read", home / ".config")
    seen = box.sh(everything, "--read", home, "--read", home / ".ssh/known_hosts")["stdout"]
    assert "known_hosts:known" in seen
    assert SECRET not in seen
    assert shows_secret(box, everything, "--read", home, "--read", home / ".ssh")


@pytest.mark.parametrize(
    "pattern",
    ["*.PEM ", "keys", "keys/", "conf/keys/**", "conf/*/a.pem", "project/conf/keys", "{}/conf/keys/a.pem"],
)
def test_a_pattern_hides_what_it_matches(box, project, pattern):
    project.file("conf/keys/a.pem", SECRET)
    script = "cat conf/keys/a.pem /workspace/conf/keys/a.pem a.txt"
    assert shows_secret(box, script, "--workspace", project.path)
    result = box.sh(script, "--workspace", project.path, "--hide", pattern.format(project.path))
    assert SECRET not in result["stdout"]
    assert result["stdout"].endswith("one\n")


def test_an_exception_shows_a_default_secret(box, project):
    project.file("a/.env.test", SECRET)
    assert shows_secret(box, "cat a/.env.test", "--workspace", project.path, "--hide", "!.env.test")


def test_a_committed_fixture_is_shown_until_it_is_edited(box, project):
    project.file("tests/.env", "fixture")
    project.host("git add . && git commit -qm fixture")
    assert printed(box.sh("cat tests/.env", "--workspace", project.path)) == "fixture"
    project.file("tests/.env", SECRET)
    assert not shows_secret(box, "cat tests/.env", "--workspace", project.path)


@pytest.mark.parametrize("index_version", [2, 4])
@pytest.mark.parametrize("tracked", [False, True], ids=["untracked", "tracked"])
def test_git_sees_no_change_and_commits_no_stand_in(box, project, tracked, index_version):
    for name in ".env", "a b/.env", "keys/one", "keys/more/two":
        project.file(name, SECRET * 3)
    project.host(f"git update-index --index-version {index_version}")
    if tracked:
        project.host("git add . && git commit -qm secrets")
    before = project.host("git status --porcelain; git ls-files")
    work = """set -e; git status --porcelain; git diff; cat .env keys/* 2> /dev/null | grep secret || true
        echo two > a.txt; git add -A; git commit -qam second; git switch -qc topic
        echo three > a.txt; git stash -qu; git reset -q --hard; git clean -qfd"""
    assert printed(box.sh(work, "--workspace", project.path, "--hide", "keys/")) == ""
    assert project.host("git status --porcelain; git ls-files") == before
    assert project.host("git show --name-only --format=") == "a.txt"
    assert project.host("cat .env keys/one") == SECRET * 6


def test_a_new_repository_gets_no_stand_in(box, scratch):
    secret = scratch.file("new/.env", SECRET)
    script = "git init -q && touch a && git add -A && git ls-files"
    assert printed(box.sh(script, "--workspace", secret.parent)) == "a"


@pytest.mark.parametrize(
    "change",
    ["rm -rf app .aws", "echo x > app/.env", "mv app/.env x", "mv app node_modules", "ln app/.env x"],
)
def test_a_hidden_file_cannot_be_lost_or_moved_into_sight(box, project, change):
    secrets = [project.file("app/.env", SECRET), project.file(".aws/credentials", SECRET)]
    assert box.sh(change, "--workspace", project.path)["exit_code"] != 0
    assert [secret.read_text() for secret in secrets] == [SECRET, SECRET]
    assert not shows_secret(box, "grep -r secret .", "--workspace", project.path)


def test_files_move_freely_beside_a_hidden_one(box, backend, project):
    if backend not in ("native", "landlock"):
        pytest.skip("an engine's mounts make the folder a file system of its own")
    project.file("app/.env", SECRET)
    assert printed(box.sh("git mv a.txt app/a.txt", "--workspace", project.path)) == ""


def test_a_secret_behind_a_link_stays_hidden(box, project):
    project.file("config/production", SECRET)
    project.host("ln -s config/production .env")
    for _ in range(2):
        assert not shows_secret(box, "cat .env config/production; rm .env", "--workspace", project.path)
    assert (project.path / ".env").is_symlink()


def test_a_secret_in_a_locked_folder_is_hidden(box, project):
    project.file("locked/.env", SECRET).parent.chmod(0)
    assert not shows_secret(box, "chmod 700 locked && cat locked/.env", "--workspace", project.path)


def test_a_new_secret_is_found_in_a_project_that_was_listed_before(box, project):
    project.host("for each in $(seq 20); do mkdir -p src/$each; (cd src/$each; touch $(seq 50)); done")
    for _ in range(2):
        assert box.result("--workspace", project.path, "--", "true")["notes"] == []
    project.file("src/7/.env", SECRET)
    assert not shows_secret(box, "cat src/7/.env", "--workspace", project.path)


def test_shutfasts_own_folder_is_in_no_grant(box, project, user):
    own = f"/var/tmp/shutfast-{user.uid}"
    with box.start("--workspace", project.path, "--", "sh", "-c", "echo ready; read go") as process:
        assert process.stdout.readline() == b"ready\n"
        assert "shutfast's own" in box.refusal("--read", own, "--", "true")
        assert printed(box.sh(f"ls -A {shlex.quote(own)}", "--read", "/var/tmp")) == ""
        process.communicate(b"go\n", timeout=PATIENCE)


def test_a_password_in_gits_config_is_hidden_and_git_still_works(box, project):
    project.host(
        f"git remote add origin https://me:{SECRET}@example.com/a; git config http.extraHeader {SECRET}"
    )
    script = "git commit -q --allow-empty -m second; git remote get-url origin; grep -r secret .git; true"
    assert printed(box.sh(script, "--workspace", project.path)) == "https://example.com/a"
    assert shows_secret(box, script, "--workspace", project.path, "--read", project.path / ".git/config")
    assert project.host("git config http.extraHeader") == SECRET


def test_a_password_is_hidden_where_gits_config_is_a_link(box, project):
    project.host(f"""
        git remote add origin https://me:{SECRET}@example.com/a
        mv .git/config .git/shared-config; ln -s shared-config .git/config""")
    script = "git remote get-url origin; grep -R secret .git; true"
    assert printed(box.sh(script, "--workspace", project.path)) == "https://example.com/a"
    assert shows_secret(box, script, "--workspace", project.path, "--read", project.path / ".git/config")


def test_a_projects_own_filter_and_ignore_rules_still_work(box, project):
    project.file(".env", SECRET)
    project.host("""
        git config filter.crypt.clean 'tr a-z n-za-m'; git config filter.crypt.smudge 'tr a-z n-za-m'
        echo '.env filter=crypt' > .gitattributes; git add .; git commit -qm secret
        echo private > .git/ignored; git config core.excludesFile .git/ignored
        echo local >> .git/info/exclude
        touch private local""")
    script = "echo two > a.txt; git add -A; git commit -qam second"
    own_settings = ["--env", "GIT_CONFIG_COUNT=0"]
    assert printed(box.sh(script, "--workspace", project.path, *own_settings)) == ""
    assert project.host("git show --name-only --format=; git checkout -q .; cat .env") == f"a.txt\n{SECRET}"


def test_a_hidden_file_cannot_be_added_by_force(box, project):
    project.file(".env", SECRET)
    result = box.sh("git add -f .env", "--workspace", project.path)
    assert "hidden from the sandbox" in result["stderr"]
    assert project.host("git ls-files") == "a.txt"


def test_a_secret_behind_a_link_in_a_hidden_folder_is_hidden(box, project):
    project.file("dotfiles/aws", SECRET)
    project.host("mkdir .aws; ln -s ../dotfiles/aws .aws/credentials")
    assert not shows_secret(box, "cat dotfiles/aws", "--workspace", project.path)
    assert shows_secret(box, "cat dotfiles/aws", "--workspace", project.path, "--read", project.path / ".aws")


def during_a_run(box, project, script, *options):
    with box.start("--workspace", project.path, *options, "--", "sh", "-c", "echo ready; read go") as process:
        assert process.stdout.readline() == b"ready\n"
        project.host(script)
        process.communicate(b"go\n", timeout=PATIENCE)


def test_a_secret_that_is_set_aside_stays_hidden(box, project):
    project.host(f"git remote add origin https://me:{SECRET}@example.com/a")
    during_a_run(box, project, "git config alias.st status")
    assert project.holds_set_aside(SECRET)
    assert not shows_secret(box, "grep -r secret .", "--workspace", project.path)


def test_the_users_edit_to_a_shown_secret_is_kept(box, project):
    secret = project.file(".env", "old")
    during_a_run(box, project, "sed -i s/old/new/ .env", "--read", secret)
    assert secret.read_text() == "new"


def test_a_pattern_for_names_spares_the_files_of_packages(box, project):
    project.file("lib/site-packages/certifi/cacert.pem", "public")
    result = box.sh("cat lib/*/*/cacert.pem", "--workspace", project.path, "--hide", "*.pem")
    assert printed(result) == "public"
