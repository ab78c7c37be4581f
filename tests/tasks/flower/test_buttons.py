"""Buttons do what they say: on the version shown, to the selection shown, with a true report."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest

from onceproof import OutcomeUnknown
from onceproof.tasks.flower import seen
from onceproof.tasks.flower.wording import ACTIONS
from support.flower import USER, Flower, reaches, words
from support.programs import needs
from support.todos import finish
from support.waiting import eventually

in_browser = needs("chromium", "chromedriver")
UNKNOWN = {"state": "outcome_unknown"}


@pytest.fixture(scope="module")
def shop(module_sandbox):
    return module_sandbox.load("apps.backoffice")


@pytest.fixture(scope="module")
def flower(module_sandbox, shop):
    flower = Flower(module_sandbox)
    module_sandbox.worker("apps.backoffice", pool="threads", concurrency=3, args=["-E"])
    return flower.wait_ready()


def unknowns(shop, task, orders, error="no reply"):
    for order in orders:
        with pytest.raises(OutcomeUnknown):
            task(order, error)
    stem = "charge" if task is shop.charge else "receipt"
    return [f"{stem}:{order}" for order in orders]


def states(shop, keys):
    return [shop.once.operations.get(key).state for key in keys]


def hidden(page):
    found = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page.text)
    return {name: html.unescape(value) for name, value in found}


@in_browser
@pytest.mark.parametrize("clicks_before", [0, 1])
def test_stale_page_cannot_cancel_what_a_colleague_has_approved(shop, browser, clicks_before):
    key = f"refund:{clicks_before}"
    buttons = ["button[value=cancel]", "#question button"]
    shop.refund.delay(clicks_before)
    reaches(shop, key, "awaiting_review")
    browser.open("/onceproof/operation", key=key)
    for button in buttons[:clicks_before]:
        browser.follow(button)
    shop.once.operations.pause(shop.refund, by="colleague")
    try:
        shop.once.reviews.approve(key, 1, by="colleague")
        browser.follow(buttons[clicks_before])
        assert "has changed since you looked at it, and is pending now" in browser.text("#refusal")
    finally:
        shop.once.operations.resume(shop.refund, by="colleague")
    reaches(shop, key, "succeeded")


@in_browser
def test_cancelling_asks_first_and_is_no_failure_in_flowers_list(shop, flower, browser):
    eventually(lambda: shop.plain.delay(0) and flower.client.get("/api/tasks").json(), "events")
    result = shop.refund.delay("unwanted")
    reaches(shop, "refund:unwanted", "awaiting_review")
    browser.open("/onceproof/operation", key="refund:unwanted")
    browser.type("textarea", "Ask Bo first")
    browser.follow("button[value=cancel]")
    browser.follow("#question a")
    assert browser.value("textarea") == "Ask Bo first"
    assert states(shop, ["refund:unwanted"]) == ["awaiting_review"]
    browser.follow("button[value=cancel]")
    browser.follow("#question button")
    assert reaches(shop, "refund:unwanted", "cancelled")
    assert f"by: {USER}" in browser.text("#timeline")
    eventually(lambda: flower.row(result.id).get("failed"), "Celery's own event")
    assert flower.row(result.id)["state"] == "CANCELLED"


def test_every_decision_about_an_operation_needs_the_version_on_screen(shop, flower):
    [key] = unknowns(shop, shop.send_receipt, ["moved"])
    now = shop.once.operations.get(key)
    old = seen.dump([replace(now, revision=now.revision - 1)])
    for action in ACTIONS:
        page = flower.post("/operation/change", {"key": key}, action=action, seen=old, confirmed=1)
        assert (page.status_code, "has changed since" in words(page)) == (409, True), action
        assert "changed 0 of 1" in words(
            flower.post("/operations/change", {}, action=action, seen=old)
        )
    assert shop.once.operations.get(key) == now


@in_browser
def test_ticks_are_kept_across_pages_and_the_report_leads_back_to_the_same_list(shop, browser):
    keys = unknowns(shop, shop.charge, range(100, 155))
    others = unknowns(shop, shop.send_receipt, [100])
    browser.open("/onceproof/operations", **UNKNOWN, prefix="charge:1")
    assert "55 match" in browser.text(".op-bar")
    browser.click("input[data-key='charge:101']")
    browser.click("input[data-key='charge:102']")
    browser.follow("a[rel=next]")
    browser.click("input[data-key='charge:153']")
    assert "3 ticked, 2 on other pages" in browser.text("#ticked")
    browser.photograph("ticks")
    shop.once.operations.resolve(shop.once.operations.get("charge:102"), "not_applied", by="Bo")
    browser.follow("button[value=ticked]")
    assert sorted(browser.text("#selection a").split()) == ["charge:101", "charge:153"]
    assert "'charge:102' has changed" in browser.text("#left-out")
    browser.click("input[value=not_applied]")
    browser.follow(".op-call button")
    assert "changed 2 of 2" in browser.text("#report")

    browser.follow("#report a")
    assert "ticked," not in browser.text(".op-bar")
    browser.follow("button[value=all]")
    browser.click("input[value=applied]")
    browser.follow(".op-call button")
    assert "changed 52 of 52" in browser.text("#report")
    failed = [key for key, state in zip(keys, states(shop, keys), strict=True) if state == "failed"]
    assert failed == ["charge:101", "charge:102", "charge:153"]
    assert states(shop, others) == ["outcome_unknown"]


def settled_from_front_page(flower, row):
    """The keys that its button selects."""
    rows = flower.get().text.partition('id="unknowns"')[2].split("<tr>")
    [found] = (
        each for each in rows if re.match(row, " ".join(re.sub("<[^>]*>", " ", each).split()))
    )
    query = dict(parse_qsl(html.unescape(re.search(r'/operations\?(.*?)"', found)[1])))
    form = hidden(flower.post("/operations/ask", query, scope="all"))
    report = flower.post("/operations/change", query, action="applied", **form)
    assert "Left alone" not in words(report)
    return sorted(key for key, *_ in json.loads(form["seen"]))


def test_settling_a_group_of_errors_selects_just_what_it_counted(shop, flower):
    for order, error in enumerate(["no reply"] * 3 + ["no body"] * 5):
        with pytest.raises(OutcomeUnknown):
            shop.quote(order, error)
    assert settled_from_front_page(flower, "3 shop.quote Time") == ["quote:0", "quote:1", "quote:2"]
    assert re.search("5 shop.quote ReadTimeoutError", words(flower.get()))


def test_unknown_steps_are_counted_and_settled_once(shop, flower):
    def figure():
        return int(re.search(r"Unknown outcomes (\d+)", words(flower.get()))[1])

    before = figure()
    shop.once.enqueue_many(shop.ship.s(order) for order in range(6))
    parents = [reaches(shop, f"ship:{order}", "outcome_unknown").key for order in range(6)]
    assert figure() == before + 6
    assert settled_from_front_page(flower, "6 shop.ship") == [f"{key}#label" for key in parents]
    for key in parents:
        reaches(shop, key, "succeeded")


@in_browser
def test_pasted_list_selects_just_its_keys_and_is_kept_if_a_line_names_nothing(shop, browser):
    keys = unknowns(shop, shop.charge, [200, 201, 202])
    shop.charge(203)
    pasted = f"charge:200\n{shop.once.operations.get('charge:201').idempotency_key}\ncharge:203\n"
    browser.open("/onceproof/operations", **UNKNOWN)
    browser.click("#paste summary")
    browser.type("#paste textarea", f"{pasted}7")
    browser.follow("button[value=pasted]")
    assert "No operation has the key '7'" in browser.text("#refusal")
    assert browser.value("#paste textarea") == f"{pasted}7"
    browser.type("#paste textarea", pasted)
    browser.follow("button[value=pasted]")
    assert "It is succeeded" in browser.text("#left-out")
    browser.click("input[value=applied]")
    browser.follow(".op-call button")
    assert states(shop, keys) == ["succeeded", "succeeded", "outcome_unknown"]


def test_form_that_is_sent_twice_gets_one_true_answer(shop, flower):
    *keys, single = unknowns(shop, shop.charge, range(300, 331))

    def twice(path, query, fields):
        with ThreadPoolExecutor() as threads:
            sent = [threads.submit(flower.post, path, query, **fields) for _ in range(2)]
        return [each.result() for each in sent]

    page = flower.get("/operation", key=single)
    answers = twice("/operation/change", {"key": single}, {**hidden(page), "action": "applied"})
    assert [each.status_code for each in answers] == [303, 303]

    asked = [
        flower.post("/operations/ask", {**UNKNOWN, "prefix": "charge:3"}, scope="all") for _ in "ab"
    ]
    first, stale = ({**hidden(page), "action": "applied"} for page in asked)
    for report in twice("/operations/change", {}, first):
        assert "changed 30 of 30" in words(report)
    assert set(states(shop, keys)) == {"succeeded"}
    assert "changed 0 of 30" in words(flower.post("/operations/change", {}, **stale))


@in_browser
def test_refused_form_keeps_what_was_typed(shop, browser):
    [key] = unknowns(shop, shop.charge, [400])
    browser.open("/onceproof/operation", key=key)
    browser.click("input[value=applied]")
    browser.type("input[name=result]", '{id: "ch_1"}')
    browser.follow("#decide button")
    browser.photograph("refused")
    assert "must be JSON" in browser.text("#refusal")
    assert (browser.value(":checked"), browser.value("[name=result]")) == (
        "applied",
        '{id: "ch_1"}',
    )


@in_browser
def test_note_outlasts_a_reload_and_a_colleagues_decision(shop, browser):
    shop.refund.delay("noted")
    reaches(shop, "refund:noted", "awaiting_review")
    browser.open("/onceproof/operation", key="refund:noted")
    browser.type("textarea", "Bo agrees")
    browser.type("input[name=q]", "5821")
    browser.driver.refresh()
    assert (browser.value("textarea"), browser.value("input[name=q]")) == ("Bo agrees", "5821")
    shop.once.reviews.approve("refund:noted", 1, by="colleague")
    browser.follow("button[value=approve]")
    assert "approved already, by colleague" in browser.text("#refusal")
    assert browser.value("#refusal textarea") == "Bo agrees"


def test_front_page_says_where_there_is_more_than_it_shows(shop, flower):
    def with_more():
        return re.findall(r"More (\w+ \w+)", words(flower.get()))

    def add(n):
        shop.once.enqueue_many([shop.refund.s(f"member {n}")], group=f"batch {n}")
        finish(shop.once, f"export:{n}", "export", params={"rows": 1})
        reaches(shop, f"refund:member {n}", "awaiting_review")

    with ThreadPoolExecutor() as threads:
        list(threads.map(add, range(8)))
    assert set(with_more()) <= {"open reviews"}  # another test may have left one
    add(8)
    assert with_more() == ["open reviews", "todos to", "unfinished groups"]
