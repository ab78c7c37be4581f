"""The application that the storm rages over."""

import os
import time
from functools import partial

from celery import Celery, chain
from sqlalchemy import text

from onceproof import (
    Applied,
    Check,
    Declined,
    NotApplied,
    Onceproof,
    OutcomeUnknown,
    Throttled,
    Work,
    current_operation,
)
from storm import deploy
from storm.chaos import pair, sabotage, witnesses, workflows
from storm.chaos.flows import FOLLOWER_EFFECTS
from storm.chaos.kinds import COROUTINES, DEBOUNCED, KINDS, PIPELINES
from storm.chaos.outside import Outside

POST = os.environ.get("STORM_POST")
SETTLE_TIME = os.environ.get("STORM_SETTLE_TIME")

app = Celery("storm")
outside = Outside(os.environ["LEDGER_FOLDER"])
witnesses.watch(app, outside.diary)
once = Onceproof(app)
pair.log_errors_slowly(outside.diary)
sabotage.commit(os.environ.get("STORM_SABOTAGE"))


def call_provider(effect, name, seconds, mishap=None):
    """Takes `seconds`, with the effect in the middle. A mishap befalls the first attempt only."""
    operation = current_operation()
    if mishap == "key_declined":  # after a request that was lost, so the outcome was in doubt
        if operation.attempt > 1:
            raise Declined(mishap)
        mishap = "request_lost"
    mishap = mishap if operation.attempt == 1 else None
    if mishap == "closed_for_long":  # enough for later jobs to pass it, even under a backlog
        raise NotApplied(mishap, countdown=3)
    if mishap == "throttled":
        raise Throttled(0.2)
    if mishap in ("closed", "declined"):
        raise NotApplied(mishap, retry=mishap == "closed")
    time.sleep(seconds / 2)
    outside.diary.checkpoint(f"{POST} before the effect")
    if effect == "transactional":
        operation.session.execute(text("INSERT INTO writes VALUES (:name)"), {"name": name})
    elif mishap != "request_lost":
        outside.apply(name, operation.idempotency_key if effect == "idempotent" else None)
    outside.diary.checkpoint(f"{POST} after the effect")
    time.sleep(seconds / 2)
    if mishap:
        outside.diary.record("hung up", key=name.partition("#")[0])
        raise TimeoutError(mishap)
    return {"receipt": name}


def look_up():
    key = current_operation().key
    if outside.was_applied(key):
        return Applied({"receipt": key})
    raise NotApplied("the provider has never heard of it")


def reconciling(kind):
    settling = {"settle_time": float(SETTLE_TIME)} if SETTLE_TIME else {}
    return {"reconcile": look_up, **settling} if kind.reconciles else {}


def do_step(effect, seconds, mishap, step):
    return call_provider(effect, step.key, seconds, mishap)


def do_job(kind, key, seconds, mishap, concurrency_key):
    outside.diary.record("started", key=key, clock=time.monotonic())
    if kind.steps:
        for _, effect, *_ in kind.steps:
            # The mishap befalls the step that is hardest to recover.
            its_mishap = mishap if effect == "at_most_once" else None
            options = {} if effect == "transactional" else reconciling(kind)
            step = partial(do_step, effect, seconds / len(kind.steps), its_mishap)
            current_operation().step(effect, step, effect=effect, **options)
        return {"receipt": key}
    if not kind.concurrency_limit:
        return call_provider(kind.effect, key, seconds, mishap)
    outside.diary.record(
        "took seat", key=key, concurrency_key=concurrency_key, limit=kind.concurrency_limit
    )
    try:
        return call_provider(kind.effect, key, seconds, mishap)
    finally:
        outside.diary.record("left seat", key=key, concurrency_key=concurrency_key)


