"""Flower as on-call uses it: in a browser, behind a login and a URL prefix, with a live worker."""

import json
import re
from pathlib import Path

import pytest

from onceproof.models.flow import gates, restores
from onceproof.tasks.flower import seen
from support.flower import USER, Flower, reaches, words
from support.programs import can_sandbox, needs
from support.repositories import ADD_TEST, FIX, PYTEST, make_repository, obeying, script
from support.todos import await_review, finish
from support.waiting import PATIENCE, eventually

in_browser = needs("chromium", "chromedriver")
MARKUP = "<img src=x id=injected>\"'&{{ 7 * 7 }}/../?#%2F"
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def shop(module_sandbox):
    folder = module_sandbox.folder
    fix = {"repo": str(make_repository(folder / "shop")), "base": "main", "verifier": PYTEST}
    fix["sandbox"] = can_sandbox()
    lines = [f"{k} = {json.dumps(v)}" for k, v in {**fix, "worker": obeying("worker")}.items()]
    (folder / "onceproof.toml").write_text("\n".join(["[pipelines.fix]", *lines]))
    module_sandbox.env["ONCEPROOF_PIPELINE_FILE"] = str(folder / "onceproof.toml")
    return module_sandbox.load("apps.backoffice")


@pytest.fixture(scope="module")
def flower(module_sandbox, shop):
    flower = Flower(module_sandbox, prefix="/ops/flower")
    module_sandbox.worker("apps.backoffice", pool="prefork", concurrency=2, args=["-E"])
    flower.wait_ready()

    def is_listening():
        shop.plain.delay(0).get(PATIENCE)
        return flower.client.get("/api/tasks").json()

    eventually(is_listening, "Flower to receive events")
    return flower


def shows(flower, result, state):
    eventually(lambda: flower.row(result.id).get("state") == state, f"a row in the state {state}")
    return flower.row(result.id)


@in_browser
def test_tab_opens_on_what_needs_a_person_and_clears_an_outage_in_bulk(shop, browser):
    once = shop.once
    browser.open("/")
    browser.follow("nav a[href$='/onceproof']")
    assert "Nothing needs a person" in browser.text()

    keys = [f"charge:{order}" for order in range(1000, 1060)]
    once.enqueue_many(shop.charge.s(n, "payments gave no reply in 30 s") for n in range(1000, 1060))
    once.enqueue(shop.send_receipt.s(977, "the mail server closed the connection"))
    once.enqueue(shop.refund.s(812, cents=249_000))
    once.todos.add("Export November", pipeline="planned-export", key="export:2026-11")
    finish(once, "export:2026-10", "export", title="Export October", params={"rows": 1311})
    await_review(once, "export:2026-11")
    reaches(shop, "refund:812", "awaiting_review")
    for key in (*keys, "receipt:977"):
        reaches(shop, key, "outcome_unknown")
    browser.open("/onceproof")
    browser.photograph("attention")
    assert re.search(r"60\s+shop.charge\s+TimeoutError: payments", browser.text("#unknowns"))
    assert "shop.refund(order=812, cents=249000)" in browser.text("#reviews")
    assert "Export the invoices" in browser.text("#reviews")
    assert "row count matches the source" in browser.text("#todos")

    browser.follow("#unknowns .btn")
    browser.photograph("operations")
    browser.follow("a[rel=next]")
    assert len(browser.all("tbody tr")) == 10
    browser.follow("button[value=all]")
    browser.photograph("bulk")
    once.operations.resolve(once.operations.get(keys[0]), "not_applied", by="another")
    browser.click("input[value=applied]")
    browser.follow(".op-call button")
    assert "changed 59 of 60 operations" in browser.text()
    assert f"{keys[0]!r} has changed since you looked" in browser.text()
    assert [once.operations.get(key).state for key in keys] == ["failed"] + ["succeeded"] * 59
    assert once.operations.get("receipt:977").state == "outcome_unknown"
    assert set(shop.ledger.counts("charge:10").values()) == {1}


