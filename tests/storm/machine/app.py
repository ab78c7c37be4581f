"""A task of every kind. The world sets `provider`."""

from contextlib import suppress

from celery import Celery
from sqlalchemy import text

from onceproof import NotApplied, Onceproof, current_operation
from onceproof.jobs.execution.workflows.gate import GivenUp
from storm import deploy
from storm.machine.timing import (
    KEY_WINDOW,
    LEASE_TTL,
    QUIET,
    RATE,
    RETRY_DELAY,
    SETTLE_TIME,
    SLEEP,
    TIME_OUT,
)
from storm.workflows import TIMED_OUT, Step, undo_of

app = Celery("machine")
once = Onceproof(app, lease_ttl=LEASE_TTL)
provider = None
# For each task, the effect of the operation and of each of its steps, by the suffix of the key.
EFFECTS = {}
RECONCILED = set()
WORKFLOWS = {}  # for each task that waits and undoes, its steps
RATE_KEYS = {}  # for each task with a rate, what gives a call's rate key
ORDERED, DEBOUNCED = set(), set()


def send(*_):
    return provider.call(current_operation(), drops_repeats=False)


def charge(*_):
    return provider.call(current_operation(), drops_repeats=True)


def overwrite(*_):
    return provider.call(current_operation(), drops_repeats=True, for_ever=True)


def write(*_):
    operation = current_operation()

    def insert():
        row = {"key": operation.key, "turn": next(provider.turns)}
        operation.session.execute(text("INSERT INTO writes VALUES (:key, :turn)"), row)
        operation.session.commit()

    return provider.call(operation, drops_repeats=False, instead=insert)


def look_up():
    return provider.look_up(current_operation().key)


ASKS = {"reconcile": look_up, "settle_time": SETTLE_TIME}
RETRIES = {"max_retries": 2, "default_retry_delay": RETRY_DELAY}
APOLOGY = Step("apology", "transactional")
WAYS = {
    "at_most_once": (send, {"effect": "at_most_once"}),
    "idempotent": (charge, {"effect": "idempotent", "key_window": KEY_WINDOW}),
    "repeatable": (overwrite, {"effect": "idempotent", "key_window": None}),
    "transactional": (write, {"effect": "transactional"}),
}


def subject_of(task):
    return f"{task}:all"


def _register(name, body, options):
    key = f"{name}:{{number}}"
    if "rate" in options:
        RATE_KEYS[name] = options["rate_key"]
    if "ordered" in options:
        ORDERED.add(name)
    if "debounce" in options:
        DEBOUNCED.add(name)
        key = lambda number: subject_of(name)  # noqa: E731
    once.task(name=name, key=key, **RETRIES, **options)(body)


def plain(name, effect, **options):
    apply, promise = WAYS[effect]

    def body(number):
        return apply()

    EFFECTS[name] = {"": effect}
    if "reconcile" in options:
        RECONCILED.add(name)
    _register(name, body, {**promise, **options})


def with_steps(name, *effects, asks=False, swallows=(), **options):
    def body(number):
        step = current_operation().step
        for effect in effects:
            apply, promise = WAYS[effect]
            asking = ASKS if asks and effect != "transactional" else {}
            with suppress(*swallows):
                step(effect, apply, **promise, **asking)
        return {"receipt": current_operation().key}

    EFFECTS[name] = {"": "steps", **{f"#{effect}": effect for effect in effects}}
    if asks:
        RECONCILED.add(name)
    _register(name, body, {"effect": "steps", **options})


def take(step, asks):
    apply, promise = WAYS[step.effect]

    def undo(its_step, result):
        assert undo_of(result["receipt"]) == its_step.key
        apply()

    options = {**promise, **(ASKS if asks and step.effect != "transactional" else {})}
    if step.retries:
        options |= RETRIES
        if step.effect != "at_most_once":
            options["autoretry_for"] = (TimeoutError,)
    current_operation().step(step.name, apply, undo=undo if step.has_undo else None, **options)


