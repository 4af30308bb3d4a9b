"""A private server's sandboxes have the time zone that the program has when it opens them."""

from shutfast import Sandbox


def test_the_programs_time_zone_applies(monkeypatch):
    for zone, name in ("JST-9", "JST"), ("IST-5:30", "IST"):
        monkeypatch.setenv("TZ", zone)
        with Sandbox() as sandbox:
            assert sandbox.run("import time; print(time.tzname[0])").stdout == f"{name}\n"
