"""The Django shop, with Stripe's own client, a real SMTP server and a real worker."""

import json
import os

import pytest
from psycopg.conninfo import conninfo_to_dict

from onceproof.config.local.ports import LOOPBACK
from support.providers import Mailbox, Stripe, serving
from support.waiting import eventually

# Each buyer's card. The stand-ins act on these names.
CARDS = {
    "plain": "pm_card_visa",
    "retried": "pm_lost_reply",
    "declined": "pm_declined",
    "throttled": "pm_throttled",
    "slow": "pm_processing_succeeded",
    "bounced": "pm_processing_requires_payment_method",
    "declined-unheard": "pm_declined_unheard",
    "no-answer": "pm_card_2",
    "no-goodbye": "pm_card_3",
    "busy": "pm_card_4",
}
PLACE_ORDERS = """
import json, sys
import django
from django.core.management import call_command
from django.test import Client
import shop

django.setup()
call_command("migrate", run_syncdb=True, verbosity=0)
client = Client(SERVER_NAME="localhost")
orders = {
    buyer: {
        "email": f"{buyer}@example.com",
        "cents": 1200,
        "customer": f"owner_of_{card}",
        "payment_method": card,
    }
    for buyer, card in json.load(sys.stdin).items()
}
print(json.dumps({b: client.post("/orders", order).json()["order"] for b, order in orders.items()}))
"""
OTHER_STYLES = """
import psycopg, pytest
from django.db import connection, transaction
from django.test import TestCase
from onceproof import SetupError
from onceproof.testing import assert_crash_safe, drain, isolated
from shop.celery import once
from shop.models import Order

@once.task(key="place:{cents}", effect="transactional")
def place(cents):
    Order.objects.create(cents=cents)

class TestWithoutPytest(TestCase):
    def setUp(self):
        self.enterContext(isolated())

    def test_crashes(self):
        assert_crash_safe(place.s, Order.objects.count)

    def test_a_wait_is_skipped(self):
        with transaction.atomic():
            once.enqueue(place.s(1).set(countdown=3600))
            self.assertRaisesRegex(SetupError, "atomic", drain)
        assert [operation.state for operation in drain()] == ["succeeded"]

@pytest.mark.django_db(transaction=True)
def test_real_commits(onceproof_isolation):
    assert_crash_safe(place.s, Order.objects.count)
    with psycopg.connect(onceproof_isolation.database_url) as other:
        assert other.execute("SELECT count(*) FROM shop_order").fetchone()[0] > 0

def test_no_schema_is_left(transactional_db):
    with connection.cursor() as cursor:
        cursor.execute("SELECT nspname FROM pg_namespace WHERE nspname ~ '^onceproof_test'")
        assert cursor.fetchall() == []
"""


@pytest.fixture(scope="module")
def stripe():
    with serving(Stripe()) as stripe:
        yield stripe


@pytest.fixture(scope="module")
def mailbox():
    with Mailbox() as mailbox:
        yield mailbox


@pytest.fixture(scope="module")
def shop(copy_example, stripe, mailbox):
    sandbox = copy_example("django_shop")
    database = conninfo_to_dict(sandbox.database_url)
    sandbox.env |= {name: None for name in os.environ if name.lower().endswith("_proxy")}
    sandbox.env |= {
        f"PG{name.upper()}": database[name] for name in ("host", "port", "user", "password")
    }
    sandbox.env |= {
        "ONCEPROOF_DATABASE_URL": None,
        "CELERY_RESULT_BACKEND": None,
        "PGDATABASE": database["dbname"],
        "DJANGO_SECRET_KEY": "for the tests",
        "STRIPE_API_URL": stripe.url,
        "STRIPE_API_KEY": "sk_test_local",
        "EMAIL_HOST": LOOPBACK,
        "EMAIL_PORT": mailbox.port,
    }
    return sandbox


@pytest.fixture(scope="module")
def outcome(shop):
    """Places every order, and gives a way to wait for the end of one of its operations."""
    placed = shop.run("python", "-c", PLACE_ORDERS, input=json.dumps(CARDS))
    assert placed.returncode == 0, placed.stderr
    orders = json.loads(placed.stdout)
    shop.worker("shop", pool="prefork", concurrency=2)
    query = """
        SELECT state, attempt FROM {schema}.operations
        WHERE key = %s AND state NOT IN ('pending', 'running')
    """

    def outcome(name, buyer):
        key = f"{name}:{orders[buyer]}"
        return eventually(lambda: shop.sql(query, [key]), f"{key} to end")[0]

    return outcome


def payment_of(shop, buyer):
    return shop.sql("SELECT payment FROM shop_order WHERE email = %s", [f"{buyer}@example.com"])[0][
        0
    ]


@pytest.mark.parametrize(
    ("buyer", "requests"), [("plain", 1), ("retried", 2), ("throttled", 2), ("slow", 2)]
)
def test_an_order_is_charged_recorded_and_mailed_once(
    shop, outcome, stripe, mailbox, buyer, requests
):
    assert outcome("receipt", buyer) == ("succeeded", 1)
    [payment] = stripe.charged(CARDS[buyer])
    assert (payment["amount"], payment["id"]) == ("1200", payment_of(shop, buyer))
    assert (stripe.requests[CARDS[buyer]], mailbox.accepted[buyer]) == (requests, 1)


@pytest.mark.parametrize(
    ("buyer", "attempts"), [("declined", 1), ("declined-unheard", 2), ("bounced", 2)]
)
def test_a_declined_card_ends_failed_and_unpaid(shop, outcome, stripe, buyer, attempts):
    assert outcome("charge", buyer) == ("failed", attempts)
    assert (stripe.requests[CARDS[buyer]], payment_of(shop, buyer)) == (attempts, "")


@pytest.mark.parametrize(
    ("buyer", "ending"),
    [
        ("no-answer", ("outcome_unknown", 1)),
        ("no-goodbye", ("succeeded", 1)),
        ("busy", ("succeeded", 2)),
    ],
)
def test_a_mail_is_sent_again_only_if_the_server_refused_it(outcome, mailbox, buyer, ending):
    assert (outcome("receipt", buyer), mailbox.accepted[buyer]) == (ending, 1)


def test_the_shops_own_tests_pass_under_pytest_django_in_the_test_database(shop, outcome):
    orders = shop.sql("SELECT count(*) FROM shop_order")
    (shop.folder / "test_other_styles.py").write_text(OTHER_STYLES)
    done = shop.run("pytest", "-q", "-p", "no:hypothesispytest")
    assert "6 passed" in done.stdout, done.stdout + done.stderr
    assert shop.sql("SELECT count(*) FROM shop_order") == orders
