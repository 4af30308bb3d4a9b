"""Folders in and out. What comes out of a sandbox is hostile."""

import asyncio
import io
import os
import sys
import tarfile

import pytest

from shutfast import (
    AsyncSandbox,
    DeniedError,
    InvalidRequestError,
    NotFoundError,
    Sandbox,
    TooLargeError,
    _copying,
)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def shell(box, line):
    result = box.run(line, language="sh")
    assert result.ok, result
    return result.stdout


def test_a_folder_goes_in_and_comes_out_whole(either, scratch):
    project, copy = scratch.folder("project"), scratch.path / "new/copy"
    odd = os.fsdecode(b"caf\xe9 " + b"n" * 150)
    scratch.file("project/bin/tool", "echo ran", mode=0o755)
    scratch.file(f"project/{odd}", "odd")
    scratch.folder("project/empty")
    os.link(project / "bin/tool", project / "twin")
    (project / "latest").symlink_to("bin")
    (project / "bin/up").symlink_to("../twin")

    async def main():
        async with AsyncSandbox() as box:
            assert await box.upload_folder(project, "app") == []
            assert (await box.run("app/latest/up", language="sh")).stdout == "ran\n"
            assert await box.download_folder("app", copy) == []
            assert await box.download_folder("app", copy) == []

    asyncio.run(main())
    assert names_in(copy) == names_in(project)
    assert ((copy / odd).read_text(), (copy / "twin").read_text()) == ("odd", "echo ran")
    assert os.readlink(copy / "bin/up") == "../twin"
    assert os.access(copy / "bin/tool", os.X_OK)


def test_secrets_and_the_targets_of_links_stay_on_the_host(box, scratch, caplog):
    project = scratch.folder("project")
    for name in ".env", ".env.test", ".ssh/id_rsa", "key.pem", "app.py":
        scratch.file(f"project/{name}", "text")
    scratch.file("project/.git/config", '[remote "origin"]\n\turl = https://me:hunter2@example.com/a.git\n')
    (project / "link").symlink_to(scratch.file("canary", "secret"))
    os.mkfifo(project / "pipe")
    assert box.upload_folder(project, hide=["*.pem", "!.env.test"]) == [".env", ".ssh", "key.pem", "pipe"]
    assert "upload_folder left out 4" in caplog.text
    assert [entry.name for entry in box.list_files()] == [".env.test", ".git", "app.py", "link"]
    assert box.read_file(".git/config") == b'[remote "origin"]\n\turl = https://example.com/a.git\n'
    with pytest.raises(NotFoundError):
        box.read_file("link")


@pytest.mark.parametrize("protect", [True, False])
def test_no_link_that_leads_out_is_made(box, scratch, protect):
    out = scratch.folder("out")
    (out / "hosts_own").symlink_to(scratch.folder("elsewhere"))
    shell(box, "mkdir d; echo 1 > f; ln -s ../f d/fine; ln -s .. d/top; ln -s /etc/passwd absolute")
    shell(box, "ln -s ../.. d/above; ln -s d/top/.. chained; ln -s hosts_own/x through")
    assert box.download_folder(".", out, protect=protect) == ["absolute", "chained", "d/above", "through"]
    assert (out / "d/fine").read_text() == "1\n"
    assert sorted(os.listdir(out)) == ["d", "f", "hosts_own"]


def test_nothing_is_written_through_the_hosts_own_links(box, scratch):
    out, elsewhere = scratch.folder("out"), scratch.folder("elsewhere")
    canary = scratch.file("elsewhere/canary", "kept")
    (out / "folder").symlink_to(elsewhere)
    (out / "file").symlink_to(canary)
    os.link(canary, out / "twin")
    scratch.file("out/plain", "kept")
    shell(box, "mkdir folder plain; for f in folder/canary file twin plain/x; do echo new > $f; done")
    shell(box, "ln -s canary folder/link")
    assert box.download_folder(".", out) == ["file", "folder", "plain"]
    assert (names_in(elsewhere), canary.read_text()) == (["canary"], "kept")
    assert ((out / "twin").read_text(), (out / "plain").read_text()) == ("new\n", "kept")


def test_what_the_host_would_run_comes_out_only_when_asked(box, scratch):
    out = scratch.folder("out")
    secret = scratch.file("out/.env", "mine")
    shell(
        box, "mkdir -p .git/hooks .vscode x/hooks; touch .git/hooks/pre-commit .vscode/tasks.json .env a.py"
    )
    shell(box, "ln -s x .github; ln -s .env README; chmod 777 a.py")
    assert box.download_folder(".", out) == [".env", ".git/hooks", ".github", ".vscode", "README"]
    assert names_in(out) == [".env", ".git", "a.py", "x", "x/hooks"]
    assert (secret.read_text(), (out / "a.py").stat().st_mode & 0o7777) == ("mine", 0o755)
    assert box.download_folder(".", out, protect=False) == []
    assert (out / ".git/hooks/pre-commit").exists()


