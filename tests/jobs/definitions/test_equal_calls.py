"""Equal calls always meet, and different calls never merge, whatever is deployed between them."""

import dataclasses
import datetime as dt
import enum
import inspect
from decimal import Decimal
from fractions import Fraction

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu import serialization

from onceproof.jobs.definitions.digests import differences
from onceproof.jobs.definitions.task import Definition
from onceproof.tasks.messages.serialisation import simplify


class Channel(str, enum.Enum):  # noqa: UP042 - unlike a StrEnum, it prints its name
    MAIL = "mail"
    SMS = "sms"


class Level(int, enum.Enum):
    LOW = 0
    HIGH = 1


def defined(function, **options):
    return Definition("shop.task", inspect.signature(function), options, simplify, globals())


def made(function, *args, **kwargs):
    return defined(function).digests_of(args, kwargs)


def received(value, serializer):
    kind, encoding, data = serialization.dumps([value], serializer)
    return serialization.loads(data, kind, encoding, accept=[kind])[0]


ZONES = st.integers(-12 * 60, 14 * 60).map(lambda n: dt.timezone(dt.timedelta(minutes=n)))
# Small ranges, so that equal values are often drawn in two forms.
NUMBERS = st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
NUMBERS |= st.sampled_from([0.5, 1.0, -0.0, 2.0**-20, 1e22])
MOMENTS = st.datetimes(dt.datetime(1, 1, 2), dt.datetime(9999, 12, 30), timezones=ZONES)  # noqa: DTZ001
MSGPACK = NUMBERS | st.text(max_size=3) | st.binary(max_size=3) | st.none() | st.booleans()
JSON = (
    MSGPACK
    | st.decimals(allow_nan=False)
    | st.sampled_from(["0.50", "1.0", "1", "1E+22", "0.1", "0.10"]).map(Decimal)
    | MOMENTS
    | st.datetimes()
    | st.dates()
    | st.times(timezones=st.none() | ZONES)
    | st.uuids()
    | st.sampled_from([*Channel, *Level, "mail"])
)
PICKLE = JSON | st.timedeltas() | st.frozensets(st.integers(0, 20)) | st.just(Fraction(1, 3))
LEAVES = {"json": JSON, "msgpack": MSGPACK, "pickle": PICKLE}


def values(leaves):
    names = st.sampled_from("abc")
    return st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=5
    )


