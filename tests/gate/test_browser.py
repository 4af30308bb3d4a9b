"""The console in a real browser. With SHUTFAST_SCREENSHOTS=DIR, each page is saved there."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gate.desk import Desk
from support.browser import open_browser
from support.command import printed
from support.history import fill
from support.host import wait_until
from support.reverse_proxy import behind_nginx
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


TERMINAL = r"""
import sys
print("\x1b[1;32mPASSED\x1b[0m 12 tests, \x1b[38;5;208mskipped\x1b[0m 1")
for percent in range(101):
    print(f"\r{percent:3}% |{'█' * (percent // 5):20}|", end="", file=sys.stderr)
print("done ✔️ 👩‍💻\nבכל שעה")
"""
LEFT_EDGES = """(() => {
    const text = document.querySelector('#output pre').lastChild, range = document.createRange();
    return [...'בש'].map((letter) => {
        range.setStart(text, text.data.indexOf(letter));
        range.setEnd(text, text.data.indexOf(letter) + 1);
        return range.getBoundingClientRect().left;
    });
})()"""


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    shared_browser.resize(1180, 900)
    shared_browser.complaints()
    yield shared_browser
    shared_browser.open("about:blank")


def capture(browser, name):
    """Checks that the page fits a phone's width too."""
    for width, suffix in (390, "-narrow"), (1180, ""):
        browser.resize(width, 900)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SHUTFAST_SCREENSHOTS"):
            Path(folder, f"{name}{suffix}.png").write_bytes(browser.screenshot())


def sign_in(browser, client):
    browser.open(f"{client.url}/console")
    capture(browser, "sign-in")
    browser.type("#token", client.token + "\n")
    browser.expect("Sign out")


def test_a_person_signs_in_approves_denies_and_reads_the_log(own_server, browser):
    desk = Desk(own_server, CONFIG)
    api = own_server.client("analytics")
    sign_in(browser, own_server.admin)
    browser.click("nav a[href$=approvals]")
    browser.expect("Nothing is waiting", ".empty")

    denied_run, to_deny = desk.ask(api.fresh, code=PUBLISH, language="bash", source="coder")
    approved_run, to_approve = desk.ask(api.fresh, code=desk.script + " # \u202eenil", source="researcher")
    browser.expect("git push origin main", f"#{to_deny}")
    browser.expect("U+202E", f"#{to_approve} pre mark")
    browser.type(f"#{to_deny} input[name=reason]", "Open a pull request")
    _, decided_elsewhere = desk.ask()
    browser.expect("3", "#waiting")
    desk.decide(decided_elsewhere, "deny").ok()
    browser.expect(f"denied by {desk.api.tenant} · approve", f"#{decided_elsewhere} .decision")
    browser.expect("Approve", f"#{to_approve} button.primary:enabled")
    capture(browser, "approvals")

    browser.click(f"#{to_deny} button.danger:enabled")
    assert "Open a pull request" in api.get(f"/v1/runs/{denied_run}", wait="30s").refusal("denied")
    # This can move the next card, whose buttons are then disabled for a moment.
    browser.expect("denied by you", f"#{to_deny} .decision")
    browser.expect("1", "#waiting")
    assert desk.runs == 0
    browser.click(f"#{to_approve} button.primary:enabled")
    assert printed(api.wait(approved_run)) == "ran"
    browser.expect("approved by you", f"#{to_approve} .decision")
    browser.expect("Outcome: exit 0", f"#{to_approve} .decision")
    assert browser.text(f"#{to_approve} .decision time")
    browser.expect("Nothing is waiting")
    browser.expect("exit 0", "#decided")
    capture(browser, "decided")

    browser.click("nav a[href$=audit]")
    for event in (
        "Approval denied",
        "Approval approved",
        "exit 0 after",
        "Console signed in",
        "analytics · run",
    ):
        browser.expect(event, "table")
    capture(browser, "audit")
    browser.click("select[name=event] option[value=run_finished]")
    wait_until(
        lambda: browser.evaluate("document.querySelectorAll('tbody tr').length") == 1, "one entry is left"
    )
    browser.click(f"tbody a[href$={approved_run}]")
    browser.expect("approved by you", "#approval")
    browser.expect("echo ran", "#code")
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


def test_a_double_click_or_enter_makes_no_decision_of_its_own(desk, browser):
    approvals = [desk.ask()[1] for _ in range(4)]
    sign_in(browser, desk.approver)
    browser.resize(1180, 2400)
    browser.expect("Deny", f"#{approvals[0]} button.danger:enabled")
    browser.type(f"#{approvals[0]} input[name=reason]", "not sure\n")
    browser.expect("Enter decides nothing", f"#{approvals[0]} .hint")
    assert desk.pending() == approvals
    for index, gap_ms in enumerate([0, 150, 900]):
        browser.double_click(f"#{approvals[index]} button.danger:enabled", gap_ms)
        browser.expect("denied by you", f"#{approvals[index]} .decision")
        assert desk.pending() == approvals[index + 1 :]


