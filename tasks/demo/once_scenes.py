"""The first promise: a killed worker repeats no charge."""

import time

from ...jobs.errors import OutcomeUnknown
from . import shop
from .narrator import Narrator
from .stage import LEASE_TTL, PATIENCE, Stage

PLAIN, KEYED, LOOKED_UP, BLIND = ORDERS = (101, 102, 103, 104)


def play(stage: Stage, narrator: Narrator) -> None:
    narrator.scene("A worker is killed with four charges in flight")
    plain = shop.plain_charge.delay(PLAIN)
    shop.charge_with_key.delay(KEYED)
    shop.charge_with_lookup.delay(LOOKED_UP)
    shop.charge_blind.delay(BLIND)
    worker = stage.start_worker()
    stage.wait_until(lambda: all(map(stage.payments.charges_for, ORDERS)))
    narrator.say(
        f"The payment service has taken {len(stage.payments.charges)} charges and has answered "
        f"none. The worker (pid {worker.pid}) gets SIGKILL. Another starts, and the broker hands "
        "it every message again."
    )
    stage.kill_worker()
    killed_at = time.monotonic()
    stage.payments.answering.set()
    _redeliver_now()
    stage.start_worker()

    narrator.scene("Plain Celery, with acks_late, charges the customer twice")
    stage.wait_until(plain.ready)
    narrator.expect(f"charges for order {PLAIN}", len(stage.payments.charges_for(PLAIN)), 2)

    _show_recovery(stage, narrator, killed_at)
    _show_duplicate(stage, narrator)
    _show_unknown(stage, narrator)


def _redeliver_now() -> None:
    """What Celery does by itself, once its visibility timeout of an hour has passed."""
    # The killed worker may hold the usual mutex.
    options = {"visibility_timeout": 0, "unacked_mutex_key": "tour_mutex"}
    with shop.app.connection_for_write(transport_options=options) as connection:
        connection.default_channel.qos.restore_visible()


def _show_recovery(stage: Stage, narrator: Narrator, killed_at: float) -> None:
    narrator.scene("The same kill under Onceproof charges once")
    for order, how in (
        (KEYED, 'effect="idempotent": it runs again with the same key, which the service knows.'),
        (LOOKED_UP, "reconcile=look_up: no key is needed. It asks the service what happened."),
    ):
        narrator.say(how)
        operation = shop.once.operations.wait(f"charge:{order}", timeout=PATIENCE)
        narrator.expect(operation.key, operation.state, "succeeded")
        narrator.expect(f"charges for order {order}", len(stage.payments.charges_for(order)), 1)
    seconds = time.monotonic() - killed_at
    narrator.say(f"Both had ended {seconds:.1f} s after the kill, with lease_ttl={LEASE_TTL}.")


def _show_duplicate(stage: Stage, narrator: Narrator) -> None:
    narrator.scene("A duplicate gets the receipt")
    narrator.say(f"The job for order {KEYED} is sent again, as a new Celery task.")
    before = stage.payments.requests[KEYED]
    receipt = shop.charge_with_key.delay(KEYED).get(timeout=PATIENCE)
    narrator.expect("its result", receipt, stage.payments.charges_for(KEYED)[0])
    narrator.expect("new requests to the service", stage.payments.requests[KEYED] - before, 0)


def _show_unknown(stage: Stage, narrator: Narrator) -> None:
    narrator.scene("When nobody can know, nothing guesses")
    narrator.say(f"Order {BLIND} had no idempotency key and no reconcile.")
    operation = shop.once.operations.wait(f"charge:{BLIND}", timeout=PATIENCE)
    narrator.expect(operation.key, operation.state, "outcome_unknown")
    refusal = shop.charge_blind.delay(BLIND).get(timeout=PATIENCE, propagate=False)
    narrator.expect("sending it again raises", type(refusal).__name__, OutcomeUnknown.__name__)

    narrator.say("On-call finds the charge on the service's statement, and settles it:")
    narrator.quote([f"celery -A shop onceproof ops resolve {operation.key} applied"])
    receipt = stage.payments.charges_for(BLIND)[0]
    shop.once.operations.resolve(operation, "applied", by="on-call", result=receipt)
    answer = shop.charge_blind.delay(BLIND).get(timeout=PATIENCE)
    narrator.expect("sending it again returns", answer, receipt)
    narrator.expect(f"charges for order {BLIND}", len(stage.payments.charges_for(BLIND)), 1)
