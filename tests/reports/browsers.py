"""One tab in a real browser. Playwright drives Chromium; a stock Firefox speaks WebDriver BiDi."""

import base64
import io
import itertools
import json
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
from PIL import Image

import fairgrid

TIMEOUT_SECONDS = 30  # seconds
_KEYS = {
    "Tab": "\ue004",
    "ArrowLeft": "\ue012",
    "ArrowUp": "\ue013",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
}


def write_page(directory, *runs, **options):
    fairgrid.report_runs(*runs, html=directory / "page.html", **options)
    return (directory / "page.html").as_uri()


class Tab:
    """A browser tab. `errors` collects script errors, console messages and network requests."""

    def __init__(self):
        self.errors = []

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < deadline, f"never true: {condition}"
            time.sleep(0.02)

    def wait_for_idle(self):
        self.wait_until("""!document.querySelector('[aria-busy="true"], #viewer:not([aria-busy])')""")

    def open(self, url):
        self.goto("about:blank")
        self.goto(url)
        self.wait_for_idle()

    def evaluate_on(self, selector, expression):
        """Evaluate `expression` with `node` bound to the first match of `selector`."""
        self.wait_for_idle()
        return self.evaluate(f"(node => {expression})(document.querySelector({json.dumps(selector)}))")

    def get_text(self, selector):
        """Return the visible text of the first match of `selector`."""
        return self.evaluate_on(selector, "node.checkVisibility() ? node.innerText : ''")

    def get_texts(self, selector):
        return self.evaluate_on(
            "body", f"[...node.querySelectorAll({json.dumps(selector)})].map(each => each.textContent.trim())"
        )

    def set_value(self, selector, value):
        """Set a form control's value as a user would: focus it and dispatch change events."""
        events = "['input', 'change'].forEach(kind => node.dispatchEvent(new Event(kind)))"
        self.evaluate_on(selector, f"{{node.focus(); node.value = {json.dumps(str(value))}; {events}}}")
        self.wait_for_idle()

    def click(self, selector):
        self.evaluate_on(selector, "node.scrollIntoView({block: 'center'})")
        self.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        box = self.evaluate_on(selector, "node.getBoundingClientRect().toJSON()")
        self.click_at(round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2))
        self.wait_for_idle()

    def get_pixels(self, selector):
        url = self.evaluate_on(selector, "node.toDataURL()")
        return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))

    def go_back(self):
        self.evaluate("new Promise(done => {addEventListener('hashchange', () => done()); history.back()})")


class _Chromium(Tab):
    def __init__(self, page):
        super().__init__()
        self._page = page
        self.goto, self.evaluate, self.press, self.click_at = (
            page.goto,
            page.evaluate,
            page.keyboard.press,
            page.mouse.click,
        )
        page.on("pageerror", self.errors.append)
        page.on("console", lambda message: self.errors.append(message.text))
        page.on(
            "request", lambda sent: sent.url.startswith(("data:", "file:")) or self.errors.append(sent.url)
        )

    def resize(self, width, height=900):
        self._page.set_viewport_size({"width": width, "height": height})

    def screenshot(self):
        return self._page.screenshot(full_page=True)


class _Firefox(Tab):
    def __init__(self, socket):
        super().__init__()
        self._socket, self._message_ids = socket, itertools.count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]
        self._send_command("session.subscribe", events=["log.entryAdded"], contexts=[self._context])

    def _send_command(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._message_ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(TIMEOUT_SECONDS)))["type"] == "event":
            self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, url):
        self._send_command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        as_json = f"Promise.resolve({expression}).then(value => JSON.stringify(value ?? null))"
        response = self._send_command(
            "script.evaluate", expression=as_json, target={"context": self._context}, awaitPromise=True
        )
        assert response["type"] == "success", response["exceptionDetails"]["text"]
        return json.loads(response["result"]["value"])

    def _perform_actions(self, kind, *actions):
        self._send_command(
            "input.performActions",
            context=self._context,
            actions=[{"type": kind, "id": kind, "actions": actions}],
        )

    def press(self, key):
        self._perform_actions(
            "key",
            *({"type": event_type, "value": _KEYS.get(key, key)} for event_type in ("keyDown", "keyUp")),
        )

    def click_at(self, x, y):
        presses = ({"type": event_type, "button": 0} for event_type in ("pointerDown", "pointerUp"))
        self._perform_actions("pointer", {"type": "pointerMove", "x": x, "y": y}, *presses)

    def resize(self, width, height=900):
        self._send_command(
            "browsingContext.setViewport", context=self._context, viewport={"width": width, "height": height}
        )

    def screenshot(self):
        shot = self._send_command(
            "browsingContext.captureScreenshot", context=self._context, origin="document"
        )
        return base64.b64decode(shot["data"])


@contextmanager
def launch_chromium(profile):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch_persistent_context(
            profile, executable_path=shutil.which("chromium")
        )
        yield _Chromium(browser.new_page())
        browser.close()


@contextmanager
def launch_firefox(profile):
    from websockets.sync.client import connect

    command = [
        "firefox-esr",
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port",
        "0",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "WebDriver BiDi listening" in line)
            with connect(f"{address}/session", max_size=None, proxy=None) as socket:
                yield _Firefox(socket)
        finally:
            process.terminate()