def test_a_card_whose_sandbox_or_token_has_gone_says_so(desk, browser):
    box, leaver = desk.api.sandbox(), desk.server.client(desk.api.tenant)
    in_box, of_leaver, kept = (desk.ask(runner)[1] for runner in (box, leaver.fresh, None))
    sign_in(browser, desk.approver)
    box.call("DELETE").ok(204)
    assert desk.status(in_box) == "voided"
    desk.server.command("token", "revoke", leaver.token)
    assert desk.pending() == [kept]
    browser.expect("its sandbox is gone", f"#{in_box} .decision")
    browser.expect("was revoked", f"#{of_leaver} .decision")
    assert browser.evaluate("document.querySelectorAll('.decide').length") == 1


def test_output_looks_as_it_would_in_a_terminal(server, api, browser):
    run = api.fresh.run(code=TERMINAL)["id"]
    sign_in(browser, api)
    browser.open(f"{server.url}/console/runs/{run}")
    browser.expect("PASSED 12 tests, skipped 1\ndone ✔️ 👩‍💻\nבכל שעה", "#output")
    bar = browser.evaluate("document.querySelectorAll('#output pre')[1].innerText")
    assert bar == f"100% |{'█' * 20}|\n"
    colours = "[...document.querySelectorAll('#output pre span')].map((each) => getComputedStyle(each).color)"
    assert browser.evaluate(colours) == ["rgb(86, 211, 100)", "rgb(255, 135, 0)"]
    assert browser.evaluate("document.querySelectorAll('mark').length") == 0
    first_letter, last_letter = browser.evaluate(LEFT_EDGES)
    assert first_letter > last_letter
    capture(browser, "terminal")
    browser.click("#output .heading a")
    browser.expect(r"\u{1b}[1;32mPASSED", "#output")
    assert browser.complaints() == []


def test_an_operator_ends_a_runaway_over_tls_behind_a_reverse_proxy(own_server, browser, tmp_path):
    desk = Desk(own_server, CONFIG)
    box, _ = own_server.client("analytics").sandbox(), desk.api.sandbox()
    with behind_nginx(own_server, tmp_path) as url:
        sign_in(browser, replace(own_server.admin, url=url))
        assert browser.call("GET", "/cookie/shutfast_console")["secure"]
        browser.click("nav a[href$=approvals]")
        approved, approval = desk.ask()
        browser.click(f"#{approval} button.primary:enabled")
        assert printed(desk.api.wait(approved)) == "ran"

        browser.click("nav a[href$=sandboxes]")
        browser.expect(box.id)
        run = box.start("head -c 90M /dev/zero > data; echo working; timeout 60 yes > /dev/null")
        fresh = desk.api.fresh.start("sleep 300")
        browser.expect("1 run", "table.sandboxes")
        browser.expect(fresh, "table.fresh")
        capture(browser, "busy")
        browser.open(f"{url}/console/sandboxes/{box.id}")
        browser.expect("yes", "table.processes")
        capture(browser, "sandbox")
        browser.open(f"{url}/console/runs/{run}")
        browser.expect("working", "#output")
        capture(browser, "running")
        browser.open(browser.evaluate("document.querySelector('a[href$=cancel]').href"))
        capture(browser, "confirm")
        browser.click("button.destroy")
        browser.expect("cancelled", ".title")
        assert box.client.wait(run)["outcome"] == "cancelled"
        for action, is_done in (
            ("stop", lambda: box.info()["status"] == "stopped"),
            ("delete", lambda: box.client.sandbox_ids() == []),
        ):
            browser.open(browser.evaluate("location.origin") + f"/console/sandboxes/{box.id}/{action}")
            assert not is_done()
            browser.click("button.destroy")
            wait_until(is_done, f"the sandbox has had its {action}")
            browser.expect("Runs in fresh sandboxes")
        assert browser.evaluate("location.origin") == url
        assert browser.complaints() == []
        browser.open("about:blank")


def test_yesterdays_run_is_found_among_100000(own_server, browser):
    server = own_server.start("")
    fill(server, 100_000, hours=6 * 24)
    server.client("grading")
    browser.emulate("setTimezoneOverride", timezoneId="Asia/Tokyo")
    sign_in(browser, server.client("operator", "--role", "audit"))
    capture(browser, "overview")
    browser.click(".chips a[href$='7d']")
    browser.expect("100,001", ".tiles")
    browser.expect("failed 6,000", "#outcomes .legend")
    for chart in "outcomes", "load", "latency":
        marks = f"document.querySelectorAll('#{chart} svg :is(rect:not(.hover), .line)').length"
        assert browser.evaluate(marks) >= 2
    capture(browser, "week")

    browser.click("nav a[href$=runs]")
    browser.expect("100,001 runs", "#total")
    capture(browser, "history")
    browser.click("a[data-days-ago='1']")
    for name, value in ("tenant", "grading"), ("outcome", "timeout"):
        browser.click(f"select[name={name}] option[value={value}]")
        browser.expect(value, f"select[name={name}] option[selected]")
    day = browser.evaluate("Object.fromEntries(new URL(location).searchParams)")
    assert day["since"].endswith("T15:00:00.000Z")
    expected = server.admin.get("/v1/admin/runs", **day).ok()
    assert expected["total"] > 50
    browser.expect(f"{expected['total']} runs", "#total")
    browser.click("a[rel=next]")
    browser.expect("Newest", ".pager")
    browser.click("td.preview a")
    browser.expect(expected["runs"][50]["id"], "h1")
    browser.expect("from solutions import", "#code")
    assert browser.complaints() == []
