"""`.delay()` is durable, its result is never lost, and hooks belong to the attempt."""

from datetime import UTC, datetime, timedelta

import celery
import pytest
from celery import chord
from celery.result import GroupResult
from kombu.exceptions import OperationalError

from onceproof import InvalidKey, KeyConflict, NotApplied, OperationFailed, Unavailable
from onceproof.tasks.messages.envelope import KEY_HEADER, RECORDED_HEADER
from support.waiting import PATIENCE, eventually

APP = "apps.hooked"


@pytest.fixture(scope="module")
def box(open_sandbox):
    with open_sandbox(private_redis=True) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shop(box):
    shop = box.load(APP)
    box.worker(APP)
    return shop


@pytest.fixture
def answered(box):
    def answered(*results):
        query = "SELECT 1 FROM {schema}.outbox WHERE task_id = ANY(%s) AND state <> 'kept'"
        for result in results:
            box.ledger.wait_for(f"ended {result.id}")
        eventually(lambda: not box.sql(query, [[each.id for each in results]]), "the answers")

    return answered


@pytest.fixture
def lose(shop, box, answered):
    def lose(*results):
        answered(*results)
        assert box.redis.delete(*(f"celery-task-meta-{r.id}" for r in results)) == len(results)

    return lose


def heard(box, result):
    return [entry["what"] for entry in box.ledger.entries(result.id)]


def endings(box, result, count):
    box.ledger.wait_for(f"ended {result.id}", count)
    return [entry["state"] for entry in box.ledger.entries(f"ended {result.id}")]


def send_a_copy(shop, result, order, **kwargs):
    headers = {KEY_HEADER: f"charge:{order}", RECORDED_HEADER: result.id}
    celery.Celery.send_task(
        shop.app, shop.charge.name, (order,), kwargs, task_id=result.id, headers=headers
    )


def test_lost_results_come_from_postgres(shop, lose):
    sent = [shop.charge.delay("lost", 5), shop.charge.delay("lost", 5), shop.keyless.delay(5)]
    sent += [shop.direct.delay(5), shop.direct.delay(5)]
    lose(*sent)

    def elsewhere():
        return [celery.result.AsyncResult(each.id, app=shop.app) for each in sent]

    assert [each.get(timeout=PATIENCE) for each in sent] == [5] * 5
    assert [(each.state, each.ready()) for each in elsewhere()] == [("SUCCESS", True)] * 5
    assert [each.get(timeout=PATIENCE) for each in elsewhere()] == [5] * 5
    assert GroupResult("all", elsewhere(), app=shop.app).get(timeout=PATIENCE) == [5] * 5


def test_lost_errors_stay_errors(shop, lose):
    shop.charge.delay("taken", 5)
    conflict, failure = shop.charge.delay("taken", 6), shop.charge.delay("declined", -1)
    lose(conflict, failure)
    with pytest.raises(KeyConflict):
        conflict.get(timeout=PATIENCE)
    with pytest.raises(OperationFailed, match="declined"):
        failure.get(timeout=PATIENCE)


def test_waiting_group_gets_a_result_that_was_never_stored(shop):
    members = [shop.charge.s(f"member {n}", n).set(ignore_result=True) for n in range(3)]
    ids = [each.task_id for each in shop.once.enqueue_many(members)]
    waiting = GroupResult("members", [shop.app.AsyncResult(each) for each in ids], app=shop.app)
    assert waiting.get(timeout=PATIENCE) == [0, 1, 2]


@pytest.mark.parametrize(
    ("cents", "state", "ending"), [(1, "SUCCESS", "success"), (-1, "FAILURE", "failure")]
)
def test_hooks_belong_to_the_attempt(shop, box, answered, cents, state, ending):
    order = f"hooks {cents}"
    first, duplicate = shop.charge.delay(order, cents), shop.charge.delay(order, cents)
    answered(first, duplicate)
    for result in (first, duplicate):
        send_a_copy(shop, result, order, cents=cents)
        assert endings(box, result, 2) == [state, "IGNORED"]
        assert shop.app.backend.get_task_meta(result.id, cache=False)["status"] == state
    assert heard(box, first) == ["before_start", f"on_{ending}", f"task_{ending}", "after_return"]
    assert heard(box, duplicate) == [f"task_{ending}"]
    assert isinstance(first.result, NotApplied if cents < 0 else int)


def test_attempt_shows_as_started(shop, box):
    with box.ledger.hold("charging watched") as gate:
        result = shop.charge.delay("watched")
        gate.wait_for_arrival()
        assert result.state == "STARTED"
    assert result.get(timeout=PATIENCE) == 1