@in_browser
def test_task_is_paused_shown_as_held_and_resumed(shop, flower, browser):
    browser.open("/onceproof")
    browser.follow(".op-pills a[href$='/tasks']")
    browser.follow("button[aria-label='Pause shop.send_receipt']")
    result = shop.send_receipt.delay(600)
    browser.open("/onceproof")
    assert re.search(rf"1\s+shop.send_receipt\s+paused Paused by {USER} at", browser.text("#held"))
    why = shop.once.operations.get("receipt:600").waits_for
    assert f"{USER} paused" in why
    for path in ("/operation", "/operations"):
        browser.open(f"/onceproof{path}", key="receipt:600", prefix="receipt:600")
        assert why in browser.text()
    series = "paused", "shop.send_receipt"

    def raised():
        ours = ("onceproof_task_held", "onceproof_held_operations")
        return {name: n for name, n in flower.metrics().items() if name[0] in ours and n}

    expected = {("onceproof_task_held", *series): 1, ("onceproof_held_operations", *series): 1}
    eventually(lambda: raised() == expected, "the metrics of the hold")
    browser.open("/onceproof")
    browser.follow("#held button")
    assert (result.get(PATIENCE), browser.all("#held")) == ({"attempt": 1}, [])


@in_browser
def test_resume_after_a_restore_needs_consent_on_a_page_that_showed_it(shop, flower, browser):
    database, task = shop.once._runtime.database, {"name": "shop.wire"}
    shop.once.operations.pause("shop.wire", by=MARKUP)
    browser.open("/onceproof/tasks")
    assert (MARKUP in browser.text("#held"), browser.all("#injected")) == (True, [])
    restores.hold(database, ["shop.wire"])
    gates.throttle(database, "rate:tenant:7", 60)
    browser.follow("#held button")
    assert "held after a restore since you looked" in browser.text()

    browser.open("/onceproof/tasks")
    browser.photograph("tasks")
    assert re.search(r"tenant:7\s+throttled", browser.text("#rate-keys"))
    marks = [it.get_attribute("value") for it in browser.all("#held input[name=seen]")]
    refused = flower.post("/task/change", task, action="resume", seen=marks)
    assert (refused.status_code, "may have been applied" in words(refused)) == (400, True)
    browser.open("/onceproof")
    browser.photograph("held")
    browser.click("input[name=consent]")
    browser.follow("#held button")
    assert browser.all("#held") == []
    assert flower.post("/task/change", {"name": "shop.wir"}, action="pause").status_code == 404


@in_browser
def test_only_ticked_operations_are_retried(shop, browser):
    for order in (1, 2):
        shop.reserve.delay(order)
        reaches(shop, f"reserve:{order}", "failed")
    browser.open("/onceproof/operations", state="failed", prefix="reserve:")
    browser.click("input[aria-label='Choose reserve:2']")
    browser.follow("button[value=ticked]")
    browser.follow(".op-call button")
    reaches(shop, "reserve:2", "succeeded")
    assert shop.once.operations.get("reserve:1").state == "failed"


@in_browser
def test_operation_is_found_settled_and_its_timeline_names_who_did_it(shop, browser):
    shop.charge.delay(7, "payments gave no reply in 30 s")
    unknown = reaches(shop, "charge:7", "outcome_unknown")
    browser.open("/onceproof/search", q="charge:7")
    browser.follow("#operations a")
    browser.photograph("operation")
    assert unknown.idempotency_key in browser.text()
    browser.click("input[value=applied]")
    browser.type("input[name=result]", '{"id": "ch_1"}')
    browser.follow("#decide button")
    assert shop.charge.delay(7, "payments gave no reply in 30 s").get(PATIENCE) == {"id": "ch_1"}
    story = f"(?s)Attempt 1 began.*Outcome unknown.*no reply.*Succeeded.*by: {USER}"
    assert re.search(story, browser.text("#timeline"))


@in_browser
def test_decision_on_a_page_that_is_out_of_date_changes_nothing(shop, browser):
    shop.charge.delay(8, "no reply")
    unknown = reaches(shop, "charge:8", "outcome_unknown")
    browser.open("/onceproof/operation", key="charge:8")
    shop.once.operations.resolve(unknown, "applied", by="another")
    browser.click("input[value=run_again]")
    browser.follow("#decide button")
    assert "has changed since you looked" in browser.text()
    assert shop.ledger.count("charge:8") == 1


@in_browser
def test_unknown_step_is_settled_from_its_parents_page(shop, browser):
    shop.ship.delay(1)
    reaches(shop, "ship:1", "outcome_unknown")
    browser.open("/onceproof/operation", key="ship:1")
    assert not browser.all("#decide")
    browser.follow(".alert a")
    browser.click("input[value=run_again]")
    browser.follow("#decide button")
    reaches(shop, "ship:1", "succeeded")