def are_equal(one, other):
    """As Python has it, except that `True` is not 1."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(are_equal(one[k], other[k]) for k in one)
    return isinstance(one, bool) == isinstance(other, bool) and one == other


def respelled(value, data):
    if isinstance(value, list):
        return [respelled(item, data) for item in value]
    if isinstance(value, dict):
        return {name: respelled(value[name], data) for name in reversed(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, dt.datetime) and value.tzinfo:
        return value.astimezone(data.draw(ZONES))
    if isinstance(value, Decimal) and value.is_finite():
        sign, digits, exponent = value.as_tuple()
        return Decimal((sign, (*digits, 0, 0), exponent - 2))
    if isinstance(value, float):
        return Decimal(value)
    return Decimal(f"{value}.00") if type(value) is int else value


def task(value): ...


@pytest.mark.parametrize("serializer", LEAVES)
@given(data=st.data())
def test_two_calls_are_one_exactly_if_their_values_are_equal(serializer, data):
    one, other = (received(data.draw(values(LEAVES[serializer])), serializer) for _ in range(2))
    assert (not differences(made(task, one), made(task, other))) == are_equal(one, other)
    assert not differences(made(task, one), made(task, received(one, serializer)))


@given(values(PICKLE), st.data())
def test_another_spelling_is_the_same_call(value, data):
    assert not differences(made(task, value), made(task, respelled(value, data)))


def fits_a_key(value):
    if isinstance(value, float) and abs(value) > 1e50:  # it is written out in full
        return False
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return value is not None and text.strip() and text.isprintable() and len(text) < 100


@pytest.mark.parametrize("template", ["k:{value}", "k:{value!r}"])
@given(JSON.filter(fits_a_key), st.data())
def test_equal_values_give_one_plain_key(template, value, data):
    other = respelled(value, data)
    if fits_a_key(other):
        identify = defined(task, key=template).identify
        one, two = (identify([each], {}, None, "id") for each in (value, other))
        assert one.plain_key == two.plain_key


@pytest.mark.parametrize("kind", [st.decimals(-9, 9, places=2), MOMENTS, NUMBERS, st.uuids()])
@given(data=st.data())
def test_different_values_never_share_a_key(kind, data):
    one, other = data.draw(kind), data.draw(kind)
    if fits_a_key(one) and fits_a_key(other):
        identify = defined(task, key="k:{value}").identify
        first, second = (identify([each], {}, None, "id") for each in (one, other))
        assert (first.plain_key == second.plain_key) == (one == other)


@given(MOMENTS | st.datetimes(), MOMENTS | st.datetimes())
def test_a_moment_shares_its_plain_key_with_its_own_text_and_no_other(one, other):
    identify = defined(task, key="k:{value}:end").identify
    moment, same, text = (
        identify([each], {}, None, "id") for each in (one, one.isoformat(), other.isoformat())
    )
    assert moment.plain_key == same.plain_key
    assert (moment.plain_key == text.plain_key) == (one == other)
    assert differences(moment.digests, same.digests)


def test_texts_that_are_finer_than_a_moment_or_only_look_like_one_keep_their_keys():
    texts = [f"2026-03-01T12:00:00.00000000{n}Z" for n in (1, 2)] + ["2026-13-01T12:00:00"]
    identify = defined(task, key="{value}").identify
    assert [identify([text], {}, None, "id").plain_key for text in texts] == texts


@given(values(PICKLE))
def test_a_default_that_is_kept_comes_back_equal(default):
    def before(value=default): ...
    def after(value=...): ...

    kept = defined(after).parameters.kept_defaults(made(before), {})
    assert not kept or not differences(made(after, **kept), made(before))
    assert kept or default not in (None, 0, 1, "", [], {}) or type(default) is bytes


def test_a_date_in_a_format_stays_local_and_two_days_stay_two():
    summer, winter = (dt.timezone(dt.timedelta(hours=hours)) for hours in (2, 1))
    identify = defined(task, key="day:{value:%F}", concurrency_key="{value:%F}").identify
    one = identify([dt.datetime(2026, 3, 29, 1, 30, tzinfo=winter)], {}, None, "id")
    two = identify([dt.datetime(2026, 3, 30, 1, 30, tzinfo=summer)], {}, None, "id")
    assert (one.key, two.key, two.concurrency_key) == (
        "day:2026-03-29",
        "day:2026-03-30",
        "2026-03-30",
    )
    assert {one.key, one.plain_key}.isdisjoint({two.key, two.plain_key, *two.other_spellings})


@pytest.mark.parametrize("key", ["n:{channel}", lambda channel: f"n:{channel}"])
def test_an_enum_default_meets_its_value(key):
    def notify(channel=Channel.MAIL): ...

    identify = defined(notify, key=key, concurrency_key=key).identify
    left_out, sent = identify([], {}, None, "id"), identify(["mail"], {}, None, "id")
    assert left_out.plain_key == sent.plain_key == "n:mail"
    assert left_out.concurrency_key == sent.concurrency_key
    assert sent.other_spellings == (left_out.key,)


def euros(order, currency="EUR"): ...
def dollars(order, currency="USD"): ...
def renamed(order, money="USD"): ...
def longer(order, note=None, currency="EUR", *more, tags=(), **extra): ...
def shorter(order): ...
def stamped(order, currency=object()): ...  # noqa: B008


@pytest.mark.parametrize(
    ("before", "after", "differing"),
    [
        (made(euros, 1, "EUR"), made(dollars, 1, "EUR"), []),
        (made(euros, 1, "EUR"), made(dollars, 1, "USD"), ["currency"]),
        (made(euros, 1, "EUR"), made(dollars, 1), ["currency"]),
        (made(euros, 1), made(dollars, 1), []),
        (made(euros, 1), made(dollars, 1, "EUR"), []),
        (made(euros, 1), made(dollars, 1, "USD"), ["currency"]),
        (made(euros, 1, currency="GBP"), made(renamed, 1, money="GBP"), []),
        (made(euros, 1), made(renamed, 1), []),
        (made(euros, 1, "EUR"), made(renamed, 1, "USD"), ["money"]),
        (made(euros, 1, "GBP"), made(longer, 1, currency="GBP", tags=[]), []),
        (made(euros, 1), made(longer, 1, "rush"), ["note"]),
        (made(euros, 1), made(longer, 1, gift=None), ["gift"]),
        (made(longer, 1, a=1), made(longer, 1, b=1), ["a", "b"]),
        (made(euros, 1, "EUR"), made(shorter, 1), []),
        (made(euros, 1, "GBP"), made(shorter, 1), ["currency"]),
        (made(stamped, 1), made(euros, 1), []),
    ],
)
def test_calls_are_compared_as_they_were_made(before, after, differing):
    assert differences(before, after) == differing
    assert bool(differences(after, before)) == bool(differing)


def test_a_parameter_that_either_version_ignores_is_not_compared():
    ignoring = defined(euros, ignore_args=["currency"]).digests_of([1, "GBP"], {})
    assert not differences(ignoring, made(euros, 1, "CHF"))
    assert differences(ignoring, made(euros, 2, "CHF")) == ["order"]


class Line(pydantic.BaseModel):
    sku: str


class Order(pydantic.BaseModel):
    id: int
    currency: str = "EUR"
    lines: list[Line] = []


class LaterLine(pydantic.BaseModel):
    sku: str
    count: int = 1


class LaterOrder(pydantic.BaseModel):
    id: int
    currency: str = "USD"
    lines: list[LaterLine] = []
    gift: LaterLine | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


def ship(order: Order): ...
def ship_later(order: "LaterOrder | None"): ...


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [
        ({}, True),
        ({"id": 8}, False),
        ({"currency": "USD"}, False),
        ({"gift": {"sku": "card"}}, False),
        ({"tags": ["rush"]}, False),
        ({"lines": [{"sku": "a"}, {"sku": "b", "count": 2}]}, False),
        ({"lines": [{"sku": "b"}, {"sku": "a"}]}, False),
        ({"lines": [{"sku": "a"}]}, False),
    ],
)
def test_a_model_that_gains_fields_neither_parts_nor_merges_calls(changes, is_same):
    fields = {"id": 7, "currency": "EUR", "lines": [{"sku": "a"}, {"sku": "b"}]}
    before = made(ship, Order(**fields).model_dump(mode="json"))
    after = made(ship_later, LaterOrder(**fields | changes).model_dump(mode="json"))
    assert (not differences(before, after), not differences(after, before)) == (is_same, is_same)


LINES = st.fixed_dictionaries({"sku": st.sampled_from("ab")}, optional={"count": st.integers(1, 2)})
ORDERS = st.fixed_dictionaries(
    {"id": st.just(7)},
    optional={"lines": st.lists(LINES, max_size=2), "gift": st.none() | LINES},
)


@given(ORDERS, ORDERS)
def test_dicts_for_a_model_are_one_call_exactly_if_they_make_equal_models(one, other):
    is_same = not differences(made(ship_later, one), made(ship_later, other))
    assert is_same == (LaterOrder(**one) == LaterOrder(**other))


def test_a_pickled_model_is_compared_by_its_fields():
    def version(*fields):
        return dataclasses.make_dataclass("Parcel", ["id", *fields])

    old, new = version(), version(("note", str, ""))
    assert not differences(made(task, old(7)), made(task, new(7)))
    assert differences(made(task, old(7)), made(task, new(7, "rush")))
    assert not differences(made(task, Order(id=7)), made(task, Order(id=7, currency="EUR")))
