"""The task of Getting started, for the page to send."""

from shop import once, payments

from onceproof import current_operation


@once.task(key="charge:{order_id}", effect="idempotent", autoretry_for=(TimeoutError,))
def charge(order_id, cents):
    return payments.charge(cents, idempotency_key=current_operation().idempotency_key)
