"""Where is my job, and why did it fail? Answered without leaving the tab."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest

from onceproof.tasks.flower import charts, wording
from support.flower import USER, Flower, reaches, words
from support.programs import needs
from support.waiting import eventually

in_browser = needs("chromium", "chromedriver")


@pytest.fixture(scope="module")
def shop(module_sandbox):
    return module_sandbox.load("apps.troubled")


@pytest.fixture(scope="module")
def postgres(module_sandbox):
    return module_sandbox.proxy(module_sandbox.database_url)


@pytest.fixture(scope="module")
def flower(module_sandbox, shop, postgres):
    env = {"ONCEPROOF_DATABASE_URL": postgres.url}
    flower = Flower(module_sandbox, app="apps.troubled", env=env)
    module_sandbox.worker("apps.troubled", pool="threads", concurrency=2)
    return flower.wait_ready()


@in_browser
def test_order_id_is_enough_to_find_a_job_read_why_it_failed_or_waits_and_put_it_right(
    shop, browser
):
    shop.tax.delay(58213, ["busy", "bug", "fine"], password="hunter22")
    shop.tax.delay(158213, ["fine"])
    reaches(shop, "tax:58213", "outcome_unknown")
    reaches(shop, "tax:158213", "succeeded")
    shop.once.operations.pause(shop.tax, by="the night shift")

    browser.open("/")
    browser.follow("nav a[href$='/onceproof']")
    browser.search("58213")
    assert browser.text("#operations td > a") == "tax:58213"
    browser.follow("#operations td > a")
    browser.photograph("attempts")
    story = (
        r"(?s)attempt 2 raised an error, after [\d.]+ m?s\s+on \S+.*ValueError: no rate for"
        r".*troubled.py.*in follow\n\s+raise ValueError.*attempt 1 applied nothing"
    )
    assert re.search(story, browser.text("#attempts"))
    assert "hunter22" not in browser.driver.page_source

    browser.click("input[value=run_again]")
    browser.follow("#decide button")
    browser.photograph("waiting")
    assert "which the night shift paused" in browser.text("#meaning")
    browser.follow("#meaning a")
    browser.follow("#held button")
    browser.search("58213")
    browser.follow("#operations td > a")
    browser.shows("attempt 3 succeeded", "#attempts")
    assert f"by: {USER}" in browser.text("#timeline")


def test_attempts_of_steps_and_of_reconcile_are_shown_with_their_tracebacks(shop, flower):
    shop.ship.delay(1)
    shop.wire.delay(1)
    reaches(shop, "ship:1", "outcome_unknown")
    told = words(flower.get("/operation", key="ship:1"))
    assert re.search("label : attempt 2 raised an error.*raise ValueError.*label : attempt 1", told)
    asked = "reconcile, on attempt 1 raised an error.*in look_up"
    eventually(lambda: re.search(asked, words(flower.get("/operation", key="wire:1"))), "reconcile")


def test_search_takes_any_name_of_an_operation_and_any_text_is_text(shop, flower):
    def found(page):
        return [html.unescape(it) for it in re.findall(r'/operation\?key=.*?">(.*?)<', page.text)]

    operation = shop.once.enqueue(shop.tax.s("5%_x", ["fine"]))
    for text in ("5%_x", " tax:5% ", operation.idempotency_key, operation.task_id):
        assert found(flower.get("/search", q=text)) == ["tax:5%_x"]
    for text in ("%%", "\\", "(", ".*", "' OR 1=1 --", "<b>x</b>", "{{ 7 }}", "%(key)s", "😀"):
        page = flower.get("/search", q=text)
        assert (page.status_code, found(page)) == (200, [])
        assert f"Nothing is found for “{text}”" in html.unescape(words(page))

    shop.once.enqueue_many(shop.index.s(f"may:{n}", ["fine"]) for n in range(21))
    page = flower.get("/search", q="may")
    assert (len(found(page)), 'href="/onceproof/operations?text=may"' in page.text) == (20, True)
    assert len(found(flower.get("/operations", text="may"))) == 21


def test_page_uses_the_commands_words_for_a_call_whose_time_has_not_come(shop, flower):
    operation = shop.once.enqueue(shop.tax.s("tomorrow", ["fine"]).set(countdown=86_400))
    told = words(flower.get("/operation", key=operation.key))
    assert f"Provider key {operation.idempotency_key}" in told
    assert re.search("the next is due in .*its own message: scheduled", told)
    assert wording.due(datetime.now(UTC) - timedelta(minutes=4)) == "was due 4 min ago"


def test_work_that_no_worker_serves_needs_a_person(shop, flower):
    shop.once.enqueue(shop.app.signature("mistyped.task"), key="lost:1")
    eventually(lambda: "as in lost:1" in words(flower.get()), "the call on the front page")
    assert "1 call of 'mistyped.task' cannot go on" in html.unescape(words(flower.get()))
    why = shop.once.operations.get("lost:1").waits_for
    for page in (flower.get("/operation", key="lost:1"), flower.get("/search", q="lost")):
        assert why[:60] in html.unescape(words(page))
    shop.once.operations.cancel("lost:1")


@in_browser
def test_each_task_has_its_charts_for_the_last_hour_and_day(shop, flower, browser):
    shop.once.enqueue_many(shop.quiet.s() for _ in range(7))
    eventually(lambda: "Throughput 7 succeeded" in words(flower.get("/tasks")), "the counts")
    browser.open("/onceproof/tasks")
    for window in ("day", "hour"):
        browser.follow(f"a[href$={window}]")
        browser.photograph(f"charts-{window}")
        drawn = browser.all("[id$='.quiet'] svg")
        assert re.match(
            rf"Throughput .* last {window}: 7 succeeded\nFailures .*: none\n"
            r"Waiting time .*: mean .*\nDuration .*: mean",
            "\n".join(each.get_attribute("aria-label") for each in drawn),
        )
        heights = [each.rect["height"] for each in browser.all("[id$='.quiet'] path")]
        assert (heights[0] > 20, heights[1]) == (True, 0)


def test_onceproofs_own_tasks_are_not_listed_until_they_are_used(flower):
    listed = re.findall(r'id="task-(.*?)"', flower.get("/tasks").text)
    assert listed
    assert not [name for name in listed if name.startswith("onceproof.")]


def test_pause_from_a_stale_page_leaves_a_colleagues_pause_as_it_is(shop, flower):
    shop.once.operations.pause(shop.wire, by="the day shift")
    flower.post("/task/change", {"name": shop.wire.name}, action="pause")
    told = words(flower.get("/tasks"))
    shop.once.operations.resume(shop.wire, by="the day shift")
    assert ("Paused by the day shift" in told, f"Paused by {USER}" in told) == (True, False)


def test_bars_are_to_scale_and_the_smallest_is_still_seen():
    drawn = re.findall(r"M(\d+) 100v-(\d+)", charts.bars([1000, None, 500, 0, 1]))
    assert drawn == [("0", "100"), ("2", "50"), ("4", "4")]


@in_browser
def test_live_page_says_when_it_is_out_of_date_and_goes_on_afterwards(shop, browser, postgres):
    key = shop.once.enqueue(shop.tax.s("later", ["fine"]).set(countdown=3600)).key
    browser.open("/onceproof/operation", key=key)
    postgres.refuse()
    postgres.drop_connections()
    try:
        browser.shows("Postgres is not available. This is how it stood at", "#out-of-date")
    finally:
        postgres.heal()
    shop.once.operations.cancel(key)
    browser.shows("cancelled", ".op-heading")
    assert (browser.all("#controls"), browser.all("#out-of-date:not([hidden])")) == ([], [])
