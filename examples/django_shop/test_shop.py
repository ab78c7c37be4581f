"""Run with pytest and pytest-django. Stripe and the mail server are mocks here."""

from types import SimpleNamespace
from unittest import mock

import pytest
from shop.models import Order
from shop.tasks import charge

from onceproof.testing import assert_crash_safe, drain

pytestmark = pytest.mark.usefixtures("onceproof_isolation")

ORDER = {"email": "ann@example.com", "cents": 1200, "customer": "cus_1", "payment_method": "pm_1"}


@pytest.fixture
def payments():
    by_key = {}

    def create(params, options):
        payment = SimpleNamespace(id=f"pi_{len(by_key)}", status="succeeded")
        return by_key.setdefault(options["idempotency_key"], payment)

    with mock.patch("stripe.StripeClient") as client:
        client.return_value.v1.payment_intents.create = create
        yield by_key


def test_an_order_is_charged_recorded_and_mailed(client, payments):
    client.post("/orders", ORDER)
    with mock.patch("smtplib.SMTP") as smtp:
        operations = drain()
    assert [operation.state for operation in operations] == ["succeeded"] * 3
    assert Order.objects.get().payment == "pi_0"
    smtp.return_value.send_message.assert_called_once()


def test_no_crash_charges_twice(payments):
    assert_crash_safe(lambda n: charge.s(Order.objects.create(**ORDER).id), lambda: len(payments))
