"""A real browser with no network, and what a reader would see and do in it."""

import contextlib
import os

from tests.helpers import need_program, wait_for

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, page, width=1200, dark=False):
        """With every section unfolded, and every chart that is not hidden drawn."""
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get(page.as_uri())
        self.folded = self.run("return [...document.querySelectorAll('details:not([open])')].map(each => each.id)")
        self.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        undrawn = "return document.querySelectorAll('figure:not([hidden]) .plot:not(:has(.main-svg))').length"
        wait_for(lambda: not self.run(undrawn), 60)
        assert self.run("return performance.getEntriesByType('resource').length") == 0
        assert self.driver.get_log("browser") == [] and page.stat().st_size < 10e6

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector)

    def traces(self, chart):
        """Of its first panel."""
        return self.run("return arguments[0].data", self.find(f"#chart-{chart} .plot"))

    def hover(self, selector):
        """What appears when the mouse is over that mark."""
        from selenium.webdriver import ActionChains

        mark = self.find(selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", mark)
        ActionChains(self.driver).move_to_element(mark).perform()
        return wait_for(lambda: " ".join(self.texts(".hovertext")), 10)


@contextlib.contextmanager
def chromium(profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium")
    flags = [
        *_FLAGS.split(),
        f"user-data-dir={profile}",
        "host-resolver-rules=MAP * ~NOTFOUND",
        "window-size=1300,1100",
    ]
    for flag in flags + (["no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(need_program("chromedriver"))) as driver:
        yield Browser(driver)
