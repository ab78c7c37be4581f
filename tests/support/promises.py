"""A short tour of the promises, for trying them on each kind of infrastructure."""

import secrets

from sqlalchemy.orm import Session

from support.waiting import eventually

APP = "apps.orders"


def check_promises(sandbox, orders, leases=None):
    """Needs a worker with two slots. `leases` is a client of the Redis that should hold them."""
    once, ledger, order = orders.once, orders.ledger, secrets.randbelow(2**30)
    sandbox.sql("CREATE TABLE IF NOT EXISTS credits (id integer)")
    with ledger.hold(f"charging:{order}") as gate:
        with Session(once._runtime.database.engine) as session, session.begin():
            once.enqueue(orders.charge.s(order, 500), session=session)
        gate.wait_for_arrival()
        assert (leases or sandbox.redis).keys(f"*lease:charge:{order}")
        once.publish(orders.charge.s(order, 500))
        parked = "SELECT 1 FROM {schema}.outbox WHERE state = 'parked'"
        eventually(lambda: sandbox.sql(parked), "the duplicate to park")
    # More than a driver needs to start preparing its statements.
    batch = once.enqueue_many([orders.credit.s(order + n) for n in range(12)])
    retried = once.enqueue(orders.flaky.s(order))
    for key in (f"charge:{order}", retried.key, *(credit.key for credit in batch)):
        assert once.operations.wait(key, timeout=60).state == "succeeded"
    eventually(lambda: not sandbox.sql("SELECT 1 FROM {schema}.outbox"), "an empty outbox")
    assert (ledger.count(f"charge:{order}"), ledger.count(retried.key)) == (1, 1)
    written = "SELECT id FROM credits WHERE id - %s BETWEEN 0 AND 11 ORDER BY id"
    assert sandbox.sql(written, [order]) == [(order + n,) for n in range(12)]
    assert "operation.replayed" in [e.type for e in once.events.list(key=f"charge:{order}")]


def check_lost_message_is_sent_again(sandbox, orders, lose):
    """Needs a worker that does not consume the queue "idle". `lose` destroys what is in it."""
    order = secrets.randbelow(2**30)
    key = orders.once.enqueue(orders.charge.s(order).set(queue="idle")).key
    sent = "SELECT 1 FROM {schema}.outbox WHERE key = %s AND state = 'sent' AND resends = %s"
    eventually(lambda: sandbox.sql(sent, [key, 0]), "the message to be sent")
    lose()
    eventually(lambda: sandbox.sql(sent, [key, 1]), "the message to be sent again")
    return key
