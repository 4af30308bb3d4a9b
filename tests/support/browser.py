"""Drives headless Chromium through the few WebDriver calls that the tests need."""

import base64
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.client import Client
from support.host import wait_until
from support.listeners import reserved_port
from support.needs import need_program

ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--window-size=1180,900",
    "--no-proxy-server",
    # The browser's own calls home go nowhere.
    "--host-resolver-rules=MAP *.example.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.*",
]


class Browser:
    def __init__(self, driver: Client, profile: Path) -> None:
        self.driver = driver
        options = {"binary": need_program("chromium"), "args": [*FLAGS, f"--user-data-dir={profile}"]}
        wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}
        # The tests' own certificates are self-signed.
        wanted["acceptInsecureCerts"] = True
        session = driver.post("/session", {"capabilities": {"alwaysMatch": wanted}}).ok()["value"]
        self.route = f"/session/{session['sessionId']}"

    def call(self, method: str, route: str = "", **body: object):
        return self.driver.call(method, self.route + route, body if method == "POST" else None).ok()["value"]

    def open(self, url: str) -> None:
        self.call("POST", "/url", url=url)

    def evaluate(self, expression: str):
        return self.call("POST", "/execute/sync", script=f"return {expression}", args=[])

    def text(self, selector: str = "body") -> str:
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def expect(self, text: str, selector: str = "body") -> None:
        wait_until(lambda: text in self.text(selector), f"{selector} shows {text!r}")

    def _element(self, selector: str) -> str:
        found = []

        def find() -> list:
            found.extend(self.call("POST", "/elements", using="css selector", value=selector))
            return found

        wait_until(find, f"there is a {selector}")
        return f"/element/{found[0][ELEMENT]}"

    def click(self, selector: str) -> None:
        self.call("POST", f"{self._element(selector)}/click")

    def double_click(self, selector: str, gap_ms: int) -> None:
        """Clicks twice at the place where the element is at first."""
        origin = {ELEMENT: self._element(selector).rpartition("/")[2]}
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        move = {"type": "pointerMove", "origin": origin, "x": 0, "y": 0}
        steps = [move, *click, {"type": "pause", "duration": gap_ms}, *click]
        self.call("POST", "/actions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])

    def emulate(self, what: str, **settings: object) -> None:
        """Calls a method of the DevTools protocol's `Emulation` domain."""
        self.call("POST", "/goog/cdp/execute", cmd=f"Emulation.{what}", params=settings)

    def resize(self, width: int, height: int) -> None:
        self.emulate(
            "setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False
        )

    def type(self, selector: str, keys: str) -> None:
        self.call("POST", f"{self._element(selector)}/value", text=keys)

    def complaints(self) -> list[str]:
        return [entry["message"] for entry in self.call("POST", "/se/log", type="browser")]

    def screenshot(self) -> bytes:
        return base64.b64decode(self.call("GET", "/screenshot"))


@contextmanager
def open_browser(folder: Path) -> Iterator[Browser]:
    program, env = need_program("chromedriver"), {"HOME": str(folder), "PATH": "/usr/bin:/bin"}
    # With --port=0 it takes a port that is free for IPv6, and exits if that is in use for IPv4.
    with (
        reserved_port() as port,
        subprocess.Popen([program, f"--port={port}"], env=env, stdout=subprocess.PIPE, text=True) as driver,
    ):
        try:
            assert any("started successfully" in line for line in driver.stdout)
            browser = Browser(Client(f"http://127.0.0.1:{port}"), folder / "profile")
            try:
                yield browser
            finally:
                browser.call("DELETE")
        finally:
            driver.kill()
