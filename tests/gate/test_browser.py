"""The console in a real browser. With SHUTFAST_SCREENSHOTS=DIR, each page is saved there."""

import os
import sys
from pathlib import Path

import pytest

from gate.desk import Desk
from support.browser import open_browser
from support.command import printed
from support.server import one_user

pytestmark = one_user

CONFIG = """
[gate]
sources = ["coder", "researcher"]
presets = ["destructive"]
ask = ["git push", "tee"]
"""
PUBLISH = "cd report\ngit add -A && git commit -m 'Add the Q3 revenue chart'\ngit push origin main"
CHART = """
import matplotlib.pyplot as plt, pandas as pd
sales = pd.DataFrame({"revenue": [6996, 4210, 5335]}, index=["North", "South", "West"])
sales.plot.bar(rot=0, figsize=(6, 2.6)); print("3 regions"); sales
"""
PAYLOAD = "<img src=x onerror='window.hacked=1'><script>window.hacked=1</script>"


@pytest.fixture
def browser(tmp_path):
    with open_browser(tmp_path) as browser:
        yield browser


def capture(browser, name):
    if folder := os.environ.get("SHUTFAST_SCREENSHOTS"):
        Path(folder, f"{name}.png").write_bytes(browser.screenshot())


def sign_in(browser, client):
    browser.open(f"{client.url}/console")
    capture(browser, "sign-in")
    browser.type("#token", client.token + "\n")
    browser.expect("Sign out")


def test_a_person_signs_in_approves_denies_and_reads_the_log(own_server, browser):
    desk = Desk(own_server, CONFIG)
    api = own_server.client("analytics")
    sign_in(browser, own_server.admin)
    browser.expect("Nothing is waiting")

    denied_run, to_deny = desk.ask(api.fresh, code=PUBLISH, language="bash", source="coder")
    approved_run, to_approve = desk.ask(api.fresh, code=desk.script + " # \u202eenil", source="researcher")
    browser.expect("git push origin main", f"#{to_deny}")
    browser.expect("U+202E", f"#{to_approve} pre mark")
    browser.type(f"#{to_deny} input[name=reason]", "Open a pull request")
    _, decided_elsewhere = desk.ask()
    browser.expect("3", "#waiting")
    desk.decide(decided_elsewhere, "deny").ok()
    browser.expect("no longer pending", f"#{decided_elsewhere}")
    browser.expect("Approve", f"#{to_approve} button.primary:enabled")
    capture(browser, "approvals")

    browser.click(f"#{to_deny} button.danger")
    assert "Open a pull request" in api.get(f"/v1/runs/{denied_run}", wait="30s").refusal("denied")
    browser.expect("1", "#waiting")
    assert desk.runs == 0
    browser.click(f"#{to_approve} button.primary:enabled")
    assert printed(api.wait(approved_run)) == "ran"
    browser.expect("Nothing is waiting")
    capture(browser, "decided")

    browser.click("nav a[href$=audit]")
    for event in "approval_denied", "approval_approved", "run_finished", "console_signed_in":
        browser.expect(event, "table")
    capture(browser, "audit")
    browser.click("header button")
    browser.expect("Sign in")
    assert browser.complaints() == []


def test_output_and_charts_are_shown_and_a_workloads_html_never_runs(own_server, browser):
    server = own_server.start(
        f'python.interpreter = "{sys.executable}"\n[profiles.open]\nwaive = ["network"]'
    )
    box = server.client("analytics").sandbox()
    chart = box.run(code=CHART, source="coder")
    forms = {"_repr_html_": PAYLOAD, "_repr_svg_": f"<svg>{PAYLOAD}</svg>", "_repr_png_": f'">{PAYLOAD}'}
    code = f"print({PAYLOAD!r}); type('A', (), {{name: lambda _, v=v: v for name, v in {forms!r}.items()}})()"
    hostile = box.run(code=code, source=PAYLOAD)
    sign_in(browser, server.admin)
    browser.expect("these guarantees are waived: network", ".isolation")

    browser.open(f"{server.url}/console/runs/{chart['id']}")
    browser.expect("3 regions")
    assert browser.evaluate("document.querySelector('main img').naturalWidth") > 100
    capture(browser, "run")
    pages = {
        f"runs/{hostile['id']}": PAYLOAD,
        "runs": PAYLOAD,
        "audit": PAYLOAD,
        "sandboxes": box.id,
        "confinement": "seccomp",
    }
    for page, shown in pages.items():
        browser.open(f"{server.url}/console/{page}")
        browser.expect(shown)
        assert browser.evaluate(
            "[window.hacked, document.querySelectorAll('main script, [onerror]').length]"
        ) == [None, 0]
        capture(browser, page.replace("/", "-")[:11])
