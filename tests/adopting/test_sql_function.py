"""Senders without the task's code: the SQL function, and Python with `key=`."""

import json
import secrets
from contextlib import closing

import psycopg
import pytest
from celery import Celery
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.errors import InsufficientPrivilege, InvalidParameterValue, UniqueViolation

from onceproof import InvalidCall, InvalidKey, Onceproof
from onceproof.jobs.definitions.keys import valid_key
from support.waiting import eventually

CHARGE, ECHO = "apps.orders.charge", "apps.orders.echo"


@pytest.fixture(scope="module")
def orders(module_sandbox):
    orders = module_sandbox.load("apps.orders")
    module_sandbox.worker("apps.orders")
    return orders


@pytest.fixture(scope="module")
def enqueue(orders, module_sandbox):
    def enqueue(task, key, **more):
        named = "".join(f", {name} => %({name})s" for name in more)
        given = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in more.items()}
        statement = f"SELECT {module_sandbox.schema}.enqueue(%(task)s, %(key)s{named})"
        return connection.execute(statement, {"task": task, "key": key, **given}).fetchone()[0]

    with psycopg.connect(module_sandbox.database_url, autocommit=True) as connection:
        enqueue.connection = connection
        yield enqueue


def ended(orders, key):
    return orders.once.operations.wait(key, timeout=60)


def test_a_trigger_enqueues_with_its_row_for_a_role_without_rights_on_the_tables(
    orders, module_sandbox
):
    role = f"clerk_{secrets.token_hex(4)}"
    module_sandbox.sql(f"""
        CREATE TABLE sales (id integer, cents integer);
        CREATE FUNCTION charge_sale() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM {{schema}}.enqueue(
                '{CHARGE}', 'charge:' || NEW.id, jsonb_build_array(NEW.id, NEW.cents));
            RETURN NEW;
        END $$;
        CREATE TRIGGER charge AFTER INSERT ON sales FOR EACH ROW EXECUTE FUNCTION charge_sale();
        CREATE ROLE {role};
        GRANT INSERT ON sales TO {role};
        GRANT USAGE ON SCHEMA {{schema}} TO {role}
    """)
    with closing(psycopg.connect(module_sandbox.database_url, options=f"-c role={role}")) as clerk:
        with pytest.raises(InsufficientPrivilege):
            clerk.execute("INSERT INTO sales VALUES (1, 500)")
        clerk.rollback()
        module_sandbox.sql(f"GRANT EXECUTE ON FUNCTION {{schema}}.enqueue TO {role}")
        clerk.execute("INSERT INTO sales VALUES (1, 500)")
        clerk.rollback()
        clerk.execute("CREATE TEMPORARY TABLE outbox (key text)")  # must not stand in for ours
        clerk.execute("INSERT INTO sales VALUES (2, 700)")
        clerk.commit()
    assert ended(orders, "charge:2").result == 700
    assert orders.once.operations.get("charge:1") is None


def test_it_records_what_python_would(orders, enqueue, module_sandbox):
    sender = Onceproof(
        Celery(set_as_current=False),
        database_url=module_sandbox.database_url,
        schema=module_sandbox.schema,
    )
    args, kwargs = ["Zoë '; 100%", 1.5, None, [{}]], {"b": True}
    assert enqueue(ECHO, "by sql", args=args, kwargs=kwargs)
    assert sender.enqueue(sender.app.signature(ECHO, args, kwargs), key="by python").created

    def story(key):
        operation = ended(orders, key)
        events = [(e.type, e.data) for e in orders.once.events.list(key=key)]
        return operation.args, operation.kwargs, operation.result, operation.revision, events

    assert story("by sql") == story("by python")
    assert story("by sql")[2] == [args, kwargs]


def test_the_same_call_again_is_no_new_operation_however_it_is_spelt(orders, enqueue):
    assert enqueue(CHARGE, "charge:10", args=[10])
    assert not enqueue(CHARGE, "charge:10", args=[10])
    assert not enqueue(CHARGE, "charge:10", kwargs={"order": 10, "cents": 100})
    assert not orders.once.enqueue(orders.charge.s(10)).created

    def types():
        return [event.type for event in orders.once.events.list(key="charge:10")]

    eventually(lambda: "operation.replayed" in types(), "the other spelling to be compared")
    assert "operation.conflict" not in types()
    assert orders.ledger.count("charge:10") == 1