def test_inspect_lists_a_call_that_waits_in_postgres_with_its_time(shop):
    eta = (datetime.now(UTC) + timedelta(hours=1)).replace(microsecond=0)
    result = shop.charge.apply_async(["later"], {"cents": 3}, eta=eta)

    def listed():
        by_worker = shop.app.control.inspect(limit=1).scheduled() or {}
        return [e for told in by_worker.values() for e in told if e["request"]["id"] == result.id]

    [entry] = eventually(listed, "the call")
    call = entry["request"]["name"], entry["request"]["args"], entry["request"]["kwargs"]
    assert (entry["eta"], call) == (eta.isoformat(), (shop.charge.name, ["later"], {"cents": 3}))


def test_copy_puts_back_a_result_for_callers_without_postgres(shop, box, lose):
    lose(result := shop.charge.delay("again"))
    send_a_copy(shop, result, "again")
    assert endings(box, result, 2) == ["SUCCESS", "IGNORED"]
    assert b"SUCCESS" in box.redis.get(f"celery-task-meta-{result.id}")


def test_reject_with_requeue_runs_it_again_and_spends_no_retry(shop):
    assert shop.requeues.delay().get(timeout=PATIENCE) == 0


@pytest.mark.parametrize(
    ("follower", "error"),
    [(lambda s: s.charge.s(1, 2, 3), TypeError), (lambda s: s.charge.si("a\0"), InvalidKey)],
    ids=["misfit", "bad key"],
)
def test_malformed_link_fails_alone(shop, follower, error):
    link = follower(shop)
    linked = link.freeze()
    assert shop.plain.apply_async((1,), link=link).get(timeout=PATIENCE) == 1
    with pytest.raises(error):
        linked.get(timeout=PATIENCE)


def test_followers_of_plain_tasks_outlast_an_outage_of_postgres(sandbox, monkeypatch):
    shop, link = sandbox.load(APP), sandbox.proxy(sandbox.database_url)
    worker = sandbox.worker(
        APP, pool="threads", concurrency=8, env={"ONCEPROOF_DATABASE_URL": link.url}
    )
    link.refuse()
    for task in (shop.charge, shop.keyless):  # here alone, so that Celery carries the canvases
        monkeypatch.setattr(task, "durable", False)
    chained = (shop.plain.s("chained") | shop.charge.s()).delay()
    body = chord([shop.plain.s(1), shop.plain.s(2)], shop.keyless.s()).delay()
    assert chained.parent.get(timeout=PATIENCE) == "chained"
    worker.wait_for_log(f"{shop.keyless.name} goes straight to the broker")
    link.heal()
    assert (chained.get(timeout=PATIENCE), body.get(timeout=PATIENCE)) == (1, [1, 2])


def test_sender_gets_one_error_when_postgres_is_away(sandbox):
    link = sandbox.proxy(sandbox.database_url)
    sandbox.env["ONCEPROOF_DATABASE_URL"] = link.url
    shop = sandbox.load(APP)
    link.refuse()
    with pytest.raises(Unavailable) as raised:
        shop.charge.delay(1)
    assert isinstance(raised.value, OperationalError)
    assert sandbox.sql("SELECT 1 FROM {schema}.operations") == []
    assert sandbox.redis.llen("celery") == 0
    assert shop.direct.delay(1).state == "PENDING"
    assert sandbox.redis.llen("celery") == 1


def test_lost_acknowledgement_makes_one_message(sandbox):
    link = sandbox.proxy(sandbox.database_url)
    sandbox.env["ONCEPROOF_DATABASE_URL"] = link.url
    shop = sandbox.load(APP)
    shop.charge.delay("warm")
    trap = link.swallow_reply(b"charge:unheard")
    result = shop.charge.delay("unheard")
    trap.wait()
    query = "SELECT task_id FROM {schema}.outbox WHERE key = 'charge:unheard'"
    assert sandbox.sql(query) == [(result.id,)]


def test_calls_outlast_redis(shop, box, monkeypatch):
    monkeypatch.setitem(shop.app.conf, "task_send_sent_event", True)
    before = [shop.charge.apply_async((f"before {n}", n), countdown=n) for n in range(2)]
    box.redis_server.stop(crash=True)
    during = shop.charge.delay("during", 2)
    box.redis_server.start()
    assert [each.get(timeout=PATIENCE) for each in (*before, during)] == [0, 1, 2]