@in_browser
@pytest.mark.parametrize(("action", "state"), [("approve", "succeeded"), ("deny", "denied")])
def test_call_is_approved_or_denied(shop, browser, action, state):
    shop.refund.delay(action)
    reaches(shop, f"refund:{action}", "awaiting_review")
    browser.open("/onceproof/operation", key=f"refund:{action}")
    browser.type("textarea", "Asked the customer.")
    browser.follow(f"button[value={action}]")
    if action == "deny":
        assert shop.once.reviews.get("refund:deny").state == "open"
        browser.follow("#question button")
    reaches(shop, f"refund:{action}", state)
    review = shop.once.reviews.get(f"refund:{action}")
    assert (review.decided_by, review.reason) == (USER, "Asked the customer.")
    assert "Error" not in browser.text("#call")


@in_browser
def test_plan_is_sent_back_and_only_the_version_on_screen_is_approved(shop, browser):
    once, key = shop.once, "export:2026-12"
    once.todos.add("Export December", pipeline="planned-export", key=key)
    await_review(once, key)
    browser.open("/onceproof/todo", key=key)
    browser.type("textarea", "Leave out drafts.")
    browser.follow("button[value=revise]")
    assert "Leave out drafts." in await_review(once, key, 2).subject

    browser.open("/onceproof/todo", key=key)
    browser.photograph("plan")
    once.reviews.revise(key, 2, by="another", feedback="And delete them.")
    await_review(once, key, 3)
    browser.follow("button[value=approve]")
    assert "Version 2 of 'export:2026-12' is superseded" in browser.text()
    assert once.reviews.get(key).state == "open"

    browser.follow("button[value=approve]")
    assert once.todos.wait(key, PATIENCE).state == "done"


@in_browser
def test_run_is_drawn_with_its_evidence_diff_and_verdict(shop, browser):
    body = script(FIX, ADD_TEST, planner=())
    finish(shop.once, "fix:add", "fix", title="add() subtracts its arguments", body=body)
    browser.open("/onceproof/search", q="subtracts")
    browser.follow("#todos a")
    browser.photograph("todo")
    stages = [set(stage.text.split("\n")[::2]) for stage in browser.all(".op-stages li")]
    assert stages == [{"prepare"}, {"worker", "baseline"}, {"verifier"}, {"validator"}]
    assert "+    return a + b" in browser.text(".op-added")
    assert browser.text(".op-removed") == "-    return a - b"
    assert re.search(r"(?s)passed.*Witnesses.*test_add", browser.text("#verdict"))
    browser.follow(".op-pills a[href$=todos]")
    assert "fix:add" in browser.text()


def test_todo_says_that_no_worker_has_its_pipeline(shop, flower, monkeypatch):
    # As in a web process, which has no pipelines to check the name against.
    monkeypatch.setattr(shop.once.todos._intake, "_known", lambda name: name)
    shop.once.todos.add("Export", pipeline="exprot", key="mistyped")
    eventually(lambda: "did you mean" in words(flower.get("/todo", key="mistyped")), "the cause")
    assert re.search("cannot go on.*did you mean.*as in mistyped", words(flower.get()))
    shop.once.todos.cancel("mistyped")
    assert "did you mean" not in words(flower.get("/todo", key="mistyped"))


@in_browser
def test_failed_todo_needs_a_person_until_its_follow_up_is_dealt_with(shop, browser):
    todo = finish(shop.once, "export:short", "export", params={"rows": 9})
    browser.open("/onceproof")
    browser.follow("#todos a[href$=short]")
    browser.photograph("failed")
    assert "checks failed" in browser.text(".op-step.op-bad")
    assert "1204 of 9" in browser.text("details[open]")
    browser.follow("a[href$=follow-up]")
    browser.follow("button[value=cancel]")
    browser.follow("#question button")
    assert shop.once.todos.get(todo.follow_up).state == "cancelled"
    browser.open("/onceproof")
    assert "export:short" not in browser.text()


@in_browser
def test_users_text_stays_text_on_every_page(shop, flower, browser):
    key, text = f"charge:{MARKUP}\u202e", f"{MARKUP} postgres://app:hunter22@db"
    result = shop.charge.delay(f"{MARKUP}\u202e", text)
    shop.refund.delay(MARKUP)
    finish(
        shop.once, MARKUP, "export", title=MARKUP, body=text, params={"summary": text, "rows": 1}
    )
    reaches(shop, f"refund:{MARKUP}", "awaiting_review")
    shows(flower, result, "OUTCOME_UNKNOWN")
    for path, query in [
        (f"/task/{result.id}", {}),
        ("/onceproof", {}),
        ("/onceproof/search", {"q": MARKUP}),
        ("/onceproof/operations", {"state": "outcome_unknown", "error": MARKUP}),
        ("/onceproof/operations", {"state": MARKUP}),
        ("/onceproof/reviews", {}),
        ("/onceproof/todos", {}),
        ("/onceproof/todo", {"key": MARKUP}),
        ("/onceproof/operation", {"key": f"refund:{MARKUP}"}),
        ("/onceproof/operation", {"key": key}),
    ]:
        browser.open(path, **query)
        assert "<img src=x id=injected>" in browser.text(), path
        assert not browser.all("#injected"), path
        assert path.startswith("/task") or "hunter22" not in browser.driver.page_source, path
    assert browser.text("h1") == f"charge:{MARKUP}\\u202e"
    browser.click("input[value=not_applied]")
    browser.follow("#decide button")
    assert shop.once.operations.get(key).state == "failed"


