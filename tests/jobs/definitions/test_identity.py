import datetime as dt
import decimal
import inspect
import json
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onceproof import InvalidCall, InvalidKey, KeyConflict
from onceproof.jobs.definitions.fingerprint import canonical, is_plain_data
from onceproof.jobs.definitions.keys import first_generation, idempotency_key, step_key, valid_key
from onceproof.jobs.definitions.task import Definition
from onceproof.tasks.messages.serialisation import simplify


def defined(function, name="shop.charge", **options):
    return Definition(name, inspect.signature(function), options, simplify)


def key_of(definition, *args, **kwargs):
    return definition.key_of(args, kwargs, None, "the-task-id")


def print_of(definition, *args, **kwargs):
    return definition.parameters.first_fingerprint(
        definition.name, definition.parameters.given(args, kwargs)
    )


def charge(order, cents=100, trace=None): ...


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    "key", ["", "  ", "x" * 256, "a\nb", "a\0", "\x7f", "\x9b", "\ud800", 7, None]
)
def test_what_cannot_be_a_key_is_refused(key):
    with pytest.raises(InvalidKey):
        valid_key(key)


@pytest.mark.parametrize("key", ["a", "x" * 255, "заказ:7 🧾", "'; DROP TABLE x; -- %s {0}"])
def test_any_other_text_is_a_key(key):
    assert valid_key(key) == key


@pytest.mark.parametrize("order", [None, "", " ", b"", [], {"a": 1}, object()])
def test_a_field_that_identifies_nothing_is_refused(order):
    with pytest.raises(InvalidKey, match="order"):
        key_of(defined(charge, key="charge:{order}"), order)


@pytest.mark.parametrize(
    ("template", "order", "key"),
    [
        ("c:{order}", 0, "c:0"),
        ("c:{order}", 7.0, "c:7"),
        ("c:{order}:{cents}", "a", "c:a:100"),
        ("c:{order:05d}", 7, "c:00007"),
        ("c:{order[id]}", {"id": 7}, "c:7"),
        ("c:{order.id}", {"id": 7}, "c:7"),
        ("c:{order[1]}", [6, 7], "c:7"),
        ("c:{order:%Y-%m}", dt.date(2026, 12, 1), "c:2026-12"),
        ("{{c}}:{order}", "{cents}", "{c}:{cents}"),
    ],
)
def test_a_template_is_filled_from_the_arguments(template, order, key):
    assert key_of(defined(charge, key=template), order) == key


@pytest.mark.parametrize("order", [{}, {"id": None}, None])
def test_a_missing_part_of_a_field_is_refused(order):
    with pytest.raises(InvalidKey, match=r"order\.id"):
        key_of(defined(charge, key="c:{order[id]}"), order)


@pytest.mark.parametrize(
    "template", ["charge", "", "c:{ordre}", "c:{}", "c:{0}", "c:{order", "\n{order}", 7]
)
def test_a_template_that_cannot_work_is_refused_at_definition(template):
    with pytest.raises(InvalidKey):
        defined(charge, key=template)


@pytest.mark.parametrize(
    "function",
    [
        lambda order: f"c:{order}",
        lambda order, **_: f"c:{order}",
        lambda a, b, c: f"c:{a}",
        lambda *args, **kwargs: f"c:{args[0]}",
    ],
)
def test_a_key_function_gets_the_arguments_however_they_were_passed(function):
    definition = defined(charge, key=function)
    assert key_of(definition, 7) == key_of(definition, cents=1, order=7) == "c:7"


@pytest.mark.parametrize("function", [lambda order: None, lambda order: 1 / 0, lambda order: ""])
def test_a_key_function_that_gives_no_key_is_refused(function):
    with pytest.raises(InvalidKey):
        key_of(defined(charge, key=function), 7)


