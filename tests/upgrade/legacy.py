"""Has a release store something of every kind, in every state, and then kills its worker."""

import base64
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from support import repositories
from support.waiting import eventually
from upgrade.calls import SPELLINGS, call, enqueue_by_sql, spelled
from upgrade.releases import LEASE_TTL

# Only the current workers consume this queue, so what is sent there waits for the upgrade.
LATER = "later"
ERRORS = (
    *("InvalidCall", "InvalidKey", "KeyConflict", "NotApplied", "NotFound", "OnceproofError"),
    *("OperationFailed", "OutcomeUnknown", "SetupError", "StaleDecision", "Unavailable"),
)


@dataclass(frozen=True)
class Case:
    """An operation: the state that the release leaves it in, and what must become of it."""

    task: str
    stored: str | None
    ends: str = "succeeded"
    requests: int = 1  # how often it reaches the provider, over both releases
    script: tuple = ()

    def call(self, name):
        if self.task in SPELLINGS:
            return spelled(self.task, name)
        if self.task == "sync":
            return call("sync", name, "acme")
        return call(self.task, name, *([list(self.script)] if self.script else []))


UNKNOWN = "outcome_unknown"

# The release's worker takes these as far as it can.
WORKED_ON = {
    "succeeded": Case("mail", "succeeded"),
    "succeeded-idempotent": Case("pay", "succeeded"),
    "succeeded-transactional": Case("credit", "succeeded"),
    "succeeded-steps": Case("ship", "succeeded"),
    **{f"key-from-{kind}": Case(kind, "succeeded") for kind in SPELLINGS},
    "failed": Case("mail", "failed", "failed", 0, ("refused",)),
    "unknown": Case("mail", UNKNOWN, UNKNOWN, 1, ("timeout",)),
    "in-review": Case("refund", "awaiting_review", "awaiting_review", 0),
    "review-expired": Case("offer", "expired", "expired", 0),
    "between-retries": Case("mail", "pending", script=(f"closed -> {LATER}",)),
    "in-doubt": Case("pay", "pending", requests=2, script=(f"timeout -> {LATER}",)),
    "between-steps": Case("ship", "pending", requests=2, script=(f"timeout -> {LATER}",)),
}
# `reconcile` is asked less and less often, so these come last.
BEING_RECONCILED = {
    "unknown-but-applied": Case("wire", UNKNOWN, script=("timeout",)),
    "unknown-and-not-applied": Case("wire", UNKNOWN, script=("lost",)),
}
# Each has just reached the provider when the worker is killed.
KILLED = {
    "killed": Case("mail", "running", UNKNOWN),
    "killed-idempotent": Case("pay", "running", requests=2),
    "killed-transactional": Case("credit", "running", requests=2),
    "killed-with-reconcile": Case("wire", "running"),
    "killed-in-a-step": Case("ship", "running", requests=2),
    "killed-in-its-turn": Case("sync", "running", requests=2),
}
BACKLOG = {f"backlog-{n}": Case("sync", "pending") for n in range(3)}
BATCH_IN_BROKER = {f"batch-in-broker-{n}": Case("index", "pending") for n in range(3)}
KILLED_BATCH = {
    "killed-batch-0": Case("index", "running", requests=2),
    "killed-batch-1": Case("index", "running"),
}
# `Legacy` makes each of these in a way of its own.
OTHERS = {
    "cancelled": Case("mail", "cancelled", "cancelled", 0),
    "cancelled-unheard": Case("mail", "cancelled", "cancelled", 0),
    "expired": Case("mail", "expired", "expired", 0),
    "denied": Case("refund", "denied", "denied", 0),
    "retried-by-a-person": Case(
        "pay", "pending", requests=2, script=("refused", f"timeout -> {LATER}")
    ),
    "due": Case("mail", "pending"),
    "due-soon": Case("mail", "pending"),
    "due-tomorrow": Case("mail", "pending", "pending", 0),
    "from-sql": Case("pay", "pending"),
    "from-sql-succeeded": Case("mail", "succeeded"),
    "enqueued-in-broker": Case("mail", "pending"),
    "delayed-in-broker": Case("mail", None),
}
CASES = WORKED_ON | BEING_RECONCILED | KILLED | BACKLOG | BATCH_IN_BROKER | KILLED_BATCH | OTHERS

