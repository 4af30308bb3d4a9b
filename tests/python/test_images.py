"""The `image` option."""

import pytest

from shutfast import DeniedError, Sandbox, run, run_batch
from support.oci import listed
from support.small_image import SHOW_MARK, store_marked

IMAGE = "localhost/acme/a:1"


@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "shared"])
def test_every_entry_point_runs_in_the_image(shutfast, serving, monkeypatch, is_shared):
    store_marked(shutfast, IMAGE, "a")
    monkeypatch.setenv("XDG_DATA_HOME", f"{shutfast.env['HOME']}/.local/share")
    if is_shared:
        serving('pull = false\nimages = ["localhost/acme/*"]')
        with pytest.raises(DeniedError, match="does not allow"):
            run(SHOW_MARK, language="sh", image="localhost/other")
    assert run(SHOW_MARK, language="sh", image=IMAGE).stdout == "a\n"
    assert [result.stdout for result in run_batch([SHOW_MARK], language="sh", image=IMAGE)] == ["a\n"]
    with Sandbox(image=IMAGE) as sandbox:
        assert sandbox.run(SHOW_MARK, language="sh").stdout == "a\n"


def test_an_image_can_be_named_by_its_id(shutfast, monkeypatch):
    store_marked(shutfast, IMAGE, "a")
    monkeypatch.setenv("XDG_DATA_HOME", f"{shutfast.env['HOME']}/.local/share")
    with Sandbox(image=listed(shutfast)[IMAGE]["id"], backend="native") as sandbox:
        assert sandbox.run(SHOW_MARK, language="sh").stdout == "a\n"
