"""The kinds of job and of todo in a storm."""

from typing import NamedTuple

from storm.workflows import Step

COROUTINES = "coroutines"  # the queue of async jobs, which gevent cannot run


class Kind(NamedTuple):
    effect: str
    share: int  # of the storm's jobs
    reconciles: bool = False
    batch: int | None = None
    concurrency_limit: int | None = None
    steps: tuple[Step, ...] = ()
    waits: bool = False
    is_async: bool = False
    rate: int | None = None  # starts in a second
    is_ordered: bool = False
    breaker: int | None = None
    ignores_result: bool = False


def _named_for(*effects):
    return tuple(Step(effect, effect) for effect in effects)


_CHECKOUT = (
    Step("reserve", "transactional", has_undo=True),
    Step("charge", "idempotent", has_undo=True, retries=True),
    Step("mail", "at_most_once"),
)
_BOOKING = (
    Step("hotel", "idempotent", has_undo=True, retries=True),
    Step("flight", "at_most_once", has_undo=True),
    Step("bill", "idempotent"),
)


KINDS = {
    "mail": Kind("at_most_once", 13),
    "wire": Kind("at_most_once", 13, reconciles=True),
    "charge": Kind("idempotent", 8),
    "payout": Kind("idempotent", 4, reconciles=True),
    "credit": Kind("transactional", 10),
    "bulk_charge": Kind("idempotent", 15, batch=10),
    "bulk_upsert": Kind("idempotent", 20, batch=10, ignores_result=True),
    "bulk_credit": Kind("transactional", 15, batch=10),
    "bulk_mail": Kind("at_most_once", 15, batch=10),
    "sync": Kind("at_most_once", 3, reconciles=True, concurrency_limit=1),
    "upload": Kind("idempotent", 3, concurrency_limit=2),
    "ship": Kind("steps", 3, steps=_named_for("idempotent", "at_most_once")),
    "order": Kind(
        "steps", 3, reconciles=True, steps=_named_for("at_most_once", "transactional", "idempotent")
    ),
    "checkout": Kind("steps", 4, steps=_CHECKOUT, waits=True),
    "booking": Kind("steps", 4, steps=_BOOKING, waits=True, is_async=True),
    # A deploy changes the signatures of these.
    "new_parameter": Kind("at_most_once", 1, reconciles=True),
    "changed_default": Kind("idempotent", 1),
    "renamed_parameter": Kind("at_most_once", 1),
    # These have no share: they come in bursts, so that their limits are reached.
    "text": Kind("at_most_once", 0, rate=3),
    "hook": Kind("idempotent", 0, concurrency_limit=1, is_ordered=True),
    "fetch": Kind("idempotent", 0, breaker=2),
}
DEBOUNCED = "index"
PAUSED = ("wire", "bulk_charge", "bulk_upsert", "upload", "order", "text", "hook", DEBOUNCED)

# For each pipeline, the effect of its two workers.
PIPELINES = {"export": "at_most_once", "rebuild": "idempotent", "planned": "idempotent"}
PIPELINE_WORKERS = ("left", "right")
