"""Serve runs with a real TensorBoard on loopback, and look at it in headless Chromium.

    python scripts/figures/dashboard.py runs/my-voice docs/dashboard.png

It needs chromium and chromedriver on the PATH.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from selenium import webdriver

T = TypeVar("T")

_PATIENCE = 90  # Seconds.
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# TensorBoard's older tabs are in shadow roots, which a selector does not enter.
_TEXTS = """
const roots = [document], found = [];
for (const root of roots) {
  for (const x of root.querySelectorAll("*")) if (x.shadowRoot) roots.push(x.shadowRoot);
  for (const x of root.querySelectorAll(arguments[0])) found.push(x.textContent.trim());
}
return found;
"""


def wait_for(look: Callable[[], T | None]) -> T:
    """Poll `look` until it returns a true value, and return that."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError):  # Until TensorBoard has read a run, it answers 404.
            found = look()
            if found:
                return found
        time.sleep(0.2)
    raise TimeoutError(f"Nothing came within {_PATIENCE} s.")


@contextmanager
def serving(runs: Path, *flags: str) -> Iterator[str]:
    """Run TensorBoard on loopback within the block, and yield its address."""
    program = [sys.executable, "-m", "tensorboard.main", f"--logdir={runs}", *flags]
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "log")
        with log.open("w") as output:
            server = subprocess.Popen([*program, "--host=127.0.0.1", "--port=0"], stderr=output)
        try:
            yield wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+/", log.read_text()))[0]
        finally:
            server.terminate()
            server.wait()


class Page:
    """A browser tab that shows TensorBoard."""

    def __init__(self, driver: webdriver.Chrome) -> None:
        self.driver = driver

    def open(self, address: str, tab: str) -> None:
        self.driver.get("about:blank")
        self.driver.get(f"{address}#{tab}")

    def texts(self, selector: str, *, at_least: int = 1) -> list[str]:
        def look() -> list[str] | None:
            found = self.driver.execute_script(_TEXTS, selector)
            return found if len(found) >= at_least else None

        return wait_for(look)


@contextmanager
def browser(width: int = 1500, height: int = 1400) -> Iterator[Page]:
    options = webdriver.ChromeOptions()
    for flag in (*_FLAGS, f"--window-size={width},{height}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # Chromium's sandbox does not run as root.
        options.add_argument("--no-sandbox")
    # An explicit path stops Selenium from downloading a driver.
    service = webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")
    with webdriver.Chrome(options, service) as driver:
        yield Page(driver)


def screenshot(runs: Path, out: Path) -> None:
    """Save a picture of TensorBoard's first page, with the third group expanded too."""
    with serving(runs) as address, browser(1900, 1850) as page:
        page.open(address, "timeseries")
        page.texts(".group-title", at_least=4)
        page.driver.find_element("css selector", "[aria-label='Close side pane']").click()
        page.driver.find_elements("css selector", ".group-title")[3].click()
        time.sleep(8)  # Charts are drawn on canvases, and no event signals when they are done.
        page.driver.save_screenshot(out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    screenshot(Path(sys.argv[1]), Path(sys.argv[2]))
