"""Two versions of an app, or two installations, as their callers and providers see them."""

import datetime as dt
import uuid
from decimal import Decimal

import pytest
from celery import Celery

from onceproof import KeyConflict, Onceproof, SetupError, current_operation


@pytest.fixture
def deploy(sandbox):
    made = []

    def new(**settings):
        app = Celery("shop", broker=sandbox.redis_url, set_as_current=False)
        settings = {"database_url": sandbox.database_url, "schema": sandbox.schema, **settings}
        made.append(once := Onceproof(app, **settings))
        once.migrate()
        return once

    yield new
    for once in made:
        once._runtime.close()


def define(once, body, **options):
    body.__name__ = "body"  # Celery compiles a function of this name
    return once.task(**options)(body)


def provider_keys(once):
    """As each way of recording an operation gives them."""

    @once.task(name="charge", key="charge:{n}", effect="steps")
    def charge(n):
        operation = current_operation()
        return [operation.idempotency_key, operation.step("pay", lambda step: step.idempotency_key)]

    enqueued = [once.enqueue(charge.s(1)), *once.enqueue_many([charge.s(2)])]
    assert [charge(n)[0] for n in (1, 2)] == [each.idempotency_key for each in enqueued]
    return {*charge(1), *charge(2), *charge(3)}


def test_two_installations_never_give_a_provider_the_same_key(deploy):
    keys = [provider_keys(deploy(schema=schema)) for schema in ("one", "two")]
    assert len(keys[0] | keys[1]) == 12


def test_the_namespace_pins_provider_keys_and_leaves_recorded_ones_alone(deploy):
    pinned = [provider_keys(deploy(schema=each, namespace="shop")) for each in ("one", "two")]
    assert pinned[0] == pinned[1]
    assert provider_keys(deploy(schema="one", namespace="clone")) == pinned[0]
    assert provider_keys(deploy(schema="three", namespace="clone")).isdisjoint(pinned[0])


@pytest.mark.parametrize("settings", [{}, {"namespace": "shop"}])
def test_the_sql_function_gives_the_provider_key_that_python_would(deploy, sandbox, settings):
    once = deploy(**settings)
    charge = define(
        once, name="charge", key="charge:{n}", body=lambda n: current_operation().idempotency_key
    )
    expected = charge(7)
    sandbox.sql("DELETE FROM {schema}.operations")
    sandbox.sql("SELECT {schema}.enqueue('charge', 'charge:7', '[7]')")
    assert settings or once.operations.get("charge:7").idempotency_key == expected
    assert charge(7) == expected


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_change_of_default_does_not_change_how_calls_compare(deploy, is_erased):
    options = {"name": "bill", "key": "bill:{n}"}
    before = define(deploy(), **options, body=lambda n, currency="EUR": currency)
    once = deploy()
    after = define(once, **options, body=lambda n, currency="USD": currency)
    assert before(1, "EUR") == "EUR"
    if is_erased:
        once.operations.forget("bill:1")
    assert not once.enqueue(after.s(1, "EUR")).created
    for call in (lambda: after(1, "USD"), lambda: once.enqueue(after.s(1))):
        with pytest.raises(KeyConflict, match="currency differs"):
            call()


NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
EAST, WEST = (NOON.astimezone(dt.timezone(dt.timedelta(hours=hours))) for hours in (2, -5))


@pytest.mark.parametrize("values", [(EAST, WEST, NOON), (NOON, EAST), (Decimal("7.00"), 7, 7.0)])
def test_equal_values_have_one_effect_however_they_are_sent(deploy, values):
    once, effects = deploy(), []
    task = define(once, name="at", key="at:{value}", body=lambda value: effects.append([value]))
    first = once.enqueue(task.s(values[0]))
    for value in values[1:]:
        assert once.enqueue(task.s(value)).key == first.key
        assert once.enqueue_many([task.s(value)])[0].key == first.key
        task(value)
    task(values[0])
    assert (len(effects), len(once.operations.list())) == (1, 1)
    with pytest.raises(KeyConflict, match="in this batch"):
        once.enqueue_many([task.s(value) for value in values])


