"""The tab draws a workflow, sends it signals, and offers just what the library allows."""

import re
from datetime import UTC, datetime

import pytest

from onceproof.tasks.flower import seen
from support.flower import USER, Flower, words
from support.programs import needs
from support.trips import Trips
from support.waiting import eventually

in_browser = needs("chromium", "chromedriver")
MARKUP = "</textarea><img src=x id=injected>"


@pytest.fixture(scope="module")
def trips(module_sandbox):
    return Trips(module_sandbox)


@pytest.fixture(scope="module")
def flower(module_sandbox, trips):
    flower = Flower(module_sandbox, app="apps.trips")
    module_sandbox.worker("apps.trips", pool="threads", concurrency=2, args=["-E"])
    return flower.wait_ready()


def offered(page):
    return re.findall(r'name="action" value="(\w+)"', page.text)


def on_screen(trips, *keys):
    return seen.dump(map(trips.once.operations.get, keys))


def test_metrics_tell_waiting_from_a_backlog(trips, flower):
    trips.waiting("idle")

    def levels():
        metrics = flower.metrics()
        return metrics.get(("onceproof_waiting", "workflows")) and metrics

    metrics = eventually(levels, "a waiting workflow in the metrics")
    assert metrics["onceproof_outbox_messages", "scheduled"] >= 1
    backlog = ("onceproof_due_work", "onceproof_stuck", "onceproof_outbox_age_seconds")
    assert {value for (name, *_), value in metrics.items() if name in backlog} == {0}
    assert metrics["onceproof_outbox_messages", "due"] == 0


@in_browser
def test_workflow_is_drawn_and_a_refused_signal_keeps_what_was_typed(trips, flower, browser):
    trips.ledger.record("break trip:1#upgrade")
    key = trips.waiting(1)
    trips.once.operations.signal(key, "seat", {"token": "t0p", "wish": MARKUP}, by=MARKUP)
    browser.open("/onceproof/operation", key=key)
    browser.photograph("workflow")
    page = flower.get("/operation", key=key)
    assert "with no time-out" in words(page)
    order = "flight done.*settling slept.*hotel done.*upgrade passed over.*paid waiting.*seat early"
    assert re.search(order, words(page))
    assert not re.search(
        rf"t0p|<img src=x|\b{datetime.now(UTC).year // 100 + 10}\d\d-\d\d-", page.text
    )

    browser.open("/onceproof/operation/signal", key=key)
    browser.type("textarea", MARKUP)
    browser.follow("#signal button")
    browser.photograph("signal")
    assert "must be JSON" in browser.text("#signal .alert")
    name, data = browser.all("#signal .form-control")
    assert (name.get_attribute("value"), data.get_attribute("value")) == ("paid", MARKUP)
    browser.type("textarea", '{"id": 7}')
    browser.follow("#signal button")
    assert "Delivered the signal 'paid'" in browser.text("#signal .alert")
    assert trips.answers(key)[0] == {"id": 7}
    assert f"It came from {USER}" in words(flower.get("/operation", key=key))


def test_form_tells_a_repeat_from_a_late_signal_and_an_ended_workflow(trips, flower):
    key = trips.waiting(2, timeout=0.01)

    def send(name, data='"declined"'):
        page = flower.post("/operation/signal", {"key": key}, name=name, data=data)
        return f"{page.status_code} {words(page)}"

    assert "/operation/signal" in flower.get("/operation", key=key).text
    assert re.match("409 .*came too late.*declined", send("paid"))
    assert re.match("200 .*Delivered", send("reminded"))
    assert re.match("200 .*This repeats", send("reminded", "1"))
    assert trips.ending(key) == "aborted"
    assert re.match("409 .*has ended aborted.*declined", send("other"))
    assert "/operation/signal" not in flower.get("/operation", key=key).text
    assert flower.get("/operation/signal", key=key).status_code == 409


def test_task_list_shows_an_aborted_workflow_as_that(trips, flower):
    def is_listening():
        return (
            flower.row(trips.module.notify.delay("probe").id)
            or flower.client.get("/api/tasks").json()
        )

    eventually(is_listening, "Flower to receive events")
    key = trips.waiting(3)
    trips.once.operations.signal(key, "paid", "declined")
    task_id = trips.once.operations.get(key).task_id
    eventually(lambda: flower.row(task_id).get("state") == "ABORTED", "an aborted row")


@in_browser
def test_failed_undo_needs_a_person_who_can_let_its_step_stand(trips, browser):
    key = trips.with_failed_undo(4)
    browser.open("/onceproof")
    browser.photograph("failed-undos")
    assert "An undo has failed" in browser.text("#undos")
    browser.open("/onceproof/operation", key=key)
    browser.photograph("undoing")
    assert "the card was declined" in browser.text("#meaning")
    browser.follow("#meaning a")
    browser.photograph("undo")
    browser.click("input[value=not_applied]")
    assert "Let the step stand" in browser.text("label:has(:checked)")
    browser.follow("#decide button")
    assert (trips.ending(key), trips.undone(key)) == ("aborted", ["flight"])
    browser.open("/onceproof/operation", key=key)
    browser.photograph("aborted")
    assert re.search(r"(?s)flight\s+undone.*hotel\s+stands\s+A person", browser.text("#steps"))


def test_buttons_are_those_that_the_library_allows(trips, flower):
    trips.ledger.record("break trip:5#upgrade")
    undo, stuck, old = trips.with_failed_undo(5), trips.stuck_undoing(6), trips.with_changed_code(7)
    for key, actions in {
        undo: ["retry"],
        f"{undo}#hotel#undo": ["applied", "not_applied", "run_again"],
        f"{undo}#upgrade": [],
        stuck: ["not_applied", "run_again"],
        old: ["cancel", "retry"],
    }.items():
        assert offered(flower.get("/operation", key=key)) == actions
    for key, state, actions in [
        (undo, "outcome_unknown", ["retry"]),
        (f"{undo}#hotel#undo", "failed", ["applied", "not_applied", "retry"]),
        (stuck, "outcome_unknown", ["not_applied", "run_again"]),
        (old, "failed", ["retry", "cancel"]),
    ]:
        page = flower.post("/operations/ask", {"state": state}, seen=on_screen(trips, key))
        assert offered(page) == actions


def test_cancel_in_bulk_leaves_a_workflow_that_has_been_retried_since(trips, flower):
    failed, retried = trips.with_changed_code(8), trips.with_changed_code(9)
    listed = on_screen(trips, failed, retried)
    for key in (failed, retried):
        trips.ledger.record(f"mend {key} code")
    trips.once.operations.retry(trips.once.operations.get(retried))
    assert "changed 1 of 2" in words(
        flower.post("/operations/change", {}, action="cancel", seen=listed)
    )
    assert (trips.ending(failed), trips.undone(failed)) == ("aborted", ["hotel", "flight"])
    trips.waits(retried, "the end of the sleep 'until departure'")
