"""Hosts that are set up unusually."""

import pytest

from support.hosts import remounting_proc
from support.needs import need
from support.users import CURRENT

ACCESS_TIMES = {"noatime": 1 << 10, "nodiratime": 1 << 11, "strictatime": 1 << 24}


@pytest.mark.parametrize("user", [CURRENT], ids=str)
@pytest.mark.parametrize("option", ACCESS_TIMES)
def test_proc_may_keep_access_times_in_any_way(shutfast, option):
    need(CURRENT.is_root, "root, to remount /proc")
    report = shutfast.under(remounting_proc(ACCESS_TIMES[option])).enforcement("--backend", "native")
    assert report["isolation"] == "full"