def test_another_spelling_from_a_sender_without_the_code_does_not_run(deploy, sandbox):
    once, effects = deploy(), []
    task = define(once, name="at", key="at:{value}", body=lambda value: effects.append([value]))
    task(Decimal("7.00"))
    sandbox.sql("SELECT {schema}.enqueue('at', 'at:7', '[7]')")
    with pytest.raises(KeyConflict, match=r"another spelling of 'at:7\.00'"):
        task(7)
    assert len(effects) == 1


@pytest.mark.parametrize("key", ["at:{value}", lambda value: f"at:{value}"])
def test_a_value_and_its_text_never_have_two_effects(deploy, key):
    once, effects = deploy(), []
    task = define(once, name="at", key=key, body=lambda value: effects.append([value]))
    pairs = [
        (NOON, NOON.isoformat()),
        (EAST.replace(day=2), "2026-03-02T12:00:00Z"),
        ("2026-03-03T12:00:00.000Z", WEST.replace(day=3)),
        (NOON.replace(tzinfo=None), "2026-03-01T12:00:00"),
        (NOON.date(), "2026-03-01"),
        (NOON.timetz(), "12:00:00+00:00"),
        (uuid.UUID(int=7), str(uuid.UUID(int=7))),
        ("7.50", Decimal("7.50")),
    ]
    for first, second in pairs:
        task(first)
        with pytest.raises(KeyConflict, match="only in type"):
            once.enqueue(task.s(second))
    assert len(effects) == len(once.operations.list()) == len(pairs)


def test_a_moment_from_the_sql_function_does_not_run_again_as_text(deploy, sandbox):
    once, effects = deploy(), []
    task = define(once, name="at", key="at:{value}", body=lambda value: effects.append([value]))
    task(NOON)
    text = NOON.isoformat()
    sandbox.sql("SELECT {schema}.enqueue('at', %s, %s)", [f"at:{text}", f'["{text}"]'])
    with pytest.raises(KeyConflict, match="another spelling"):
        task(text)
    assert len(effects) == 1


@pytest.mark.parametrize(("stored", "sent"), [(EAST, EAST.isoformat()), (NOON.isoformat(), EAST)])
def test_a_moment_in_a_key_of_the_first_release_stops_its_text(deploy, sandbox, stored, sent):
    task = define(deploy(), name="at", key="at:{value}", body=lambda value: None)
    task(stored)
    sandbox.sql("UPDATE {schema}.operations SET plain_key = NULL")  # as that release left it
    with pytest.raises(KeyConflict, match="only in type"):
        task(sent)


def test_a_renamed_task_keeps_its_keys(deploy):
    assert define(deploy(), name="old", key="mail:{n}", body=lambda n: "first")(1) == "first"
    once = deploy()
    renamed = define(once, name="new", key="mail:{n}", aliases=["old"], body=lambda n: "second")
    assert renamed(1) == "first"
    assert not once.enqueue(once.app.signature("old", [1])).created
    with pytest.raises(KeyConflict, match="for the task old"):
        define(deploy(), name="new", key="mail:{n}", body=lambda n: "second")(1)


def test_an_alias_cannot_be_another_tasks_name(deploy):
    once = deploy()
    define(once, name="old", body=lambda: None)
    with pytest.raises(SetupError, match="another task's name"):  # noqa: PT012
        define(once, name="new", aliases=["old"], body=lambda: None)
        once.app.finalize()


@pytest.mark.parametrize(
    "values",
    [(7, "7"), (0.1, Decimal("0.10")), (NOON, NOON.isoformat()), ([{"a": 7}], [{"a": "7"}])],
)
def test_a_conflict_of_types_alone_does_not_advise_a_new_key(deploy, values):
    once = deploy()
    task = define(once, name="typed", key="typed:{n}", body=lambda n, value: None)
    task(1, values[0])
    for call in (task, lambda *args: once.enqueue(task.s(*args))):
        with pytest.raises(KeyConflict, match=r"value differs only in type\)\.\nPass the same"):
            call(1, values[1])
        with pytest.raises(KeyConflict, match=r"value differs\)\.\nUse a new key"):
            call(1, 8)
