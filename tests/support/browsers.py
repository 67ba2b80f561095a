"""Headless Chromium and Firefox, with no way to the network, and what tests ask of a page."""

import os
import shutil

import pytest

#: The least contrast of any text on the page with what lies behind it, by WCAG's formula.
LEAST_CONTRAST = """
const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
const luminance = (colours) => {
  for (const colour of colours) {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
  }
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const behind = (node) =>
  node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : ["white"];
const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
return [...document.body.querySelectorAll("*")]
  .filter((node) => node.checkVisibility() && hasText(node))
  .map((node) => {
    const ink = getComputedStyle(node)[node.ownerSVGElement ? "fill" : "color"];
    const ratio = luminance([...behind(node), ink]) / luminance(behind(node));
    return [Math.max(ratio, 1 / ratio), node.textContent];
  })
  .sort(([a], [b]) => a - b)[0];
"""

_DRIVERS = {"chromium": "chromedriver", "firefox": "geckodriver"}
NAMES = list(_DRIVERS)


def _found(*programs):
    path = next(filter(None, map(shutil.which, programs)), None)
    return path or pytest.skip(f"no {programs[0]} on PATH")


def launch(name, dark):
    webdriver = pytest.importorskip("selenium.webdriver")
    driver = _found(_DRIVERS[name])
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = _found("firefox", "firefox-esr")
        options.add_argument("--headless")
        options.set_preference("network.dns.disabled", True)
        options.set_preference("network.proxy.type", 0)
        options.set_preference("layout.css.prefers-color-scheme.content-override", int(not dark))
        options.enable_bidi = True
        return webdriver.Firefox(options, webdriver.FirefoxService(driver))
    options = webdriver.ChromeOptions()
    options.binary_location = _found("chromium", "chromium-browser")
    for flag in (
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-component-update",
        "--disable-back-forward-cache",
        f"--blink-settings=preferredColorScheme={int(not dark)}",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ):
        options.add_argument(flag)
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Tab:
    """A page, as a user handles it: clicks and keys are real ones."""

    def __init__(self, driver, path, width=1280, height=800):
        self.driver, self.script = driver, driver.execute_script
        viewport = {"width": width, "height": height}
        driver.browsing_context.set_viewport(driver.current_window_handle, viewport)
        driver.get("about:blank")  # opening the same address again would count as a reload
        driver.get(path.as_uri())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def each(self, selector, expression="node.textContent"):
        nodes = "[...document.querySelectorAll(arguments[0])]"
        return self.script(f"return {nodes}.map((node) => {expression})", selector)

    @property
    def names(self):
        return self.each("#tensors .name")

    @property
    def focused(self):
        return self.script("const it = document.activeElement; return it.title || it.textContent")

    def click(self, selector):
        node = self.find(selector)
        self.script("arguments[0].scrollIntoView({ block: 'center' })", node)
        node.click()

    def press(self, *keys):
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.driver).send_keys(*(getattr(Keys, key) for key in keys)).perform()

    def filter(self, text):
        self.find("#filter").clear()
        self.find("#filter").send_keys(text or " ")
        return self.names