@pytest.mark.parametrize(("order", "first"), [(11, 5), (12, float("nan"))])
def test_other_arguments_are_a_conflict_that_leaves_the_first(orders, enqueue, order, first):
    key = orders.once.enqueue(orders.charge.s(order, first)).key
    assert not enqueue(CHARGE, key, args=[order, 9])
    eventually(
        lambda: any(e.type == "operation.conflict" for e in orders.once.events.list(key=key)),
        "the conflict",
    )
    assert repr(ended(orders, key).result) == repr(first)
    assert orders.ledger.count(key) == 1


def test_another_tasks_key_is_refused(enqueue):
    enqueue(ECHO, "taken")
    with pytest.raises(UniqueViolation, match=r"KeyConflict: .* apps\.orders\.echo"):
        enqueue(CHARGE, "taken", args=[1])


@pytest.mark.parametrize(("key", "args"), [("not the declared key", [13]), ("charge:14", [])])
def test_a_call_that_does_not_fit_the_task_fails_without_running(orders, enqueue, key, args):
    enqueue(CHARGE, key, args=args)
    assert (ended(orders, key).state, ended(orders, key).attempt) == ("failed", 0)


def test_queue_eta_priority_and_headers_are_stored(enqueue, module_sandbox):
    enqueue(ECHO, "later", queue="q", eta="2999-01-01 Z", priority=3, headers={"traceparent": "t"})
    assert module_sandbox.sql(
        "SELECT queue, since = '2999-01-01 Z', envelope::jsonb FROM {schema}.outbox "
        "WHERE key = 'later'"
    ) == [("q", True, {"v": 1, "headers": {"traceparent": "t"}, "properties": {"priority": 3}})]


def accepts(call, refusal):
    try:
        call()
    except refusal:
        return False
    return True


def test_it_takes_exactly_the_characters_that_python_takes_in_a_key(enqueue, module_sandbox):
    codes = [code for code in range(1, 0x10000) if not 0xD800 <= code <= 0xDFFF]
    refused = module_sandbox.sql(
        "SELECT code FROM unnest(%s::int[]) code "
        "WHERE {schema}.problem_with_key(chr(code)) IS NOT NULL",
        [codes],
    )
    assert [code for (code,) in refused] == [
        code for code in codes if not accepts(lambda c=code: valid_key(chr(c)), InvalidKey)
    ]


@pytest.mark.parametrize("key", [None, "", "  ", "a\nb", "é" * 256])
def test_a_bad_key_is_refused(enqueue, key):
    with pytest.raises(InvalidParameterValue, match="InvalidKey"):
        enqueue(ECHO, key)


@settings(max_examples=25)
@given(
    depth=st.integers(98, 102), size=st.integers(2**20 - 230, 2**20 - 200), by_name=st.booleans()
)
def test_its_limits_are_pythons(orders, enqueue, depth, size, by_name):
    value = "x" * size
    for _ in range(depth):
        value = [value]
    args, kwargs = ([], {"v": value}) if by_name else ([value], {})
    with enqueue.connection.transaction(force_rollback=True):
        in_sql = accepts(
            lambda: enqueue(ECHO, "é" * 255, args=args, kwargs=kwargs), InvalidParameterValue
        )
    compose = orders.once._runtime.composer.submission
    assert in_sql == accepts(lambda: compose(orders.echo.s(*args, **kwargs)), InvalidCall)


@pytest.mark.parametrize(
    "options",
    [
        {"args": {}},
        {"args": None},
        {"kwargs": []},
        {"args": ["x" * 100], "max_argument_bytes": 100},
        {"args": [[[]]], "max_argument_depth": 1},
        {"max_argument_depth": None},
        {"queue": ""},
        {"eta": "infinity"},
        {"priority": -1},
        {"headers": []},
        {"headers": {"id": "another"}},
        {"headers": {"count": 1}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused(orders, enqueue, options):
    with pytest.raises(InvalidParameterValue, match="InvalidCall"):
        enqueue(ECHO, "refused", **options)
    assert orders.once.operations.get("refused") is None