def define_task(once, release, name, kind):
    options = {"effect": kind.effect, "batch": kind.batch, "ignore_result": kind.ignores_result}
    if not kind.steps:
        options |= reconciling(kind)
    if kind.effect != "at_most_once":
        options["autoretry_for"] = (TimeoutError,)
    if kind.concurrency_limit:
        options |= {
            "concurrency_key": "{concurrency_key}",
            "concurrency_limit": kind.concurrency_limit,
            "ordered": kind.is_ordered,
        }
    if kind.rate:
        options |= {"rate": f"{kind.rate}/s", "rate_key": "{concurrency_key}"}
    if kind.breaker:
        options["breaker"] = kind.breaker

    def job(key, seconds, mishap, concurrency_key):
        return do_job(kind, key, seconds, mishap, concurrency_key)

    body = deploy.bodies(release, job).get(name, job)
    if kind.waits:
        body = workflows.body(kind, call_provider, outside.diary)
    if kind.is_async:
        once.app.conf.task_routes = {name: {"queue": COROUTINES}}
    # With no limit on retries, a job that ends `failed` for no fault of its own has been lost.
    once.task(name=name, key="{key}", max_retries=None, default_retry_delay=0.2, **options)(body)


def define_tasks(once, release):
    for name, kind in KINDS.items():
        define_task(once, release, name, kind)


def define_followers(effect):
    """Only `hand_on` has a key, so a follower that is sent twice is applied twice."""
    options = {"effect": effect, "max_retries": None, "default_retry_delay": 0.2}

    @once.task(name=f"follow_{effect}", **options)
    def follow(given=None, *, name, after):
        if name.startswith("group"):
            given = {state: count for state, count in given.items() if count}
        missing = [each for each in after if not is_there(each)]
        outside.diary.record("followed", key=name, given=given, missing=missing)
        return call_provider(effect, name, 0.02)

    @once.task(name=f"hand_on_{effect}", key="{key}", bind=True, **options)
    def hand_on(self, key, steps):
        outside.diary.checkpoint(f"{POST} before the effect")
        return self.replace(chain([app.signature(step) for step in steps], app=app))

    def is_there(name):
        """Only a transactional follower can look at the table."""
        if outside.was_applied(name):
            return True
        if effect != "transactional":
            return name.startswith("credit:")
        query = text("SELECT 1 FROM writes WHERE name = :name")
        return bool(current_operation().session.execute(query, {"name": name}).first())


@once.task(name=DEBOUNCED, key="{subject}", effect="idempotent", debounce=0.2, max_retries=None)
def index(subject, version):
    """It outlasts the quiet time, so the next run can be due before this one has ended."""
    outside.diary.record("started", key=subject, clock=time.monotonic())
    seat = {"key": subject, "concurrency_key": subject}
    outside.diary.record("took seat", limit=1, **seat)
    try:
        outside.diary.record("served", key=subject, version=version)
        call_provider("idempotent", current_operation().key, 0.5)
    finally:
        outside.diary.record("left seat", **seat)
    return version


@once.task(name="errback", effect="transactional", max_retries=None, default_retry_delay=0.2)
def errback(request, error, traceback, name):
    is_unknown = isinstance(error, OutcomeUnknown)
    return call_provider("transactional", f"{name}/unknown" if is_unknown else name, 0.02)


def do_work(worker, assignment):
    todo = assignment.todo
    name = f"{todo.key}/{worker}"
    if todo.params["is_honest"]:
        call_provider(PIPELINES[todo.pipeline], name, 0.04)
    return Work(f"delivered {name} to the provider", data={"name": name})


def left(assignment):
    return do_work("left", assignment)


def right(assignment):
    return do_work("right", assignment)


def plan(assignment):
    return f"Deliver both halves of {assignment.todo.key}."


def verify(assignment, work):
    names = [piece.data["name"] for piece in work]
    return [Check(f"the provider has {name}", outside.was_applied(name)) for name in names]


define_tasks(once, os.environ.get("STORM_RELEASE", deploy.OLD))
for effect in FOLLOWER_EFFECTS:
    define_followers(effect)
for name, effect in PIPELINES.items():
    planner = plan if name == "planned" else None
    once.pipeline(name, workers=[left, right], verifier=verify, planner=planner, effect=effect)