def workflow(name, *steps, timeout, asks=False, apologises=False, **options):
    """It waits for a signal after its second step, and sleeps before its last."""

    def body(number):
        operation = current_operation()
        take(steps[0], asks)
        try:
            take(steps[1], asks)
        except Exception:
            if apologises:
                take(APOLOGY, asks)
            raise
        try:
            provider.heard[operation.key].add(operation.wait_for("paid", timeout))
        except TimeoutError:
            provider.heard[operation.key].add(TIMED_OUT)
            raise NotApplied("never paid", retry=False) from None
        for step in steps[2:-1]:
            take(step, asks)
        with provider.timing(operation.key):
            operation.sleep("cooling off", SLEEP)
        take(steps[-1], asks)
        return {"receipt": operation.key}

    WORKFLOWS[name] = steps
    EFFECTS[name] = {"": "steps", **{f"#{step.name}": step.effect for step in steps}}
    if asks:
        RECONCILED.add(name)
    _register(name, body, {"effect": "steps", **options})


def changed_by_a_deploy(once, release):
    for name, body in deploy.bodies(release, send).items():
        EFFECTS[name] = {"": "at_most_once"}
        RECONCILED.add(name)
        once.task(name=name, key=f"{name}:{{key}}", **RETRIES, **ASKS)(body)


def seats(name, limit):
    return {"concurrency_key": lambda number: name, "concurrency_limit": limit}


def paced(rate_key):
    return {"rate": "{}/{}s".format(*RATE), "rate_key": rate_key}


plain("mail", "at_most_once")
plain("wire", "at_most_once", **ASKS)
plain("charge", "idempotent")
plain("payout", "idempotent", **ASKS)
plain("upsert", "repeatable")
plain("credit", "transactional")
plain("bulk_charge", "idempotent", batch=3)
plain("bulk_upsert", "repeatable", batch=3)
plain("bulk_credit", "transactional", batch=3)
plain("bulk_mail", "at_most_once", batch=3)
plain("bulk_in_turn", "at_most_once", batch=3, **ASKS, **seats("one", 1))
plain("refund", "at_most_once", review=True)
plain("mail_in_turn", "at_most_once", **ASKS, **seats("one", 1))
plain("credit_in_turn", "transactional", **seats("one", 1))
plain("charge_in_pairs", "idempotent", **seats("two", 2))
plain("text", "at_most_once", **paced(lambda number: "carrier"))
plain("fetch", "idempotent", breaker=2, **paced(lambda number: "site" if number % 4 else "carrier"))
plain("hook", "at_most_once", ordered=True, **ASKS, **seats("tenant", 1))
plain("event", "idempotent", ordered=True, breaker=2, **ASKS, **seats("tenant", 1))
plain("index", "repeatable", debounce=QUIET)
plain("digest", "at_most_once", debounce=QUIET, **ASKS)
plain("index_in_turn", "repeatable", debounce=QUIET, **seats("one", 1))
with_steps("ship", "idempotent", "at_most_once")
with_steps("order", "at_most_once", "transactional", "idempotent", asks=True)
with_steps("ship_in_turn", "at_most_once", "repeatable", asks=True, **seats("one", 1))
with_steps("careless", "at_most_once", "idempotent", swallows=[GivenUp])
workflow(
    "checkout",
    Step("reserve", "transactional", has_undo=True),
    Step("charge", "idempotent", has_undo=True, retries=True),
    Step("mail", "at_most_once"),
    timeout=TIME_OUT,
)
workflow(
    "booking",
    Step("flight", "at_most_once", has_undo=True, retries=True),
    Step("hotel", "idempotent", has_undo=True),
    Step("car", "at_most_once", has_undo=True),
    Step("bill", "transactional", retries=True),
    timeout=None,
    asks=True,
    **seats("one", 1),
)
workflow(
    "listing",
    Step("draft", "repeatable", has_undo=True, retries=True),
    Step("publish", "repeatable", has_undo=True),
    Step("tell", "idempotent", retries=True),
    timeout=TIME_OUT,
    apologises=True,
)
changed_by_a_deploy(once, deploy.OLD)
