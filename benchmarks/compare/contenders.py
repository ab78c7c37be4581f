"""Who is measured, and with which settings."""

from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    label: str
    module: str
    workers: int
    settings: dict = field(default_factory=dict)
    backlog: int = 1  # a multiple of --jobs
    source: Path | None = None  # a folder with another version of Onceproof

    def but(self, label=None, workers=None, backlog=None, **settings):
        return replace(
            self,
            label=label or self.label,
            workers=workers or self.workers,
            backlog=backlog or self.backlog,
            settings={**self.settings, **settings},
        )

    @property
    def setting(self):
        chosen = (f"{name}={value}" for name, value in self.settings.items())
        return ", ".join([f"{self.workers} workers", *chosen])


# `./dev bench settings` tries the candidates below. None has been reliably faster than these.
BARE = Contender("Bare Celery", "bare", 2)
ONCEPROOF = Contender("Onceproof", "guarded", 4)
PGQUEUER = Contender("PgQueuer", "with_pgqueuer", 2, {"batch": 50})
PROCRASTINATE = Contender("Procrastinate", "with_procrastinate", 2, {"slots": 4})
DBOS = Contender("DBOS", "with_dbos", 2, {"slots": 64})

DBOS_STEP = DBOS.but("DBOS, effect in a step", 4, slots=32, step=True)
RECONCILING = ONCEPROOF.but("Onceproof, with reconcile", reconcile=True)
WITH_RESULTS = ONCEPROOF.but("Onceproof, results stored", results=True)
IDEMPOTENT = ONCEPROOF.but("Onceproof, idempotent", 3, options={"effect": "idempotent"})
BATCHED = IDEMPOTENT.but(options={"effect": "idempotent", "batch": 50})
IN_PACKS = ONCEPROOF.but("Onceproof, quick jobs in packs", backlog=40, pause=0.004)
DELAYED = ONCEPROOF.but("Onceproof, .delay()", delay=True)
# Pairs of ours and bare Celery, each with one worker.
SENDERS = [
    tuple(one.but(f"{one.label}, {label}", 1, **settings) for one in (DELAYED, BARE))
    for label, settings in (
        ("no backend", {"backend": False}),
        ("results stored", {"results": True}),
    )
]
ON_DEFAULTS = ONCEPROOF.but(workers=1, defaults=True)
BOTH_ON_DEFAULTS = [
    one.but(f"{one.label}, default settings", 1, defaults=True) for one in (ONCEPROOF, BARE)
]
UNDER_KEYS = [
    ONCEPROOF.but(f"Onceproof, concurrency keys: {count}", concurrency_keys=count)
    for count in (1, 100)
]
GROUPS = [ONCEPROOF.but(label, 2) for label in ("large group", "group of 100")]

WORKFLOWS = Contender("Onceproof", "workflows", 4)
STEPS = 5
FIVE_STEPS = WORKFLOWS.but(steps=STEPS)
# All of these are measured, and the fastest counts.
DBOS_FIVE_STEPS = [
    DBOS.but(f"DBOS, {workers} workers of {slots}", workers, slots=slots, steps=STEPS)
    for workers, slots in ((2, 16), (2, 64), (4, 32))
]

FLOW = Contender("Onceproof", "flow", 2, {"defaults": True})

CANDIDATES = [
    *(BARE.but(workers=workers) for workers in (2, 3, 4, 6)),
    *(ONCEPROOF.but(workers=workers) for workers in (2, 3, 4, 6)),
    *(ONCEPROOF.but(workers=2, pool="threads", slots=slots) for slots in (4, 8)),
    ONCEPROOF.but(workers=1, pool="prefork", slots=4),
    *(IDEMPOTENT.but(workers=workers) for workers in (2, 3, 4)),
    *(PGQUEUER.but(workers=w, batch=n) for w in (2, 3) for n in (10, 50, 200)),
    *(
        PROCRASTINATE.but(workers=w, slots=s)
        for w, s in ((2, 2), (2, 4), (2, 8), (2, 16), (3, 4), (4, 2), (4, 8), (6, 2))
    ),
    *(DBOS.but(workers=w, slots=s) for w, s in ((2, 16), (2, 64), (2, 256), (3, 64), (4, 32))),
    *(DBOS_STEP.but(workers=w, slots=s) for w, s in ((2, 16), (2, 64), (2, 256), (4, 32))),
]
