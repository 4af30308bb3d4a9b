"""Hosts that are set up unusually."""

import pytest

from support.hosts import enter_user_namespace, remounting_proc
from support.needs import need
from support.users import CURRENT

ACCESS_TIMES = {"noatime": 1 << 10, "nodiratime": 1 << 11, "strictatime": 1 << 24}


@pytest.mark.parametrize("user", [CURRENT], ids=str)
@pytest.mark.parametrize("option", ACCESS_TIMES)
def test_proc_may_keep_access_times_in_any_way(shutfast, option):
    need(CURRENT.is_root, "root, to remount /proc")
    report = shutfast.under(remounting_proc(ACCESS_TIMES[option])).enforcement("--backend", "native")
    assert report["isolation"] == "full"


@pytest.mark.parametrize("user", [CURRENT], ids=str)
def test_a_root_with_no_other_id_to_give_is_refused(shutfast):
    need(CURRENT.is_root, "root")
    native = shutfast.with_options("--backend", "native")
    said = native.under(lambda: enter_user_namespace("0 0 1")).refusal(
        "--", "true", code="isolation_unavailable"
    )
    assert "host's root" in said
    assert native.under(lambda: enter_user_namespace("0 0 65536")).enforcement()["isolation"] == "full"
