"""The kinds of job and of todo in a storm."""

from typing import NamedTuple


class Kind(NamedTuple):
    effect: str
    share: int  # of the storm's jobs
    reconciles: bool = False
    batch: int | None = None
    concurrency_limit: int | None = None
    steps: tuple[str, ...] = ()  # each is named for its effect


KINDS = {
    "mail": Kind("at_most_once", 13),
    "wire": Kind("at_most_once", 13, reconciles=True),
    "charge": Kind("idempotent", 8),
    "payout": Kind("idempotent", 4, reconciles=True),
    "credit": Kind("transactional", 10),
    "bulk_charge": Kind("idempotent", 25, batch=10),
    "bulk_credit": Kind("transactional", 15, batch=10),
    "sync": Kind("at_most_once", 3, reconciles=True, concurrency_limit=1),
    "upload": Kind("idempotent", 3, concurrency_limit=2),
    "ship": Kind("steps", 3, steps=("idempotent", "at_most_once")),
    "order": Kind(
        "steps", 3, reconciles=True, steps=("at_most_once", "transactional", "idempotent")
    ),
    # A deploy changes the signatures of these.
    "new_parameter": Kind("at_most_once", 1, reconciles=True),
    "changed_default": Kind("idempotent", 1),
    "renamed_parameter": Kind("at_most_once", 1),
}

# For each pipeline, the effect of its two workers.
PIPELINES = {"export": "at_most_once", "rebuild": "idempotent", "planned": "idempotent"}
PIPELINE_WORKERS = ("left", "right")
