import statistics
import time

import psycopg

import onceproof
from onceproof import Applied, Check, NotApplied, Onceproof, Work

from . import DATABASE_URL, PAUSE, SETTINGS, effect, was_applied
from .celery_app import new_app, run_worker

app = new_app()
once = Onceproof(app, database_url=DATABASE_URL, **({"lease_ttl": 2} if PAUSE else {}))


def look_for_effect(number):
    if not was_applied(number):
        raise NotApplied("it is not in the list")
    return Applied()


SLOW = SETTINGS.get("slow")  # the seconds of one job in a thousand
RECONCILE = {"reconcile": look_for_effect, "settle_time": 1} if SETTINGS.get("reconcile") else {}


@once.task(key="job:{number}", **RECONCILE, **SETTINGS.get("options", {}))
def job(number):
    if SLOW and number % 1000 == 500:
        time.sleep(SLOW)
    effect(number)


@once.task(key="held:{number}", concurrency_key="tenant:{tenant}")
def held(number, tenant):
    effect(number)


@once.task(key="slow:{number}")
def slow(number):
    time.sleep(SETTINGS["seconds"])
    effect(number)


@once.task(key="limited:{number}", rate_limit=SETTINGS.get("rate_limit"))
def limited(number):
    effect(number)


def reaches_validator(run):
    effect(run.id)
    return Check("the validator ran", passed=True)


if SETTINGS.get("pipelines"):
    once.pipeline(
        "no-op",
        workers=[lambda assignment: Work(summary="counted one row", data={"rows": 1})],
        verifier=lambda assignment, work: [Check("one row", passed=work[0].data["rows"] == 1)],
        rules=[reaches_validator],
    )


def prepare():
    once.migrate()


def source():
    return onceproof.__file__


def enqueue(number):
    if SETTINGS.get("pipelines"):
        once.todos.add("Count", pipeline="no-op", key=f"todo:{number}")
    elif SETTINGS.get("delay"):
        job.delay(number)
    else:
        once.enqueue(job.s(number))


def enqueue_many(numbers):
    if SETTINGS.get("pipelines"):
        for number in numbers:
            enqueue(number)
    elif keys := SETTINGS.get("concurrency_keys"):
        in_chunks(lambda number: held.s(number, number % keys), numbers)
    else:
        in_chunks(job.s, numbers)


def delay_for_a_day(numbers):
    in_chunks(lambda number: job.s(number).set(countdown=86_400), numbers)


def many_slow(numbers):
    in_chunks(slow.s, numbers)


def many_limited(numbers):
    in_chunks(limited.s, numbers)


def add_to_group(numbers):
    in_chunks(job.s, numbers, group="all")


def read_group():
    """The median of its milliseconds, and the members that it counts."""
    times = []
    for _ in range(300):
        started = time.perf_counter()
        counts = once.groups.get("all").counts
        times.append((time.perf_counter() - started) * 1000)
    return statistics.median(times), sum(counts.values())


def park(numbers):
    """Operations under a concurrency key whose one seat is taken for the rest of the run."""
    blocker = once.enqueue(held.s(-numbers[0], f"full {numbers[0]}").set(countdown=86_400))
    with psycopg.connect(DATABASE_URL) as connection:
        connection.execute("UPDATE onceproof.operations SET slot = 1 WHERE key = %s", [blocker.key])
    in_chunks(lambda number: held.s(number, f"full {numbers[0]}"), numbers)


def store_finished(numbers):
    """Copies of an operation that has really run, with its events, under other keys."""
    with psycopg.connect(DATABASE_URL, autocommit=True) as connection:
        connection.execute(
            """
            INSERT INTO onceproof.operations (key, task, task_id, fingerprint, state, revision,
                attempt, claim, policy, window_from, arguments_type, arguments, result_type, result)
            SELECT 'job:' || n, task, gen_random_uuid(), fingerprint, state, revision,
                attempt, claim, policy, window_from, arguments_type, arguments, result_type, result
            FROM onceproof.operations, generate_series(%(first)s::int, %(last)s::int) n
            WHERE key = 'job:0'
            """,
            bounds := {"first": numbers[0], "last": numbers[-1]},
        )
        connection.execute(
            """
            INSERT INTO onceproof.events
            SELECT nextval('onceproof.event_cursors'), type, 'job:' || n, at, data
            FROM generate_series(%(first)s::int, %(last)s::int) n, onceproof.events
            WHERE key = 'job:0'
            """,
            bounds,
        )


def in_chunks(signature, numbers, **options):
    for first in range(0, len(numbers), 10_000):
        once.enqueue_many(map(signature, numbers[first : first + 10_000]), **options)


def work(name):
    run_worker(app, name)
