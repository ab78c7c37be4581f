"""The sender's side, on real Postgres with no worker."""

import datetime as dt
import threading

import pytest
from celery import chain
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from onceproof import InvalidCall, InvalidKey, KeyConflict, SetupError, Unavailable
from onceproof.config.local.ports import free_port


@pytest.fixture(scope="module")
def shop(module_sandbox):
    module_sandbox.sql("CREATE TABLE orders (id text)")
    return module_sandbox.load("apps.shop")


@pytest.fixture
def session(module_sandbox):
    engine = create_engine(module_sandbox.database_url.replace("://", "+psycopg://", 1))
    with Session(engine) as session:
        yield session
    engine.dispose()


def counts(sandbox):
    tables = ("operations", "outbox", "events")
    return [sandbox.sql(f"SELECT count(*) FROM {{schema}}.{table}") for table in tables]


def test_the_same_call_gives_the_same_operation(shop):
    first = shop.once.enqueue(shop.charge.s("same", 5))
    again = shop.once.enqueue(shop.charge.s(cents=5, order="same", trace="t"))
    assert (first.created, again.created) == (True, False)
    assert again == shop.once.operations.get("charge:same")
    for field in set(first.__slots__) - {"created"}:
        assert getattr(first, field) == getattr(again, field), field


def test_a_conflict_leaves_the_first_operation_and_the_transaction_untouched(
    shop, session, module_sandbox
):
    shop.once.enqueue(shop.charge.s("clash", 5))
    before = shop.once.operations.get("charge:clash")
    with session.begin():
        session.execute(text("INSERT INTO orders VALUES ('clash')"))
        with pytest.raises(KeyConflict, match=r"\(cents differs\)[\s\S]*ops show charge:clash"):
            shop.once.enqueue(shop.charge.s("clash", 9), session=session)
    assert shop.once.operations.get("charge:clash") == before
    assert module_sandbox.sql("SELECT * FROM orders WHERE id = 'clash'") == [("clash",)]
    assert shop.once.events.list(key="charge:clash")[-1].type == "operation.conflict"


def test_enqueue_many_is_all_or_nothing(shop, session):
    shop.once.enqueue(shop.charge.s("b2", 5))
    batch = [shop.charge.s("b1"), shop.charge.s("b2", 9), shop.charge.s("b3")]
    with pytest.raises(KeyConflict):
        shop.once.enqueue_many(batch)
    with session.begin(), pytest.raises(KeyConflict):
        shop.once.enqueue_many(batch, session=session)
    with pytest.raises(KeyConflict, match="2 times"):
        shop.once.enqueue_many([shop.charge.s("b1"), shop.charge.s("b1")])
    assert shop.once.operations.get("charge:b1") is None

    made = shop.once.enqueue_many(shop.charge.s(order, 5) for order in ("b3", "b2", "b1"))
    assert [(one.key, one.created) for one in made] == [
        ("charge:b3", True),
        ("charge:b2", False),
        ("charge:b1", True),
    ]
    assert shop.once.enqueue_many([]) == []


