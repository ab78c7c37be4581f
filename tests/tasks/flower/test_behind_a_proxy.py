"""Flower as it is deployed: under a prefix behind nginx, with a login at an OAuth provider."""

import re
from pathlib import Path

import pytest

from onceproof import OutcomeUnknown
from onceproof.config.local.ports import free_port
from support.flower import Flower
from support.programs import needs
from support.web_servers import OAuthProvider, serving, start_nginx

pytestmark = needs("chromium", "chromedriver", "nginx")
MANUAL = Path(__file__).parents[3] / "docs/operating.md"


@pytest.fixture(scope="module")
def shop(module_sandbox):
    return module_sandbox.load("apps.backoffice")


@pytest.fixture(scope="module")
def flower(module_sandbox, shop):
    port = free_port()
    outside = f"http://127.0.0.1:{port}/flower"
    with serving(OAuthProvider, {}) as provider:
        flower = Flower(
            module_sandbox,
            "--auth=.*@example.test",
            "--auth-provider=flower.views.auth.OktaLoginHandler",
            f"--oauth2-key={OAuthProvider.CLIENT[0]}",
            f"--oauth2-secret={OAuthProvider.CLIENT[1]}",
            f"--oauth2-redirect-uri={outside}/login",
            login=False,
            prefix="/flower",
            env={"FLOWER_OAUTH2_OKTA_BASE_URL": f"http://{provider}"},
        ).wait_ready()
        location = re.search(r"(?s)```nginx\n(.*?)```", MANUAL.read_text())[1]
        inside = flower.url.removesuffix("/flower")
        start_nginx(module_sandbox, port, location.replace("http://127.0.0.1:5555", inside))
        flower.url = outside
        yield flower


def sign_in(browser, email):
    browser.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})
    browser.open("/onceproof")
    browser.type("input[name=email]", email)
    browser.follow("button")


def test_stranger_is_not_let_in(browser):
    sign_in(browser, "eve@elsewhere.test")
    assert "Access denied" in browser.text()
    browser.open("/onceproof/operations")
    assert browser.text() == "Sign in"


def test_decisions_pass_the_proxy_and_record_the_name_from_the_login(
    shop, flower, browser, module_sandbox
):
    for order in (1, 2):
        with pytest.raises(OutcomeUnknown):
            shop.charge(order, "no reply")
    sign_in(browser, "ada@example.test")
    browser.follow("nav a[href$='/onceproof']")
    browser.search("charge:1")
    browser.follow("#operations a")
    browser.click("input[value=run_again]")
    browser.follow("#decide button")
    assert browser.driver.current_url == f"{flower.url}/onceproof/operation?key=charge%3A1"
    shop.charge(1, "no reply")
    browser.shows("succeeded", ".op-heading")

    browser.open("/onceproof")
    browser.follow("#unknowns .btn")
    browser.follow("button[value=all]")
    browser.click("input[value=applied]")
    browser.follow(".op-call button")
    assert "changed 1 of 1" in browser.text("#report")
    for key in ("charge:1", "charge:2"):
        named = {event.data.get("by") for event in shop.once.events.list(key=key)}
        assert named == {None, "ada@example.test"}

    loaded = "return performance.getEntriesByType('resource').map(each => each.name)"
    assert {url.startswith(flower.url) for url in browser.driver.execute_script(loaded)} == {True}
    requests = (module_sandbox.folder / "access.log").read_text()
    assert re.search(r'GET /flower/onceproof/static/live.js\S* HTTP/1.1" 200', requests)
    assert not re.findall(r'.*" (?:404|5\d\d) .*', requests)
