"""Builds templates with the real client, in a small image from a registry on loopback."""

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file

from support.e2b import E2bApi
from support.small_image import open_registry


@pytest.fixture
def registry():
    with open_registry("pulled", programs=["/bin/cp", "/bin/chmod"]) as opened:
        yield opened


@pytest.fixture
def e2b_api(own_server, registry):
    config = f'images = ["{registry.host}/*"]\ntenants.acme.registries.private_hosts = ["{registry.host}"]'
    return E2bApi(own_server.start(config).client("acme"))


def test_every_kind_of_step_and_a_template_on_top(registry, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/a.txt").write_text("a\n")
    (tmp_path / "src/link").symlink_to("deep/a.txt")
    (tmp_path / "b.txt").write_text("b\n")
    (tmp_path / "tool").write_text('read mark < /mark; echo "$mark $1"')
    template = (
        Template(file_context_path=tmp_path)
        .from_image(f"{registry.host}/shell:1")
        .set_user("root")
        .set_workdir("/app")
        .copy("src", "code")
        .copy("*.txt", "/home/user/")
        .copy("tool", "/opt/bin/renamed", mode=0o755)
        .set_envs({"PATH": "/opt/bin:$PATH", "WORD": '"$(x)" `y`'})
        .run_cmd('renamed "$WORD" > made; echo printed')
        .set_start_cmd("echo started >> /app/starts; : > /app/ready", wait_for_file("/app/ready"))
    )
    logs = []
    built = Template.build(template, "app", on_build_logs=lambda entry: logs.append(entry.message))
    assert logs.count("printed") == 1
    Template.assign_tags("app", "v1")
    tags = [(each.tag, each.build_id) for each in Template.get_tags("app")]
    assert tags == [("default", built.build_id), ("v1", built.build_id)]
    assert (Template.exists("app"), Template.exists("absent")) == (True, False)

    Template.build(Template().from_template("app:v1").run_cmd("renamed again > more"), "top")
    sandbox = Sandbox.create("top")
    for path, content in {
        "/app/code/link": "a\n",
        "/home/user/b.txt": "b\n",
        "/app/made": 'pulled "$(x)" `y`\n',
        "/app/more": "pulled again\n",
        "/app/starts": "started\n",
    }.items():
        assert sandbox.files.read(path) == content

    with pytest.raises(BuildException, match="exit code 7"):
        Template.build(Template().from_template("app").run_cmd("exit 7"), "broken")