def test_racing_senders_create_each_operation_once(shop):
    created = []

    def send(orders):
        made = shop.once.enqueue_many([shop.charge.s(f"race{order}") for order in orders])
        created.extend(one.key for one in made if one.created)

    threads = [threading.Thread(target=send, args=[range(300)[::step]]) for step in (1, -1, 1, -1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(created) == sorted(f"charge:race{order}" for order in range(300))


@pytest.mark.parametrize(
    ("send", "error", "complaint"),
    [
        (lambda s: s.once.enqueue(s.charge.s(None)), InvalidKey, "it is None"),
        (lambda s: s.once.enqueue(s.charge.s("x" * 300)), InvalidKey, "255"),
        (lambda s: s.once.enqueue(s.charge.s(1), key="other"), KeyConflict, "declares the key"),
        (lambda s: s.once.enqueue(s.charge.s()), InvalidCall, "do not fit"),
        (lambda s: s.once.enqueue(s.charge.s(1, object())), InvalidCall, "serialised"),
        (lambda s: s.once.enqueue(s.charge.s(1, "x" * 2**20)), InvalidCall, "max_argument_bytes"),
        (lambda s: s.charge.delay(1, "x" * 2**20), InvalidCall, "max_argument_bytes"),
        (lambda s: s.charge.delay(None), InvalidKey, "it is None"),
        (lambda s: s.once.enqueue(s.charge.s(1).set(countdown="soon")), InvalidCall, "countdown"),
        (lambda s: s.once.enqueue(s.charge.s(1).set(eta=5)), InvalidCall, "eta"),
        (lambda s: s.once.enqueue(s.charge), InvalidCall, "signature"),
        (lambda s: s.once.enqueue(s.plain.s("x")), InvalidCall, "once.publish"),
        (lambda s: s.once.enqueue(chain(s.charge.s(1), s.plain.s())), InvalidCall, "once.publish"),
        (lambda s: s.once.enqueue(s.app.signature("far.away")), InvalidCall, "key="),
        (lambda s: s.once.enqueue(s.charge.s(1), session="db"), SetupError, "session="),
        (lambda s: s.once.enqueue_many(map(s.charge.s, range(10**9))), InvalidCall, "max_batch"),
        (lambda s: s.once.operations.list(limit=1001), InvalidCall, "1000"),
        (lambda s: s.once.operations.list(state="done"), InvalidCall, "succeeded"),
        (lambda s: s.once.operations.get("a\0"), InvalidKey, "control"),
        (lambda s: s.once.events.list(since="yesterday"), InvalidCall, "cursor"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(
    shop, module_sandbox, send, error, complaint
):
    before = counts(module_sandbox)
    with pytest.raises(error, match=complaint):
        send(shop)
    assert counts(module_sandbox) == before
    assert module_sandbox.redis.llen("shop") == 0


def test_users_text_stays_text(shop):
    order = "'); DROP TABLE orders; -- %(key)s :name {schema} \\ 🧾"
    shop.once.enqueue(shop.charge.s(order, "nul \0 and a lone \ud800"))
    shop.once.enqueue_many([shop.charge.s(order + "2", "nul \0")])
    assert shop.once.operations.get(f"charge:{order}").args == [order, "nul \0 and a lone \ud800"]
    assert shop.once.operations.get(f"charge:{order}2").args[1] == "nul \0"


def test_a_sender_without_the_code_never_conflicts_with_an_identical_call(shop):
    def send(*args, name="far.away"):
        return shop.once.enqueue(shop.app.signature(name, args), key="far:1")

    assert [send(1, {"a": 2}).created, send(1, {"a": 2}).created] == [True, False]
    with pytest.raises(KeyConflict, match=r"far\.away"):
        send(1, name="far.other")


def test_pages_are_newest_first_and_miss_nothing(sandbox):
    shop = sandbox.load("apps.shop")
    keys = [one.key for one in shop.once.enqueue_many([shop.charge.s(n) for n in range(12)])]
    since = shop.once.enqueue(shop.mail.s(1)).created_at
    shop.once.operations.cancel("charge:3")
    listed = shop.once.operations.list
    pages = [listed(task=shop.charge.name, limit=5)]
    while pages[-1]:
        pages.append(listed(task=shop.charge.name, limit=5, after=pages[-1][-1].key))
    assert [one.key for page in pages for one in page] == keys[::-1]
    assert [one.key for one in listed(state="cancelled")] == ["charge:3"]
    assert [one.key for one in listed(since=since)] == ["mail:1"]
    assert listed(since=since + dt.timedelta(days=1)) == []


def test_a_wait_that_times_out_changes_nothing(shop):
    before = shop.once.enqueue(shop.charge.s("slow"))
    with pytest.raises(TimeoutError):
        shop.once.operations.wait("charge:slow", timeout=0.05)
    assert shop.once.operations.get("charge:slow").revision == before.revision


def test_the_event_cursor_does_not_skip_a_late_commit(shop, session):
    with session.begin():
        shop.once.enqueue(shop.charge.s("late"), session=session)
        shop.once.enqueue(shop.charge.s("early"))
        [early] = shop.once.events.list(key="charge:early")
    assert [event.key for event in shop.once.events.list(since=early.cursor)] == ["charge:late"]


def test_a_missing_migration_names_the_command(sandbox):
    shop = sandbox.load("apps.shop", migrate=False)
    with pytest.raises(SetupError, match="onceproof migrate"):
        shop.once.enqueue(shop.charge.s(1))


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("postgresql://shop:hunter2@127.0.0.1:{port}/shop", Unavailable),
        ("postgresql://shop:hunter2@127.0.0.1:{port}/shop?colour=red", SetupError),
        ("postgresql://shop:hunter2/x@127.0.0.1:{port}/shop", SetupError),
        ("postgresql://shop:x@hunter2@127.0.0.1:{port}/shop", SetupError),
    ],
)
def test_a_database_that_cannot_be_reached_is_named_without_its_password(sandbox, url, error):
    sandbox.env["ONCEPROOF_DATABASE_URL"] = url.format(port=free_port())
    shop = sandbox.load("apps.shop", migrate=False)
    for call in (shop.once.migrate, lambda: shop.once.enqueue(shop.charge.s(1))):
        with pytest.raises(error, match="Postgres") as refusal:
            call()
        assert "hunter2" not in str(refusal.value)
