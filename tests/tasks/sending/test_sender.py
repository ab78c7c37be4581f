"""A guarded call that passes through Celery is in Postgres when that returns."""

import base64
import json
from contextlib import contextmanager
from unittest import mock

import psycopg
import pytest
from celery import Celery, Task, group, signals
from celery.exceptions import Reject
from celery.result import AsyncResult
from kombu import Connection, Producer

from onceproof import KeyConflict, Onceproof, OutboxUnavailable, OutcomeUnknown, SetupError
from onceproof.models.postgres.statement import Statement
from onceproof.tasks.sending import sender
from onceproof.testing import drain
from support.waiting import eventually


@pytest.fixture
def ran():
    return []


@pytest.fixture
def charge(once, ran):
    @once.task(name="charge", key="charge:{order}")
    def charge(order, cents=1):
        ran.append(order)
        return cents

    return charge


@pytest.fixture
def note(once, ran):
    @once.app.task(name="note", shared=False)
    def note(*words):
        ran.append(words)

    return note


def echo(n=1):
    return n


def messages(once):
    return once._runtime.database.run(Statement("SELECT key, task_id FROM {schema}.outbox"))


@contextmanager
def listening(signal, receiver):
    signal.connect(receiver, weak=False)
    try:
        yield
    finally:
        signal.disconnect(receiver)


@pytest.mark.parametrize(
    "send",
    [
        lambda task: task.delay(7),
        lambda task: task.apply_async((7,), countdown=60, priority=3),
        lambda task: task.s(7).delay(),
        lambda task: task.app.send_task("charge", (7,), None, 60),
        lambda task: group(task.s(7)).delay().results[0],
        lambda task: task.apply_async((7,), connection=task.app.connection_for_write()),
    ],
)
def test_operation_exists_when_the_call_returns(once, charge, send):
    result = send(charge)
    operation = once.operations.get("charge:7")
    assert (operation.state, operation.task_id) == ("pending", result.id)
    drain()
    assert result.get(timeout=10) == 1


def test_task_that_is_not_durable_is_recorded_by_its_worker(once):
    direct = once.task(name="direct", key="direct:{n}", durable=False)(echo)
    direct.delay()
    assert once.operations.get("direct:1") is None
    assert [operation.state for operation in drain()] == ["succeeded"]
    with pytest.raises(SetupError, match="durable must be True or False"):
        once.task(name="vague", durable="no")(echo)


def test_sender_of_a_task_that_is_not_durable_needs_no_postgres(redis_server, monkeypatch):
    monkeypatch.delenv("ONCEPROOF_DATABASE_URL", raising=False)
    with Celery(broker="memory://", backend=redis_server.url, set_as_current=False) as app:
        direct = Onceproof(app).task(name="direct", durable=False)(echo)
        assert direct.delay().state == app.AsyncResult("other").state == "PENDING"


@pytest.mark.parametrize("option", ["connection", "producer"])
def test_call_for_another_broker_goes_there(once, charge, sandbox, option):
    with Connection(sandbox.redis_url) as other:
        charge.apply_async((7,), **{option: other if option == "connection" else Producer(other)})
    assert (sandbox.redis.llen("celery"), messages(once)) == (1, [])


def test_duplicate_gets_the_receipt_and_its_own_followers(charge, note, ran):
    results = [charge.apply_async((7, 5), link=note.s(who)) for who in ("first", "second")]
    drain()
    assert [result.get(timeout=10) for result in results] == [5, 5]
    assert ran == [7, (5, "first"), (5, "second")]


def test_conflict_is_reported_through_the_result(charge):
    first, other = charge.delay(7, 5), charge.delay(7, 6)
    same_id = charge.apply_async((7, 6), task_id=first.id)
    drain()
    for result in (other, same_id):
        with pytest.raises(KeyConflict, match="cents differs"):
            result.get(timeout=10)
    assert first.get(timeout=10) == 5


def test_id_that_is_sent_again_is_one_message(once, charge, note, ran):
    def send():
        for task_id in ("first", "first", "duplicate", "duplicate"):
            charge.apply_async((7,), task_id=task_id, link=note.si(task_id))

    send()
    assert sorted(messages(once)) == [("charge:7", "duplicate"), ("charge:7", "first")]
    drain()
    send()
    drain()
    assert ran == [7, ("first",), ("duplicate",)]


def test_erasing_an_operation_takes_its_duplicates_too(once, charge):
    charge.delay(7), charge.delay(7)
    drain()
    once.operations.forget("charge:7")
    assert once._runtime.database.run(Statement("SELECT 1 FROM {schema}.duplicates")) == []


def test_sender_does_not_wait_for_ever_for_its_own_transaction(
    once, charge, postgres_server, monkeypatch
):
    monkeypatch.setattr(sender, "_LOCK_TIMEOUT", "50ms")
    with psycopg.connect(postgres_server.url) as session, session.transaction():
        once.enqueue(charge.s(7), session=session)
        with pytest.raises(OutboxUnavailable, match="lock timeout"):
            charge.delay(7)


def test_duplicate_is_sent_while_the_row_is_being_written(
    once, charge, postgres_server, monkeypatch
):
    monkeypatch.setattr(sender, "_LOCK_TIMEOUT", "50ms")
    charge.delay(7)
    with psycopg.connect(postgres_server.url) as session, session.transaction():
        session.execute(f"UPDATE {once._runtime.database.schema}.operations SET error = NULL")
        duplicate = charge.delay(7)
    assert ("charge:7", duplicate.id) in messages(once)