# These wait for a person, and one test decides each.
UNDECIDED = {
    "to-approve": Case("refund", "awaiting_review"),
    "to-resolve": Case("mail", UNKNOWN, script=("timeout",)),
    "to-run-again": Case("pay", UNKNOWN, requests=2, script=("timeout",)),
    "to-retry": Case("mail", "failed", script=("refused",)),
}

# A todo's key, its pipeline, and the state that the release leaves it in.
TODOS = {
    "done": ("export", "done"),
    "failed": ("export", "failed"),
    "killed": ("export", "running"),
    "in-review": ("planned-export", "awaiting_review"),
    "denied": ("planned-export", "denied"),
    "cancelled": ("planned-export", "cancelled"),
    "expired": ("hurried-export", "expired"),
    "fix-done": ("fix", "done"),
    "fix-in-review": ("planned-fix", "awaiting_review"),
    "not-begun": ("export", "running"),
}


def read_everything(once):
    """Takes either release's `once`."""
    todos = [once.todos.get(todo.key) for todo in once.todos.list(limit=1000)]
    return {
        "operations": {each.key: each for each in once.operations.list(limit=1000)},
        "reviews": {each.key: each for each in once.reviews.list(limit=1000)},
        "todos": {each.key: each for each in todos},
        "events": {each.cursor: each for each in once.events.list(limit=1000)},
    }