def test_no_module_lands_where_this_program_imports_from(box, scratch, monkeypatch):
    scripts = scratch.folder("scripts")
    monkeypatch.setattr(sys, "path", [str(scripts), *sys.path])
    shell(box, "mkdir scripts; touch __init__.py scripts/json.py")
    for folder in scripts, scripts / "code":
        with pytest.raises(InvalidRequestError, match="next import"):
            box.download_folder(".", folder)
    assert box.download_folder(".", scratch.path) == ["scripts"]
    assert names_in(scripts) == []
    assert box.download_folder("scripts", scripts / "results") == []


def test_a_folder_that_code_can_write_is_not_copied(scratch):
    project = scratch.folder("project")
    data = scratch.folder("project/data")
    scratch.file("project/a", "1")
    with Sandbox(workspace=data) as box:
        shell(box, f"ln -s {scratch.folder('elsewhere')} link")
        for folder in data, data / "link":
            with pytest.raises(DeniedError, match="code can write"):
                box.upload_folder(folder, "/tmp/in")
            with pytest.raises(DeniedError, match="code can write"):
                box.download_folder(".", folder)
        assert box.upload_folder(project, "/tmp/in") == ["data"]
        shell(box, "mkdir /tmp/in/data; touch /tmp/in/data/x")
        assert box.download_folder("/tmp/in", project) == ["data"]


@pytest.mark.parametrize(
    "line",
    [
        "truncate -s 2M sparse",
        "seq 300 | xargs touch",
        "truncate -s 400K a; ln a b; ln a c",
        "mkdir -p $(printf 'd/%.0s' $(seq 129))",
    ],
    ids=["sparse", "many", "hard links", "deep"],
)
def test_a_download_is_bounded(scratch, line):
    with Sandbox(download_limit="1M") as box:
        shell(box, f"mkdir /tmp/big; cd /tmp/big; {line}")
        with pytest.raises(TooLargeError):
            box.download_folder("/tmp/big", scratch.path / "out")
    assert not (scratch.path / "out").exists()


def test_a_missing_folder_is_an_error(box, scratch):
    with pytest.raises(FileNotFoundError):
        box.upload_folder(scratch.path / "missing")
    with pytest.raises(NotFoundError):
        box.download_folder("missing", scratch.path / "out")
    assert not (scratch.path / "out").exists()


def archive_of(*entries):
    """An honest guest never sends these, so they are made here."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, kind, target in [("first", tarfile.REGTYPE, ""), *entries]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    return packed


@pytest.mark.parametrize(
    ("name", "kind", "target"),
    [
        ("../escaped", tarfile.REGTYPE, ""),
        ("a/../../escaped", tarfile.DIRTYPE, ""),
        ("{}/escaped", tarfile.REGTYPE, ""),
        (".", tarfile.SYMTYPE, "first"),
        ("twin", tarfile.LNKTYPE, "../canary"),
    ],
)
def test_a_forged_archive_is_refused_before_anything_is_written(scratch, name, kind, target):
    scratch.file("canary", "kept")
    before = names_in(scratch.path)
    with pytest.raises(DeniedError, match="nothing was written"):
        _copying.unpack(
            archive_of((name.format(scratch.path), kind, target)), f"{scratch.path}/out", 1 << 20, [], []
        )
    assert names_in(scratch.path) == before


def test_folders_that_a_forged_archive_does_not_list_count_toward_the_limit(scratch):
    packed = archive_of(*[(f"{top}/" + "d/" * 100 + "f", tarfile.REGTYPE, "") for top in "abc"])
    with pytest.raises(TooLargeError):
        _copying.unpack(packed, f"{scratch.path}/out", 1 << 20, [], [])


def test_a_forged_archive_cannot_write_through_its_own_link_or_make_a_device(scratch):
    out, elsewhere = scratch.path / "out", scratch.folder("elsewhere")
    packed = archive_of(
        ("link", tarfile.SYMTYPE, "../elsewhere"),
        ("link/deep/file", tarfile.REGTYPE, ""),
        ("here", tarfile.SYMTYPE, "."),
        ("here/up", tarfile.SYMTYPE, ".."),
        ("device", tarfile.CHRTYPE, ""),
    )
    assert _copying.unpack(packed, str(out), 1 << 20, None, []) == ["device", "here/up", "link"]
    assert names_in(elsewhere) == []
    assert not os.path.lexists(out / "up")
    with pytest.raises(DeniedError, match="cannot be read"):
        _copying.unpack(io.BytesIO(b"x" * 1024), str(out), 1 << 20, None, [])