def test_the_key_is_the_declared_one_else_the_header_else_the_task_id():
    declared, bare = defined(charge, key="c:{order}"), defined(charge)
    assert declared.key_of([7], {}, "c:7", "id") == "c:7"
    assert bare.key_of([7], {}, "header", "id") == "header"
    assert bare.key_of([7], {}, None, "id") == "id"
    with pytest.raises(KeyConflict):
        declared.key_of([7], {}, "header", "id")
    with pytest.raises(InvalidKey):
        bare.key_of([7], {}, "", "id")


def test_how_a_call_is_written_does_not_change_its_fingerprint():
    definition = defined(charge, ignore_args=["trace"])
    same = [
        print_of(definition, {"a": 1, "b": (2,)}),
        print_of(definition, {"b": [2], "a": 1}, 100),
        print_of(definition, cents=100.0, order={"a": 1, "b": [2]}, trace="abc"),
    ]
    assert len(set(same)) == 1


def test_adding_a_parameter_with_a_default_is_a_safe_deploy():
    def later(order, cents=100, trace=None, *extra, currency="EUR", tags=(), **more): ...

    assert print_of(defined(later), 7, 5) == print_of(defined(charge), 7, 5)
    assert print_of(defined(later), 7, 5, tags=[]) == print_of(defined(charge), 7, 5)
    assert print_of(defined(later), 7, 5, currency="USD") != print_of(defined(charge), 7, 5)
    assert print_of(defined(later), 7, 5, unheard_of=1) != print_of(defined(charge), 7, 5)


def test_different_calls_have_different_fingerprints():
    values = [
        *(
            1,
            True,
            "1",
            1.5,
            [1],
            [[1]],
            {"1": 1},
            {1: 1},
            b"1",
            None,
            "None",
            {1},
            "a,b",
            ["a", "b"],
        ),
        *(decimal.Decimal(1), uuid.UUID(int=1), dt.date(2026, 1, 1), "2026-01-01", 10**5000),
    ]
    prints = {print_of(defined(charge), value) for value in values}
    prints.add(print_of(defined(charge, name="shop.refund"), 1))
    assert len(prints) == len(values) + 1


@given(JSON, JSON)
def test_values_are_the_same_exactly_if_their_json_is(one, other):
    def comparable(value):
        as_ints = json.loads(
            json.dumps(value), parse_float=lambda t: int(f) if (f := float(t)).is_integer() else f
        )
        return json.dumps(as_ints, sort_keys=True)

    same = canonical(one, simplify) == canonical(other, simplify)
    assert same == (comparable(one) == comparable(other))
    assert canonical(one, simplify) == canonical(json.loads(json.dumps(one)), simplify)


def test_stored_derivations_never_change():
    assert (
        print_of(defined(charge), {"b": [1, 2.5], "a": "é"}, 5)
        == "1:6cd999788b3224151f0c2e3a1b0aacc5"
    )
    assert defined(charge).digests_of([{"b": [1, 2.5], "a": "é"}, 5], {}) == (
        "2:order:0:g:caa29b99d24786e3d529 cents:1:g:008927e001b9197e8a16 "
        "trace:2:o:47346bf8bff1cf361490=null"
    )
    assert first_generation("shop") == 1836492547
    assert idempotency_key("charge:7", 0) == "op1_c0e2dca066768034113c31ca0e46c8286b23c973"


def test_provider_keys_are_short_plain_and_distinct():
    keys = [
        idempotency_key("я" * 255, 0),
        idempotency_key("я" * 255, 1),
        idempotency_key(step_key("я" * 255, "label"), 0),
    ]
    assert len(set(keys)) == 3
    assert all(len(key) <= 64 and key.isascii() and key.isidentifier() for key in keys)


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def test_depth_is_limited_and_a_cycle_is_refused():
    assert is_plain_data([nested(100)], 100)
    cycle = []
    cycle += [cycle, cycle]
    for value in (nested(101), cycle):
        with pytest.raises(InvalidCall, match="100 levels"):
            is_plain_data([value], 100)
