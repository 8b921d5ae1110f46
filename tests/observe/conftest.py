import shutil

import pytest
from selenium import webdriver

from support import wait_until

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--window-size=1280,1260",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser(webdriver.Chrome):
    def text(self, name):
        return self.execute_script("return document.getElementById(arguments[0])?.innerText", name)

    def wait_for(self, name, words):
        wait_until(lambda: words in (self.text(name) or ""), f"{words!r} in #{name}")

    def width(self, selector):
        script = "return document.querySelector(arguments[0]).getBoundingClientRect().width"
        return self.execute_script(script, selector)

    def count(self, selector):
        return self.execute_script(
            "return document.querySelectorAll(arguments[0]).length", selector
        )


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    with Browser(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
