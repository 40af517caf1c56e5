"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
import shutil

import pytest
import trio

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--window-size=1280,800",
    "--hide-scrollbars",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)

# The page watches itself for up to 10 s, which costs far less than asking it again and again.
_WAIT_FOR_TEXTS = """
const [texts, selector] = arguments;
const read = () => [...document.querySelectorAll(selector)]
  .map((each) => each.innerText).join(" ").replace(/\\s+/g, " ").trim();
return new Promise((resolve) => {
  const finish = () => { observer.disconnect(); resolve(read()); };
  const look = () => { const shown = read(); if (texts.every((text) => shown.includes(text))) finish(); };
  const observer = new MutationObserver(look);
  observer.observe(document, { subtree: true, childList: true, characterData: true });
  setTimeout(finish, 10000);
  look();
});
"""


@contextlib.contextmanager
def open_browser(profile):
    chromium, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (chromium and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver are not on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.accept_insecure_certs = True  # Each test makes an authority of its own.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Chromium's sandbox does not work for root.
    for flag in *_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    """The dashboard as its reader has it. The browser is driven from a thread, so traffic goes on."""

    def __init__(self, browser):
        self.browser = browser

    async def open(self, url):
        await trio.to_thread.run_sync(self.browser.get, url)

    async def run(self, script, *arguments):
        return await trio.to_thread.run_sync(self.browser.execute_script, script, *arguments)

    async def see(self, *texts, within="body"):
        """Wait for the texts, and return all that is shown, with each run of white space as one space."""
        from selenium.common import WebDriverException

        shown = None
        with trio.move_on_after(60):
            while shown is None or not all(text in shown for text in texts):
                try:
                    shown = await self.run(_WAIT_FOR_TEXTS, texts, within)
                except WebDriverException:
                    await trio.sleep(0.2)  # The page has moved to another head in the middle of the script.
        assert shown is not None and all(text in shown for text in texts), (texts, shown)
        return shown

    async def go(self, place):
        await self.run("location.hash = arguments[0]", f"/{place}")

    async def follow(self, text, within="body"):
        links = "[...document.querySelectorAll(arguments[1] + ' a')]"
        await self.run(f"{links}.find((each) => each.textContent == arguments[0]).click()", text, within)

    async def press(self, *keys):
        from selenium.webdriver import ActionChains

        await trio.to_thread.run_sync(ActionChains(self.browser, duration=0).send_keys(*keys).perform)

    async def resize(self, width, height=800):
        """Chromium's window cannot be as narrow as a phone, so this sets the size of the page itself."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await trio.to_thread.run_sync(
            self.browser.execute_cdp_cmd, "Emulation.setDeviceMetricsOverride", size
        )

    async def is_in_sight(self, selector):
        """Whether the last such element's top is what the reader has at that point of the screen."""
        script = """const element = [...document.querySelectorAll(arguments[0])].at(-1);
            const { left, top } = element.getBoundingClientRect();
            return element.contains(document.elementFromPoint(left + 4, top + 4));"""
        return await self.run(script, selector)
