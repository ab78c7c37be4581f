"""A deploy changes a default while a call waits. Later calls are compared with what runs."""

import datetime as dt
import enum
from decimal import Decimal

import psycopg
import pydantic
import pytest
from celery import Celery

from onceproof import Applied, KeyConflict, NotApplied, Onceproof, current_operation
from onceproof.testing import drain, isolated


@pytest.fixture
def site(postgres_server, redis_server):
    with Celery("shop", broker="memory://", backend=redis_server.url) as app:
        once = Onceproof(app)
        with isolated(once, database_url=postgres_server.url, lease_url=redis_server.url) as place:
            once.place = place
            yield once


def deploy(once, body, **options):
    """In place of the version before."""
    once.app.tasks.pop("bill", None)
    body.__name__ = "bill"  # Celery compiles a function of this name
    once.task(**{"name": "bill", "key": "bill:{n}", **options})(body)
    return once.app.tasks["bill"]


def refuses(once, signature):
    with pytest.raises(KeyConflict, match="differs"):
        once.enqueue(signature)
    return True


class Currency(enum.Enum):
    EUR = "eur"
    USD = "usd"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("EUR", "USD"),
        (None, 0),
        (Currency.EUR, Currency.USD),
        (Decimal("0.10"), Decimal("0.20")),
        (("a b", {1: dt.timedelta(1)}), ()),
    ],
)
def test_a_waiting_call_runs_with_the_default_that_it_was_made_with(site, old, new):
    ran = []
    site.enqueue(deploy(site, lambda n, value=old: None).s(1))
    bill = deploy(site, lambda n, value=new: ran.append(value))
    site.enqueue(bill.s(2))
    drain()
    assert list(map(repr, ran)) == [repr(old), repr(new)]


@pytest.mark.parametrize("options", [{}, {"effect": "idempotent", "batch": 5}])
def test_duplicates_get_the_receipt_of_the_value_that_ran(site, options):
    before = deploy(site, lambda n, currency="EUR": None, **options)
    site.enqueue_many([before.s(1), before.s(2)])
    waiting = before.delay(1, "EUR")
    bill = deploy(site, lambda n, currency="USD": currency, **options)
    drain()
    assert waiting.get(timeout=10) == bill(1, "EUR") == bill(1) == bill(2) == "EUR"
    assert refuses(site, bill.s(1, "USD"))


def test_a_key_that_was_made_from_a_default_tells_the_truth(site):
    key = "bill:{n}:{currency}"
    site.enqueue(deploy(site, lambda n, currency="EUR": None, key=key).s(1))
    bill = deploy(site, lambda n, currency="USD": currency, key=key)
    site.enqueue(bill.s(1))
    assert {each.key: each.result for each in drain()} == {"bill:1:EUR": "EUR", "bill:1:USD": "USD"}


def test_the_default_that_was_approved_is_what_runs(site):
    site.enqueue(deploy(site, lambda n, currency="EUR": None, review=True).s(1))
    drain()
    review = site.reviews.get("bill:1")
    assert "currency='EUR'" in review.subject
    deploy(site, lambda n, currency="USD": currency, review=True)
    site.reviews.approve("bill:1", review.version, by="on-call")
    assert [each.result for each in drain()] == ["EUR"]


def test_reconcile_is_asked_about_the_default_that_was_applied(site):
    def timing_out(n, currency="EUR"):
        raise TimeoutError

    def find(n, currency):
        return Applied(currency)

    site.enqueue(deploy(site, timing_out, reconcile=find).s(1))
    deploy(site, lambda n, currency="USD": timing_out(n), reconcile=find)
    drain()
    assert site.operations.get("bill:1").result == "EUR"


def test_a_retry_may_name_the_default_that_its_call_kept(site):
    def after(self, n, currency="USD"):
        if current_operation().attempt == 1:
            raise self.retry(kwargs={"currency": currency}, countdown=0)
        return currency

    site.enqueue(deploy(site, lambda n, currency="EUR": None).s(1))
    deploy(site, after, bind=True, effect="idempotent")
    drain()
    assert site.operations.get("bill:1").result == "EUR"


def test_a_parameter_that_came_later_keeps_the_default_of_its_first_attempt(site):
    def refusing(n, currency="EUR"):
        raise NotApplied("closed", retry=False)

    site.enqueue(deploy(site, lambda n: None).s(1))
    deploy(site, refusing)
    [failed] = drain()
    bill = deploy(site, lambda n, currency="USD": currency)
    site.operations.retry(failed)
    assert [each.result for each in drain()] == ["EUR"]
    assert refuses(site, bill.s(1, "USD"))


def test_an_ignored_parameter_takes_the_workers_default(site):
    site.enqueue(deploy(site, lambda n, host="web": None, ignore_args=["host"]).s(1))
    deploy(site, lambda n, host="worker": host, ignore_args=["host"])
    assert [each.result for each in drain()] == ["worker"]


class Before(pydantic.BaseModel):
    currency: str = "EUR"


class After(pydantic.BaseModel):
    currency: str = "USD"


def test_a_models_field_is_compared_by_the_default_that_ran(site):
    def before(n, order: Before): ...
    def after(n, order: After):
        return order.currency

    site.enqueue(deploy(site, before, pydantic=True).s(1, {}))
    bill = deploy(site, after, pydantic=True)
    drain()
    assert site.enqueue(bill.s(1, {"currency": "USD"})).result == "USD"
    assert refuses(site, bill.s(1, {"currency": "EUR"}))


def test_a_secret_default_is_not_stored_and_is_compared_by_the_one_that_ran(site):
    site.enqueue(deploy(site, lambda n, token="first": None).s(1))
    assert "first" not in stored_digests(site)
    bill = deploy(site, lambda n, token="second": len(token))
    drain()
    assert site.enqueue(bill.s(1, "second")).result == len("second")
    assert refuses(site, bill.s(1, "first"))


def test_neither_value_stands_for_attempts_that_may_have_applied_both(site):
    def timing_out(n, token="first"):
        raise TimeoutError

    site.enqueue(deploy(site, timing_out, effect="idempotent").s(1))
    [unknown] = drain()
    bill = deploy(site, lambda n, token="second": "done", effect="idempotent")
    site.operations.resolve(unknown, "run_again", by="on-call")
    drain()
    assert bill(1) == "done"
    assert all(refuses(site, bill.s(1, token)) for token in ("first", "second"))


def test_a_call_whose_key_needs_a_default_that_was_not_kept_waits_for_a_worker_with_it(site):
    key = "bill:{n}:{token}"
    site.enqueue(deploy(site, lambda n, token="first": None, key=key).s(1))
    deploy(site, lambda n, token="second": None, key=key)
    drain(seconds=1)
    assert site.operations.get("bill:1:first").attempt == 0
    deploy(site, lambda n, token="first": token, key=key)
    assert [each.result for each in drain()] == ["first"]


def test_forget_erases_the_defaults_that_a_call_kept(site):
    bill = deploy(site, lambda n, office="Lisbon": None)
    bill(1)
    assert "Lisbon" in stored_digests(site)
    site.operations.forget("bill:1")
    assert "Lisbon" not in stored_digests(site)
    assert not site.enqueue(bill.s(1, "Lisbon")).created


def stored_digests(site):
    with psycopg.connect(site.place.database_url) as connection:
        query = f"SELECT digests FROM {site.place.schema}.operations"
        return connection.execute(query).fetchone()[0]
