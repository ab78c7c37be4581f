"""Chromium, logged in to a Flower. With SCREENSHOTS=<folder>, tests leave pictures there."""

import os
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
        """By script: on a busy machine, Chromium drops some clicks of its simulated mouse."""
        element = self.all(selector)[0]
        eventually(lambda: self.driver.execute_script(_IS_WITHIN_REACH, element), selector)
        self.driver.execute_script("arguments[0].click()", element)

    def follow(self, selector):
        self.driver.execute_script("window.left = true")
        self.click(selector)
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
        headers = {"Authorization": AUTHORIZATION}
        driver.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": headers})
        yield Browser(driver, flower)
