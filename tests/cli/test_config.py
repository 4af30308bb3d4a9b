"""Policy from a TOML file: profiles, and how flags combine with it."""

import pytest

from support.command import printed

PROFILES = """
env = { LEVEL = "top", SHARED = "both" }
filesystem = { read = ["../data"] }

[profiles.narrow]
env = { LEVEL = "narrow" }
filesystem = { read = [] }
"""


@pytest.fixture
def configured(shutfast, scratch):
    return lambda text: shutfast.with_options("--config", scratch.file("etc/policy.toml", text))


def test_a_file_and_flags_spell_the_same_policy(shutfast, configured, scratch, workspace):
    data, out = scratch.folder("data"), scratch.folder("out")
    from_file = configured(f"""
        backend = "native"
        waive = ["disk"]
        filesystem = {{ workspace = "{workspace}", read = ["{data}"], write = ["{out}"] }}
        network = {{ allow = [] }}
        limits = {{ timeout = "90s", memory = "256M", pids = 64, disk = "32M", output = "1M" }}
    """).enforcement()
    from_flags = shutfast.enforcement(
        *["--backend", "native", "--waive", "disk", "--workspace", workspace, "--read", data, "--write", out],
        *["--timeout", "1m30s", "--memory", "256M", "--pids", "64", "--disk", "32M", "--output-limit", "1M"],
    )
    assert from_file == from_flags
    assert from_file["policy_digest"] != shutfast.enforcement()["policy_digest"]


def test_an_empty_file_is_the_default_policy(shutfast, configured):
    assert configured("").enforcement() == shutfast.enforcement()


def test_a_flag_overrides_the_file(configured):
    box = configured("limits.output = 4\nenv.WORD = 'from-file'")
    assert box.sh("echo $WORD")["stdout"] == "from"
    assert printed(box.sh("echo $WORD", "--output-limit", "1K", "--env", "WORD=from-flag")) == "from-flag"


def test_a_profile_inherits_and_can_narrow(configured, scratch):
    canary = scratch.canary("data/canary")
    box = configured(PROFILES)
    script = f"echo $LEVEL $SHARED; cat {canary.path}; true"
    assert printed(box.sh(script)).split() == ["top", "both", canary.secret]
    assert printed(box.sh(script, "--profile", "narrow")).split() == ["narrow", "both"]


def test_a_grant_by_flag_adds_to_the_files(configured, scratch):
    first, second = scratch.canary("data/canary"), scratch.canary("more/canary")
    result = configured(PROFILES).sh(f"cat {first.path} {second.path}", "--read", second.path.parent)
    assert printed(result) == first.secret + second.secret


def test_a_tilde_is_the_callers_home(configured, scratch):
    canary = scratch.canary("home/notes/canary")
    assert printed(configured("filesystem.read = ['~/notes']").sh(f"cat {canary.path}")) == canary.secret


def test_an_unknown_profile_lists_the_known_ones(configured):
    message = configured(PROFILES).refusal("--profile", "wide", "--", "true")
    assert "wide" in message
    assert "narrow" in message


def test_no_file_is_picked_up_unasked(shutfast, scratch, workspace):
    for name in "shutfast.toml", ".shutfast.toml", "ws/shutfast.toml", "home/.config/shutfast/config.toml":
        scratch.file(name, "waive = ['network']")
    assert shutfast.enforcement("--workspace", workspace)["waived"] == []
    assert shutfast.enforcement("--config", "shutfast.toml")["waived"] == ["network"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("bakend = 'native'", "bakend"),
        ("limits.memroy = '1G'", "memroy"),
        ("[profiles.unused]\nlimits.pid = 5", "profiles.unused.limits.pid"),
        ("limits.memory = 'lots'", "lots"),
        ("limits.pids = 0", "limits.pids"),
        ("waive = ['everything']", "everything"),
        ("filesystem.read = ['no-such-path']", "no-such-path"),
        ("filesystem.read = 'not-a-list'", "filesystem.read"),
        ("\n\nlimits.memory = 1G", "line 3"),
        ("backend = 'host'", "--unsafe-host"),
    ],
)
def test_a_mistake_is_named(configured, text, named):
    assert named in configured(text).refusal("--", "true")


def test_a_file_saved_on_windows_is_read(configured):
    for encoding in "utf-8-sig", "utf-16":
        assert printed(configured("[env]\r\nWORD = 'read'\r\n".encode(encoding)).sh("echo $WORD")) == "read"


def test_an_endless_file_is_refused(shutfast):
    assert "/dev/zero" in shutfast.refusal("--config", "/dev/zero", "--", "true", code="too_large")


@pytest.mark.parametrize("flag", ["--read", "--write", "--workspace"])
def test_a_grant_that_holds_the_config_file_is_refused(configured, scratch, flag):
    box = configured("")
    (scratch.path / "alias").symlink_to("etc")
    for folder in "etc", "alias", ".":
        assert "policy.toml" in box.refusal(flag, folder, "--", "true")
    assert box.run(flag, scratch.folder("etc-other"), "--", "true").status == 0