def test_result_is_as_celery_makes_it(once, charge):
    class Mine(AsyncResult):
        pass

    @once.app.task(name="parent", bind=True, shared=False)
    def parent(self):
        child, _ = charge.delay(1), charge.apply_async((2,), add_to_parent=False)
        return self.request.children == [child]

    assert type(once.app.send_task("charge", (3,), result_cls=Mine)) is Mine
    assert charge.apply_async((4,), ignore_result=True).ignored
    assert not charge.delay(5).ignored
    assert not once.app.backend.result_consumer.subscribed_to
    result = parent.delay()
    drain()
    assert result.get(timeout=10) is True


def test_publish_signals_come_before_and_after_the_commit(once, charge):
    seen = []

    def before(headers, body, **_):
        seen.append((headers["argsrepr"], bool(headers["eta"]), once.operations.get("charge:7")))
        body[1]["cents"] = 9

    def after(headers, **_):
        seen.append(once.operations.get("charge:7").task_id == headers["id"])

    with (
        listening(signals.before_task_publish, before),
        listening(signals.after_task_publish, after),
    ):
        result = charge.apply_async((7,), countdown=1)
    drain()
    assert (seen, result.get(timeout=10)) == ([("(7,)", True, None), True], 9)


def test_task_sent_event_is_published(sandbox):
    shop = sandbox.load("apps.shop")
    shop.app.conf.task_send_sent_event = True
    with sandbox.redis.pubsub() as events:
        events.psubscribe("*celeryev/task.sent")
        eventually(events.get_message, "the subscription")
        task_id = shop.charge.delay(7).id
        message = json.loads(eventually(events.get_message, "the event")["data"])
    event = json.loads(base64.b64decode(message["body"]))
    assert (event["uuid"], event["args"], event["queue"]) == (task_id, "(7,)", "shop")


def test_task_sent_event_that_the_broker_refused_goes_out_before_the_next(sandbox, monkeypatch):
    monkeypatch.setattr("onceproof.tasks.sending.notices._PAUSE", 0)
    shop = sandbox.load("apps.shop")
    shop.app.conf.task_send_sent_event = True

    def refuse(*_, **__):
        raise OSError("gone")

    def next_id():
        message = json.loads(eventually(events.get_message, "the event")["data"])
        return json.loads(base64.b64decode(message["body"]))["uuid"]

    with sandbox.redis.pubsub() as events, shop.app.connection_for_write() as connection:
        events.psubscribe("*celeryev/task.sent")
        eventually(events.get_message, "the subscription")
        producer = shop.app.amqp.Producer(connection)
        monkeypatch.setattr(producer.channel, "basic_publish", refuse)
        first = shop.charge.apply_async([7], producer=producer)
        assert events.get_message() is None
        second = shop.charge.delay(8)
        assert [next_id(), next_id()] == [first.id, second.id]
    assert len(sandbox.sql("SELECT 1 FROM {schema}.operations")) == 2


def test_postgres_is_not_asked_about_plain_tasks_or_results_that_come_in_time(once, charge, note):
    plain, guarded = note.delay(), charge.delay(7)
    with mock.patch.object(once._runtime, "outcomes", return_value={}) as outcomes:
        assert plain.state == "PENDING"
        drain()
        assert (plain.get(timeout=10), guarded.get(timeout=10)) == (None, 1)
    assert outcomes.call_args_list == []


def test_retry_can_take_the_expiry_away(once):
    @once.task(name="later", bind=True, effect="idempotent")
    def later(self):
        if not self.request.retries:
            raise self.retry(countdown=1, expires=None)
        return self.request.expires

    result = later.apply_async(expires=3600)
    drain()
    assert result.get(timeout=10) is None


@pytest.mark.parametrize(
    ("first", "retry"),
    [
        ({"args": (7, "stale")}, {"kwargs": {"token": "fresh"}}),
        ({"args": (7,), "kwargs": {"token": "stale"}}, {"args": (7, "fresh")}),
    ],
)
def test_retry_may_pass_an_argument_the_other_way(once, first, retry):
    @once.task(name="call", bind=True, effect="idempotent", ignore_args=["token"])
    def call(self, order, token):
        if not self.request.retries:
            raise self.retry(countdown=0, **retry)
        return order, token

    result = call.apply_async(**first)
    drain()
    assert result.get(timeout=10) == [7, "fresh"]


def test_call_that_does_not_fit_is_a_type_error(once, charge):
    for call in (charge, charge.delay, lambda: once.app.send_task("charge")):
        with pytest.raises(TypeError):
            call()
    assert messages(once) == []


def test_reject_never_repeats_an_at_most_once_effect(once, ran):
    @once.task(name="mail")
    def mail():
        ran.append("mail")
        raise Reject(requeue=True)

    result = mail.delay()
    drain()
    assert (ran, type(result.result)) == (["mail"], OutcomeUnknown)


def test_what_before_start_raises_has_applied_nothing(once, ran):
    class Gate(Task):
        def before_start(self, task_id, args, kwargs):
            if not self.request.retries:
                raise self.retry(countdown=0)
            raise PermissionError("closed")

    @once.task(name="gated", base=Gate)
    def gated():
        ran.append("body")

    result = gated.delay()
    [operation] = drain()
    assert (operation.state, operation.attempt, ran) == ("failed", 2, [])
    assert isinstance(result.result, PermissionError)


def test_replay_fires_no_hook_in_a_pack_or_eagerly(once, ran):
    def on_success(self, value, *_):
        ran.append(value)

    options = {"key": "row:{n}", "effect": "idempotent", "batch": 5, "on_success": on_success}
    row = once.task(name="row", **options)(echo)
    for _ in range(2):
        once.enqueue_many([row.s(1), row.s(2)])
        row.delay(1), row.delay(2)
        drain()
        row.apply((3,))
    assert ran == [1, 2, 3]
