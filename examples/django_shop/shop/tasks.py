"""Charge, record, mail: three effects, each declared for what it is."""

import smtplib
from email.message import EmailMessage

import stripe
from django.conf import settings

from onceproof import Declined, NotApplied, Throttled, current_operation

from .celery import once
from .models import Order


class Unsettled(Exception):
    """Stripe has the payment, and cannot say yet whether it will succeed."""


# Stripe drops a repeat of the same key, so a lost reply is simply retried.
@once.task(
    key="charge:{order_id}",
    effect="idempotent",
    rate="25/s",
    rate_key="stripe",
    autoretry_for=(stripe.APIConnectionError, stripe.APIError, stripe.RateLimitError, Unsettled),
    retry_backoff=True,
    max_retries=10,
)
def charge(order_id):
    order = Order.objects.get(id=order_id)
    client = stripe.StripeClient(
        settings.STRIPE_API_KEY,
        base_addresses={"api": settings.STRIPE_API_URL},
        max_network_retries=0,  # a retry waits in Postgres, not in a worker
    )
    try:
        payment = client.v1.payment_intents.create(
            {
                "amount": order.cents,
                "currency": "eur",
                "customer": order.customer,  # a saved card is refused without its owner
                "payment_method": order.payment_method,
                "confirm": True,
                "off_session": True,
                "error_on_requires_action": True,  # nobody is there to authenticate
            },
            {"idempotency_key": current_operation().idempotency_key},
        )
    except stripe.CardError as declined:
        raise Declined(declined.user_message) from declined
    except stripe.RateLimitError as limited:
        raise Throttled(limited.headers.get("Retry-After")) from limited
    # A reply without an error is not yet money. A repeat gets the first reply, so ask afresh.
    if payment.status != "succeeded":
        payment = client.v1.payment_intents.retrieve(payment.id)
    if payment.status in ("requires_payment_method", "canceled"):
        raise Declined(f"{payment.id} has the status {payment.status}")
    if payment.status != "succeeded":
        raise Unsettled(f"{payment.id} has the status {payment.status}")
    return payment.id


# The update, the next operation and this one's receipt are one commit.
@once.task(key="paid:{order_id}", effect="transactional")
def mark_paid(payment_id, order_id):
    Order.objects.filter(id=order_id).update(payment=payment_id)
    once.enqueue(send_receipt.s(order_id))


# SMTP has no key. If the server hangs up before it answers, the mail may be on its way: the
# operation is then `outcome_unknown`, and is not sent again until someone has found out.
@once.task(
    key="receipt:{order_id}",
    not_applied_on=(
        smtplib.SMTPSenderRefused,
        smtplib.SMTPRecipientsRefused,
        smtplib.SMTPDataError,
    ),
    retry_backoff=True,
    max_retries=10,
)
def send_receipt(order_id):
    order = Order.objects.get(id=order_id)
    message = EmailMessage()
    message["From"], message["To"] = "shop@example.com", order.email
    message["Subject"] = f"Your receipt for order {order.id}"
    message.set_content(f"You paid {order.cents / 100:.2f} EUR.")
    try:
        server = smtplib.SMTP(settings.EMAIL_HOST, settings.EMAIL_PORT, timeout=20)
    except OSError as unreachable:
        raise NotApplied(unreachable) from unreachable
    with server:
        server.send_message(message)
