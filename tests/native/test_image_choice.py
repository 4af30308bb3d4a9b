"""Which back end `auto` takes for an image, when it pulls, and how the store is kept from sandboxes.

Every engine here is a script, and every image's registry is on loopback.
"""

import pytest

from support.command import printed
from support.oci import store_of
from support.small_image import SHOW_MARK, open_registry, store_marked

NO_ANSWER = "echo 'Cannot connect to the daemon' >&2; exit 1"
ANSWERS_AND_REFUSES = "case $1 in run) echo 'refused by policy' >&2; exit 1;; esac"


@pytest.fixture
def registry():
    with open_registry("pulled") as registry:
        yield registry


@pytest.fixture
def image(registry):
    return f"{registry.host}/team/tool:1"


@pytest.fixture
def beside(shutfast, scratch):
    """Gives shutfast a PATH with a `docker` that runs this script, or with no engine."""

    def with_docker(script=None):
        if script:
            scratch.file("engines/docker", f'#!/bin/sh\necho "$1" >> "$0.calls"\n{script}\n', mode=0o755)
        return shutfast.with_env(PATH=scratch.folder("engines"))

    return with_docker


@pytest.mark.parametrize("docker", [None, NO_ANSWER], ids=["absent", "silent"])
def test_with_no_engine_auto_pulls_once_and_runs_on_native(beside, registry, image, docker):
    done = beside(docker).run("--json", "--image", image, "--", "sh", "-c", SHOW_MARK)
    assert (printed(done.result), done.result["enforcement"]["backend"]) == ("pulled", "native")
    assert f"pulling {image}" in done.stderr
    assert "layer 1 of 1" in done.stderr
    registry.seen.clear()
    again = beside(docker).run("--image", image, "--", "sh", "-c", SHOW_MARK)
    assert (again.output, again.stderr, registry.seen) == ("pulled\n", "", [])


def test_auto_asks_no_engine_about_a_stored_image(beside, scratch, image):
    shutfast = beside(ANSWERS_AND_REFUSES)
    store_marked(shutfast, image, "stored")
    assert printed(shutfast.sh(SHOW_MARK, "--image", image)) == "stored"
    assert not (scratch.path / "engines/docker.calls").exists()
    for options in ["--backend", "docker"], ["--runtime", "runsc"]:
        said = shutfast.refusal(*options, "--image", image, "--", "sh", code="isolation_unavailable")
        assert "refused by policy" in said


def test_an_engine_that_answers_and_refuses_is_not_replaced(beside, registry, image):
    shutfast = beside(ANSWERS_AND_REFUSES)
    assert "refused by policy" in shutfast.refusal("--image", image, "--", "sh", code="isolation_unavailable")
    assert registry.seen == []
    assert printed(shutfast.sh(SHOW_MARK, "--backend", "native", "--image", image)) == "pulled"


@pytest.mark.parametrize(
    ("config", "code"), [("pull = false", "isolation_unavailable"), ('gate.default = "deny"', "denied")]
)
def test_nothing_is_pulled_for_a_run_that_may_not(beside, scratch, registry, image, config, code):
    beside().refusal("--config", scratch.file("etc/c.toml", config), "--image", image, "--", "sh", code=code)
    assert registry.seen == []


def test_no_grant_may_overlap_the_store(shutfast, image):
    home, store = shutfast.env["HOME"], store_of(shutfast)
    planted = shutfast.sh(f"mkdir -p {store} && touch {store}/planted", "--workspace", home)
    assert planted["set_aside"]
    assert not store.exists()
    store_marked(shutfast, image, "stored")
    for option, path in ("--read", home), ("--workspace", home), ("--write", store / "layers"):
        assert "the image store" in shutfast.refusal(option, path, "--", "true")


def test_doctor_says_that_layers_work_and_makes_no_store(beside, image):
    shutfast = beside().with_env(PATH="/nonexistent")
    report = shutfast.call("doctor", "--json").json
    assert report["overlays"] == report["images"] == {"usable": True}
    assert not store_of(shutfast).exists()
    nowhere = shutfast.with_env(XDG_DATA_HOME="/proc/absent").call("doctor", "--json").json
    assert not nowhere["images"]["usable"]
    assert "/proc/absent" in nowhere["images"]["reason"]
    tried = shutfast.call("doctor", "--json", "--image", image).json
    assert [each["name"] for each in tried["backends"]] == ["native"]