class Legacy:
    """What a release has left. `keys` and `task_ids` go by the names of the cases."""

    def __init__(self, site, release):
        self._site = site
        self.keys, self.task_ids = {}, {}
        self.repository = self._write_pipeline_file()
        self._sender = release.sender(site)
        self._once = self._sender.once
        self._once.migrate()
        # No worker runs yet, so the first relay finds the whole batch at once.
        self._gates = [site.ledger.hold(n) for n in (*KILLED, "killed-batch-0", "work on killed")]
        self._enqueue_many(KILLED_BATCH)
        self._enqueue_many(BATCH_IN_BROKER, queue=LATER)
        worker = release.worker(site, "celery", concurrency=len(self._gates) + 3).wait_ready()

        self._begin_todos()
        self._begin_operations()
        self._leave_errors()
        self._settle_todos()
        self._settle_operations()
        worker.kill()
        for gate in self._gates:
            gate.release()
        self._leave_unsent()
        self.read = read_everything(self._once)

    def _write_pipeline_file(self):
        repository = repositories.make_repository(self._site.folder / "shop")
        pipeline = (
            f"repo = {json.dumps(str(repository))}\n"
            'base = "main"\n'
            f"worker = {json.dumps(repositories.obeying('worker'))}\n"
            f"verifier = {json.dumps(repositories.PYTEST)}\n"
            'protect = ["ci/**"]\n'
            "max_runs = 2\n"
        )
        file = self._site.folder / "onceproof.toml"
        file.write_text(
            f"[pipelines.fix]\n{pipeline}\n[pipelines.planned-fix]\n{pipeline}"
            f"planner = {json.dumps(repositories.obeying('planner'))}\n"
        )
        self._site.env["ONCEPROOF_PIPELINE_FILE"] = str(file)
        return repository

    def _begin_operations(self):
        for name in (*WORKED_ON, *UNDECIDED, *KILLED, "denied", "retried-by-a-person"):
            self._enqueue(name)
        self._reaches("killed-in-its-turn", "running")
        self._enqueue_many(BACKLOG)
        self._enqueue("expired", expires=datetime.now(UTC) - timedelta(hours=1))
        self._enqueue("due-tomorrow", countdown=86_400)
        self._enqueue(
            "enqueued-in-broker", queue=LATER, link=call("follow", "after enqueued-in-broker")
        )
        self._enqueue_by_sql("from-sql-succeeded")
        self._cancel("cancelled")

    def _settle_operations(self):
        self._reaches("denied", "awaiting_review")
        self._once.reviews.deny(self.keys["denied"], 1, by="reviewer", reason="Paid by hand")
        self._reaches("retried-by-a-person", "failed")
        self._sender.retry(self.keys["retried-by-a-person"])
        self._reaches("retried-by-a-person", "pending", attempt=2)
        for name, case in (WORKED_ON | UNDECIDED).items():
            self._reaches(name, case.stored, attempt=1 if case.stored == "pending" else None)
        self._reaches("expired", "expired")
        self._reaches("from-sql-succeeded", "succeeded")
        self.tokens = self._once.reviews.tokens(self.keys["to-approve"], 1)
        for gate in self._gates:
            gate.wait_for_arrival()
        self._park_a_duplicate()
        heard = f"heard of {self.keys['cancelled']}"
        self._site.ledger.wait_for(heard)
        eventually(lambda: self._once.operations.list(state="succeeded", task="upgrade.app.hear"))
        for name in ("enqueued-in-broker", *BATCH_IN_BROKER):
            eventually(lambda name=name: self._is_in_broker(name), f"{name} to reach the broker")
        for name in BEING_RECONCILED:
            self._enqueue(name)
        for name in BEING_RECONCILED:
            self._reaches(name, UNKNOWN)

    def _park_a_duplicate(self):
        name = "killed-idempotent"
        task_id = self.task_ids["parked"] = self._sender.delay(CASES[name].call(name)).id
        # Nothing public shows it. These are the release's tables, which no later change alters.
        parked = "SELECT 1 FROM {schema}.outbox WHERE task_id = %s AND state = 'parked'"
        eventually(lambda: self._site.sql(parked, [task_id]), "the duplicate to park")

    def _leave_errors(self):
        self._reaches("succeeded", "succeeded")
        sent = {error: call("fail_with", error) for error in ERRORS}
        sent["conflict"] = call("mail", "succeeded", cents=1)
        sent["duplicate-of-cancelled"] = call("mail", "cancelled")
        self.task_ids |= {name: self._sender.delay(each).id for name, each in sent.items()}
        for name in (*sent, "failed", "unknown"):
            result = f"celery-task-meta-{self.task_ids[name]}"
            eventually(lambda result=result: b"FAILURE" in (self._site.redis.get(result) or b""))

    def _leave_unsent(self):
        self._enqueue("due")
        self.due_at = datetime.now(UTC) + timedelta(seconds=4 * LEASE_TTL)
        self._enqueue("due-soon", eta=self.due_at)
        self._enqueue_by_sql("from-sql")
        self._cancel("cancelled-unheard")
        name = "delayed-in-broker"
        self.keys[name] = f"mail:{name}"
        self.task_ids[name] = self._sender.delay(CASES[name].call(name)).id
        self._once.publish(call("unguarded", "published"))
        self._add_todo("not-begun")

    def _begin_todos(self):
        for key in TODOS.keys() - {"not-begun"}:
            self._add_todo(key)

    def _settle_todos(self):
        for key in ("denied", "cancelled"):
            self._todo_reaches(key, "awaiting_review")
        self._once.reviews.deny("denied", 1, by="reviewer", reason="Not this month")
        self._once.todos.cancel("cancelled", by="on-call")
        for key in TODOS.keys() - {"not-begun"}:
            self._todo_reaches(key, TODOS[key][1])

    def _add_todo(self, key):
        self._once.todos.add(
            f"The todo {key}",
            TODOS[key][0],
            key=key,
            params={"rows": 0 if key == "failed" else 3},
            body=repositories.script(repositories.FIX, repositories.ADD_TEST),
        )

    def _todo_reaches(self, key, state):
        eventually(lambda: self._once.todos.get(key).state == state, f"the todo {key}: {state}")

    def _enqueue(self, name, **options):
        signature = (CASES | UNDECIDED)[name].call(name).set(**options)
        self._note(name, self._once.enqueue(signature))

    def _enqueue_many(self, cases, **options):
        signatures = [case.call(name).set(**options) for name, case in cases.items()]
        for name, operation in zip(cases, self._once.enqueue_many(signatures), strict=True):
            self._note(name, operation)

    def _enqueue_by_sql(self, name):
        key = f"{CASES[name].task}:{name}"
        assert enqueue_by_sql(self._site, CASES[name].call(name), key)
        self._note(name, self._once.operations.get(key))

    def _cancel(self, name):
        self._enqueue(name, countdown=86_400)
        self._once.operations.cancel(self.keys[name], by="on-call")

    def _note(self, name, operation):
        self.keys[name], self.task_ids[name] = operation.key, operation.task_id

    def _reaches(self, name, state, attempt=None):
        def has_reached():
            operation = self._once.operations.get(self.keys[name])
            assert operation.state == state, operation
            return attempt in (None, operation.attempt)

        eventually(has_reached, f"{name} to be {state}")

    def _is_in_broker(self, name):
        messages = [json.loads(message) for message in self._site.redis.lrange(LATER, 0, -1)]
        texts = [
            f"{message['headers']} {base64.b64decode(message['body'])}" for message in messages
        ]
        return any(self.task_ids[name] in text for text in texts)
