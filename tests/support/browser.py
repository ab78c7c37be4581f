"""Chromium, logged in to a Flower. With SCREENSHOTS=<folder>, tests leave pictures there."""

import os
import re
from contextlib import contextmanager
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver.common.by import By

from support.flower import AUTHORIZATION
from support.programs import program
from support.waiting import eventually

_IS_WITHIN_REACH = """
const element = arguments[0];
element.scrollIntoView({block: "center", behavior: "instant"});
const [box] = element.getClientRects();
return !!box && element.contains(
    document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
"""
# Notes the next such event that reaches the element, also if the page is left by it.
_WATCH = """
window.watched = true;
arguments[0].addEventListener(arguments[1], () => window.watched = false, {once: true});
"""
# Each control that is cut off at the side, or whose words are too faint to read (WCAG AA).
_OUT_OF_SIGHT = """
const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
function brightness(...colours) {
  for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(each => each / 255)
    .map(each => each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const controls = [...document.querySelectorAll("main .btn, main .op-badge")];
return controls.filter(each => each.checkVisibility()).flatMap(each => {
  const behind = [];
  for (let at = each; at; at = at.parentElement) {
    behind.unshift(getComputedStyle(at).backgroundColor);
  }
  const pair = [brightness("#fff", ...behind), brightness(getComputedStyle(each).color)];
  const contrast = Math.max(...pair) / Math.min(...pair);
  const {left, right} = each.getBoundingClientRect();
  if (left < 0 || right > document.documentElement.clientWidth) return [`cut: ${each.innerText}`];
  return contrast < 4.5 ? [`faint (${contrast.toFixed(1)}): ${each.innerText}`] : [];
});
"""


class Browser:
    def __init__(self, driver, flower):
        self.driver, self._url = driver, flower.url

    def open(self, path, **query):
        self.driver.get(f"{self._url}{path}?{urlencode(query)}")

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector="main"):
        read = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText)"
        return "\n".join(self.driver.execute_script(read, selector))

    def click(self, selector):
        self._until_it_lands(selector, "click", lambda element: element.click())

    def _until_it_lands(self, selector, event, act):
        """With the mouse or the keys, of which Chromium drops some on a busy machine."""
        element = self.all(selector)[0]
        self.driver.execute_script(_WATCH, element, event)

        def has_landed():
            if self.driver.execute_script(_IS_WITHIN_REACH, element):
                act(element)
            return not self.driver.execute_script("return window.watched")

        eventually(has_landed, f"a {event} on {selector}")

    def type(self, selector, text):
        """In place of what the field holds."""

        def has_landed():
            [field, *_] = self.all(selector)
            if field.get_property("value"):
                field.clear()
            field.send_keys(text)
            return field.get_property("value") == text

        eventually(has_landed, f"the text in {selector}")

    def search(self, text):
        self.type("input[name=q]", text)
        with self._leaving():
            self._until_it_lands("input[name=q]", "keypress", lambda it: it.send_keys("\n"))

    def value(self, selector):
        return self.all(selector)[0].get_property("value")

    def shows(self, pattern, selector="main"):
        """Waits for it, without loading the page again."""
        return eventually(lambda: re.search(pattern, self.text(selector)), f"{pattern} on the page")

    def out_of_sight(self):
        return self.driver.execute_script(_OUT_OF_SIGHT)

    @contextmanager
    def as_a_phone_at_night(self):
        send = self.driver.execute_cdp_cmd
        size = {"width": 375, "height": 1400, "deviceScaleFactor": 1, "mobile": False}
        send("Emulation.setDeviceMetricsOverride", size)
        dark = [{"name": "prefers-color-scheme", "value": "dark"}]
        send("Emulation.setEmulatedMedia", {"features": dark})
        try:
            yield
        finally:
            send("Emulation.clearDeviceMetricsOverride", {})
            send("Emulation.setEmulatedMedia", {"features": []})

    def follow(self, selector):
        with self._leaving():
            self.click(selector)

    @contextmanager
    def _leaving(self):
        self.driver.execute_script("window.left = true; onpageshow = () => window.left = false")
        yield
        arrived = "return !window.left && document.readyState == 'complete'"
        eventually(lambda: self.driver.execute_script(arrived), "the next page")

    def photograph(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")


@contextmanager
def open_browser(flower):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in (
        *("--headless=new", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *("--window-size=1280,1000", "--hide-scrollbars", "--disable-features=PaintHolding"),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        driver.execute_cdp_cmd("Network.enable", {})
        headers = (
            {"Authorization": AUTHORIZATION} if "Authorization" in flower.client.headers else {}
        )
        driver.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": headers})
        yield Browser(driver, flower)
