"""Drives `apps.fragile`, and judges each call by what its caller and the outside world saw."""

from dataclasses import dataclass
from typing import Any

import celery
import pytest

from onceproof import OperationFailed, OutcomeUnknown
from support.sending import straight
from support.waiting import PATIENCE, eventually

APP = "apps.fragile"
POOLS = ("prefork", "threads", "solo", "gevent")


class Scene:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        sandbox.env["ONCEPROOF_LEASE_TTL"] = "2"
        self.tasks = sandbox.load(APP)
        self.app, self.once, self.ledger = self.tasks.app, self.tasks.once, sandbox.ledger
        sandbox.sql("CREATE TABLE credits (key text, attempt integer)")

    def worker(self, pool="solo", concurrency=1, **options):
        return self.sandbox.worker(APP, pool=pool, concurrency=concurrency, **options)

    def signature(self, task, key, **options):
        """With a follower and an errback, which write to the ledger."""
        return self.app.signature(
            task,
            (key,),
            link=self.tasks.follow.s(key),
            link_error=self.tasks.on_error.s(key),
            **options,
        )

    def enqueue(self, task, key, **options):
        operation = self.once.enqueue(self.signature(task, key, **options), key=key)
        return Call(self, key, operation.task_id)

    def enqueue_batch(self, task, keys, queue="celery"):
        signatures = [self.app.signature(task, (key,), queue=queue) for key in keys]
        operations = self.once.enqueue_many(signatures)
        return [Call(self, each.key, each.task_id, is_followed=False) for each in operations]

    def delay(self, task, key, **options):
        task_id = options.pop("task_id", None) or celery.uuid()
        self.signature(task, key, task_id=task_id, **options).apply_async()
        return Call(self, key, task_id)

    def direct(self, task, key, **options):
        """Straight to the broker, so that a worker records it."""
        task_id = options.pop("task_id", None) or celery.uuid()
        straight(self.signature(task, key, task_id=task_id, **options))
        return Call(self, key, task_id)

    def hold(self, point, key):
        """Holds the first attempt that comes, and lets later ones pass."""
        return self.ledger.hold(f"{point} {key}", first=1)

    def effects(self, key):
        """The attempts that reached the provider, or whose row was committed."""
        rows = self.sandbox.sql("SELECT attempt FROM credits WHERE key = %s", [key])
        return sorted([n for (n,) in rows] + [e["attempt"] for e in self.ledger.entries(key)])

    def events(self, key):
        return [event.type.removeprefix("operation.") for event in self.once.events.list(key=key)]

    def lease_name(self, key):
        return f"onceproof:{self.sandbox.schema}:{self.once._runtime.generation()}:lease:{key}"

    def wait_for_searches(self, count):
        """Until the relays have looked for lost messages this often: three times a lease_ttl."""
        seen = set()

        def searched():
            seen.update(self.sandbox.sql("SELECT * FROM {schema}.turns WHERE chore = 'relay'"))
            return len(seen) > count

        eventually(searched, f"{count} searches")


@dataclass
class Call:
    scene: Scene
    key: str
    task_id: str
    is_followed: bool = True

    @property
    def operation(self):
        return self.scene.once.operations.get(self.key)

    @property
    def effects(self):
        return self.scene.effects(self.key)

    @property
    def followers(self):
        return self.scene.ledger.count(f"followed {self.key}")

    @property
    def message(self):
        """Its state in the outbox, or None once it is owed nothing."""
        query = "SELECT state FROM {schema}.outbox WHERE task_id = %s"
        return next((state for (state,) in self.scene.sandbox.sql(query, [self.task_id])), None)

    @property
    def celery_state(self):
        return self._stored()["status"]

    def _stored(self) -> dict[str, Any]:
        return self.scene.app.backend.get_task_meta(self.task_id, cache=False)

    def get(self):
        return self.scene.app.AsyncResult(self.task_id).get(timeout=PATIENCE)

    def wait_for_state(self, state):
        eventually(lambda: (seen := self.operation) and seen.state == state, f"{self.key} {state}")

    def wait_for_message(self, *states):
        eventually(lambda: self.message in states, f"the message of {self.key} to be {states}")

    def ends(self, state, effects):
        """The operation, the caller, what follows it and the outside world all agree."""
        __tracebackhide__ = True
        if state == "succeeded":
            assert self.get() == f"receipt for {self.key}"
            heard = f"followed {self.key}"
        else:
            with pytest.raises(OutcomeUnknown if state == "outcome_unknown" else OperationFailed):
                self.get()
            heard = f"errback {self.key}"
        if self.is_followed:
            self.scene.ledger.wait_for(heard)
        self.wait_for_message(None, "kept")
        found = self.operation.state, self.effects
        assert found == (state, effects), (self.key, found, self.scene.events(self.key))
        assert state == "succeeded" or not self.followers
        assert len({e["provider_key"] for e in self.scene.ledger.entries(self.key)}) <= 1
