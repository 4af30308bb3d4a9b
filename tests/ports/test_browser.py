"""A real browser loads a dev server through a port, and its page reaches nothing else."""

import json
import ssl

import pytest

from support import certificates
from support.browser import open_browser
from support.dev_server import start_dev_server
from support.host import wait_until
from support.server import one_user

pytestmark = one_user

FETCH = """fetch({url}, {{credentials: 'include', mode: {mode}}})
    .then((answer) => answer.text(), () => 'failed')"""
OPEN_SOCKET = """new Promise((resolve) => {{
    const socket = new WebSocket({url});
    socket.onopen = () => resolve('open');
    socket.onerror = () => resolve('failed');
}})"""
ADD_FRAME = """new Promise((resolve) => {{
    const frame = Object.assign(document.createElement('iframe'), {{src: {url}, onload: () => resolve(0)}});
    window.onmessage = (event) => {{ window.heard = event.data; }};
    document.body.append(frame);
}})"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


def call(browser, script, **values):
    return browser.evaluate(script.format(**{name: json.dumps(value) for name, value in values.items()}))


def load(browser, site):
    browser.open(site.url + "deep/page")
    browser.expect("reloaded hot")
    assert browser.evaluate("location.href") == f"{site.origin}/deep/page"


@pytest.mark.parametrize("place", ["loopback", "domain"])
def test_a_page_loads_with_its_websocket_and_reaches_neither_the_console_nor_another_sandbox(
    own_server, scratch, browser, place
):
    if place == "loopback":
        console = own_server.start("").url
    else:
        chain, key = certificates.certify(scratch, "server")
        own_server.tls = ssl.create_default_context(cafile=chain)
        config = f'[server]\ntls_certificate = "{chain}"\ntls_key = "{key}"\n'
        port = own_server.start(config).anonymous.address[1]
        refused = own_server.client().sandbox().call("POST", "/ports", {"port": 80})
        assert "sandbox_domain" in refused.refusal("conflict")
        own_server.reload(f'{config}sandbox_domain = "boxes.example.test:{port}"').ok(204)
        # The worst case: it is one site with the sandboxes.
        console = f"https://console.example.test:{port}"
    api = own_server.client()
    victim, hostile = (start_dev_server(api.sandbox(), by_name=place == "domain") for _ in range(2))
    browser.open(f"{console}/console")
    browser.type("#token", own_server.admin.token + "\n")
    browser.expect("Sign out")
    [session] = browser.call("GET", "/cookie")
    load(browser, victim)
    browser.evaluate("document.cookie = 'victims=own'")
    assert "<title>dev" in call(browser, FETCH, url=f"{victim.origin}/control", mode="cors")

    load(browser, hostile)
    assert browser.evaluate("[document.cookie, document.referrer]") == ["", ""]
    assert call(browser, FETCH, url=f"{console}/console/overview", mode="cors") == "failed"
    assert "<title>dev" in call(browser, FETCH, url="/console/overview", mode="cors")
    assert call(browser, FETCH, url=f"{victim.origin}/ridden", mode="cors") == "failed"
    call(browser, FETCH, url=f"{victim.origin}/ridden", mode="no-cors")
    call(browser, ADD_FRAME, url=f"{victim.origin}/ridden")
    assert call(browser, OPEN_SOCKET, url=f"ws{victim.origin[4:]}/hmr?ridden") == "failed"
    for name in session["name"], "shutfast_console":
        browser.evaluate(f"document.cookie = '{name}=planted; Domain=example.test; Path=/; Secure'")
    browser.evaluate(f"location = '{victim.origin}/ridden'")
    browser.expect('"error"')
    assert [request for request in victim.seen() if "ridden" in request["path"]] == []
    everything = json.dumps(hostile.seen())
    secrets = [session["value"], victim.prefix[1:], hostile.prefix[1:], "victims"]
    assert [secret for secret in secrets if secret in everything] == []
    browser.open(f"{console}/console")
    browser.expect("Sign out")
    cookies = browser.call("GET", "/cookie")
    assert [each["value"] for each in cookies if each["name"] == session["name"]] == [session["value"]]


def test_the_whole_url_works_from_another_sites_link_and_frame(api, browser):
    outer, linked, framed = (start_dev_server(api.sandbox()) for _ in range(3))
    load(browser, outer)
    call(browser, ADD_FRAME, url=framed.url)
    wait_until(lambda: browser.evaluate("window.heard") == "reloaded hot", "the frame has loaded")
    browser.evaluate(f"location = '{linked.url}page?a=1&amp;b#/route'")
    wait_until(lambda: "/hmr" in [request["path"] for request in linked.seen()], "the link has loaded")
    assert browser.evaluate("location.href") == f"{linked.origin}/page?a=1&amp;b#/route"
    assert linked.prefix[1:] not in json.dumps(linked.seen())


def test_a_page_cannot_read_another_sandboxs_answer_from_the_cache(own_server, browser):
    port = own_server.start("").anonymous.address[1]
    # Chromium caches nothing that came with a self-signed certificate.
    own_server.reload(f'server.sandbox_domain = "http://boxes.example.test:{port}"').ok(204)
    api = own_server.client()
    victim, hostile = (start_dev_server(api.sandbox(), by_name=True) for _ in range(2))
    cached = f"{victim.origin}/headers?Cache-Control=max-age%3D600&Access-Control-Allow-Origin=*"
    read = "fetch({url}).then((answer) => answer.text().then(() => answer.status), () => 'failed')"
    load(browser, victim)
    assert [call(browser, read, url=cached) for _ in range(2)] == [200, 200]
    assert sum("/headers" in request["path"] for request in victim.seen()) == 1
    load(browser, hostile)
    assert call(browser, read, url=cached) == "failed"