@in_browser
def test_flowers_own_list_finds_a_task_by_its_key_and_leads_to_the_tab(shop, flower, browser):
    first = shop.charge.delay(4242)
    shows(flower, first, "SUCCESS")
    shows(flower, shop.charge.delay(order=4242), "REPLAYED")
    shows(flower, shop.charge.delay(4343, "no reply"), "OUTCOME_UNKNOWN")
    browser.open("/tasks")
    eventually(lambda: "OUTCOME_UNKNOWN" in browser.text(".badge.text-bg-warning"), "the list")
    browser.photograph("tasks")
    browser.all("input[type=search]")[0].send_keys("charge:4242\n")
    eventually(lambda: browser.text("#tasks-table .badge") == "REPLAYED\nSUCCESS", "the two calls")
    browser.open(f"/task/{first.id}")
    browser.follow("a[href*='onceproof/operation']")
    assert browser.text("h1") == "charge:4242"


@in_browser
def test_every_button_is_in_sight_on_a_phone_in_dark_mode(shop, browser):
    once, order = shop.once, "a-long-order-id-" * 4
    once.enqueue_many([shop.charge.s(order, "no reply"), shop.refund.s(order)], group="phone")
    once.todos.add("Export for the phone", pipeline="planned-export", key="phone:plan")
    finish(once, "phone:failed", "export", params={"rows": 9})
    await_review(once, "phone:plan")
    reaches(shop, f"refund:{order}", "awaiting_review")
    reaches(shop, f"charge:{order}", "outcome_unknown")
    once.operations.pause(shop.reserve, by="colleague")
    with browser.as_a_phone_at_night():
        for name, path, query in [
            ("attention", "", {}),
            ("tasks", "/tasks", {}),
            ("reviews", "/reviews", {}),
            ("group", "/group", {"key": "phone"}),
            ("plan", "/todo", {"key": "phone:plan"}),
            ("failed", "/todo", {"key": "phone:failed"}),
            ("review", "/operation", {"key": f"refund:{order}"}),
            ("operation", "/operation", {"key": f"charge:{order}"}),
            ("operations", "/operations", {"state": "outcome_unknown", "text": order}),
        ]:
            browser.open(f"/onceproof{path}", **query)
            browser.photograph(f"phone-{name}")
            assert browser.all("html[data-bs-theme=dark]")
            assert browser.out_of_sight() == [], name
        browser.follow("button[value=all]")
        assert browser.out_of_sight() == []
        browser.open("/onceproof/todo", key="phone:plan")
        browser.follow("button[value=cancel]")
        browser.photograph("phone-question")
        assert browser.out_of_sight() == []
    once.operations.resume(shop.reserve, by="colleague")


def test_reconcile_can_be_asked_again(shop, flower):
    shop.wire.delay(1)
    reaches(shop, "wire:1", "outcome_unknown")
    eventually(lambda: "next in 9 min" in words(flower.get("/operation", key="wire:1")), "a pause")
    shop.ledger.record("the bank is back")
    chosen = seen.dump([shop.once.operations.get("wire:1")])
    shop.charge.delay(7700, "no reply")
    without = seen.dump([reaches(shop, "charge:7700", "outcome_unknown")])
    for selection in (chosen, without):
        page = words(flower.post("/operations/ask", {"state": "outcome_unknown"}, seen=selection))
        assert ("Ask reconcile" in page) == (selection is chosen)
    report = flower.post("/operations/change", {}, action="reconcile", seen=chosen)
    assert "changed 1 of 1" in words(report)
    assert reaches(shop, "wire:1", "succeeded").result == "found"


