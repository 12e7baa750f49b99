"""A real browser with no network, and what a reader would see and do in it."""

import contextlib
import os

from tests.helpers import need_program, wait_for

_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)
_LAYOUT_FAULTS = """
const faults = [], width = document.documentElement.clientWidth;
const all = selector => [...document.querySelectorAll(selector)].filter(each => each.getClientRects().length);
if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
for (const frame of all(".scroll")) {
  if (frame.scrollWidth > frame.clientWidth) faults.push(`a table is cut off: ${frame.innerText.slice(0, 60)}`);
}
for (const plot of all(".plot")) {
  const frame = plot.getBoundingClientRect();
  const texts = [...plot.querySelectorAll("text")].filter(each => each.textContent.trim());
  for (const text of texts) {
    const box = text.getBoundingClientRect();
    const beyond = Math.max(-box.left, box.right - Math.min(width, frame.right + 12), frame.top - 2 - box.top);
    if (box.width && beyond > 0) faults.push(`a label leaves its chart: ${text.textContent}`);
  }
  const ticks = [...plot.querySelectorAll(".xtick text")].map(each => each.getBoundingClientRect());
  ticks.sort((one, other) => one.left - other.left);
  if (plot.layout.xaxis?.tickangle === 0 && ticks.slice(1).some((box, place) => box.left < ticks[place].right)) {
    faults.push("two ticks overlap");
  }
}
const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
while (texts.nextNode()) {
  const node = texts.currentNode;
  if (node.parentElement.closest("script, svg, pre, noscript")) continue;
  for (const word of node.data.matchAll(/[\\w.=]{8,}/g)) {
    range.setStart(node, word.index);
    range.setEnd(node, word.index + word[0].length);
    const parts = [...range.getClientRects()], room = node.parentElement.closest("p, tr, body").clientWidth;
    const fits = parts.reduce((sum, part) => sum + part.width, 0) < room - 40;
    if (new Set(parts.map(part => part.top)).size > 1 && fits) faults.push(`a word is broken: ${word[0]}`);
  }
}
return faults;
"""


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, page, width=1200, dark=False):
        """With every section unfolded, and every chart that is not hidden drawn."""
        self._emulate(width)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.driver.get(page.as_uri())
        self.folded = self.run("return [...document.querySelectorAll('details:not([open])')].map(each => each.id)")
        self.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        undrawn = "return document.querySelectorAll('figure:not([hidden]) .plot:not(:has(.main-svg))').length"
        wait_for(lambda: not self.run(undrawn), 60)
        assert self.run("return performance.getEntriesByType('resource').length") == 0
        assert self.driver.get_log("browser") == [] and page.stat().st_size < 10e6

    def _emulate(self, width):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width < 500})

    def resize(self, width):
        self._emulate(width)
        stale = (
            "return [...document.querySelectorAll('.plot')].some(p => p.clientWidth && p.layout.width != p.clientWidth)"
        )
        self.driver.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(arguments[0])))"
        )
        wait_for(lambda: not self.run(stale), 60)
        return self

    def layout_faults(self):
        """What overflows, is clipped, or breaks inside a word that would fit on a line."""
        return self.run(_LAYOUT_FAULTS)

    def layout_faults_at_all_widths(self):
        """On a laptop and on two phones."""
        return [f"{width}: {fault}" for width in (1366, 390, 320) for fault in self.resize(width).layout_faults()]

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