def test_parked_duplicate_and_a_copy_leave_the_first_row_alone(shop, flower):
    with shop.ledger.hold("charge:20") as gate:
        first = shop.charge.delay(20)
        gate.wait_for_arrival()
        shop.charge.apply_async((20,), task_id=first.id)
        duplicate = shop.charge.delay(20)
        shows(flower, duplicate, "PARKED")
        shows(flower, first, "STARTED")
    shows(flower, duplicate, "REPLAYED")
    before = shows(flower, first, "SUCCESS")
    shop.charge.apply_async((20, "other arguments"), task_id=first.id)
    eventually(
        lambda: any(e.type == "operation.conflict" for e in shop.once.events.list(key="charge:20")),
        "the copy to be refused",
    )
    shows(flower, shop.plain.delay(1), "SUCCESS")
    assert flower.row(first.id) == before


def test_row_follows_a_review_from_its_wait_to_its_end(shop, flower):
    result = shop.refund.delay(21)
    shows(flower, result, "AWAITING_REVIEW")
    with shop.ledger.hold("refund:21"):
        shop.once.reviews.approve("refund:21", 1, by="reviewer")
        shows(flower, result, "STARTED")
    shows(flower, result, "SUCCESS")


def test_row_of_an_unknown_outcome_succeeds_once_it_is_settled(shop, flower):
    result = shop.charge.delay(22, "no reply")
    shows(flower, result, "OUTCOME_UNKNOWN")
    shop.once.operations.resolve(shop.once.operations.get("charge:22"), "applied", by="on-call")
    assert shows(flower, result, "SUCCESS")["exception"] is None


def test_metrics_count_what_happens_under_labels_that_no_sender_can_add_to(shop, flower):
    before = flower.metrics()
    assert before["onceproof_up",] == 1
    shop.send_receipt.delay(30).get(PATIENCE)
    shop.send_receipt.delay(30).get(PATIENCE)
    shop.send_receipt.delay(31, "no reply")
    finish(shop.once, "export:counted", "export")
    shop.once.enqueue(shop.app.signature("made.up", queue="nobody"), key="secret-key")

    def has_risen():
        now = flower.metrics()
        counters = [
            ("onceproof_replays_total", "shop.send_receipt"),
            ("onceproof_unknowns_total", "shop.send_receipt"),
            ("onceproof_verdicts_total", "passed"),
            ("onceproof_operations", "pending"),
        ]
        return all(now[name] > before[name] for name in counters) and now

    after = eventually(has_risen, "the metrics to rise")
    ours = {name for name in after if name[0].startswith("onceproof_")}
    assert ours <= before.keys()
    assert after["onceproof_replays_total", "shop.send_receipt"] == 1
    assert after["onceproof_relay_live",] == 1
    assert any(name[0] == "flower_events_total" for name in after)
    documented = (ROOT / "docs/operating.md").read_text() + (ROOT / "docs/alerts.yml").read_text()
    assert set(re.findall(r"onceproof_(?!key)\w+", documented)) == {name[0] for name in ours}


@in_browser
def test_group_shows_its_progress_and_leads_to_the_members_that_need_a_person(shop, browser):
    once, key = shop.once, f"receipts for May {MARKUP}"
    calls = [shop.send_receipt.s(n, "no reply" if n < 7003 else None) for n in range(7000, 7012)]
    calls += [shop.reserve.s(7000), shop.refund.s(7000)]
    calls += [shop.charge.s(n).set(countdown=3600) for n in range(7000, 7004)]
    once.enqueue_many(calls[3:9], group="receipts for April")
    once.enqueue_many(calls, group=key, then=shop.app.signature("elsewhere.report"))
    once.enqueue(shop.send_receipt.s(7100, "no reply"))
    reaches(shop, "receipt:7100", "outcome_unknown")
    eventually(lambda: sum(map(once.groups.get(key).counts.get, ("pending", "running"))) == 4)

    browser.open("/onceproof")
    assert "10 of 18 ended" in browser.text("#groups")
    assert "April" not in browser.text("#groups")
    browser.follow(".op-pills a[href$='/groups']")
    assert "6 of 6 ended" in browser.text()
    browser.photograph("groups")
    browser.follow(".op-table td > a")
    browser.photograph("group")
    assert (browser.text("h1"), browser.all("#injected")) == (key, [])
    [bar] = browser.all("[role=progressbar]")
    assert (bar.get_attribute("aria-valuenow"), bar.get_attribute("aria-valuemax")) == ("10", "18")
    assert len(browser.all("#waiting tbody tr")) == 5

    browser.follow("#progress a[href*='state=outcome_unknown']")
    browser.follow("button[value=all]")
    assert "receipt:7002" in browser.text()
    assert "receipt:7100" not in browser.text()
