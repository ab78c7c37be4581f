"""Onceproof with workflows, beside the plain job of `guarded`."""

import itertools
import statistics
import time

import psycopg
from psycopg.rows import dict_row

from onceproof import current_operation

from . import DATABASE_URL, SETTINGS, effect, effect_time, wait_until
from .guarded import enqueue, in_chunks, job, once, prepare, work

__all__ = ["enqueue", "prepare", "work"]

STEPS = SETTINGS.get("steps")
DAY = 86_400
# What tells one call from another. A copied sleeper takes every other column from a real one.
_OF_A_CALL = {"id", "key", "task_id", "created_at"}
_OWN_COLUMNS = {
    "operations": {*_OF_A_CALL, "plain_key", "generation", "digests", "arguments"},
    "outbox": {*_OF_A_CALL, "envelope", "body"},
}


@once.task(key="steps:{number}", effect="steps")
def in_steps(number):
    op = current_operation()
    for step in range(STEPS):
        op.step(f"step {step}", lambda _, step=step: effect(f"{number}.{step}"))


@once.task(key="waiter:{number}", effect="steps")
def waiter(number):
    current_operation().wait_for("go", timeout=3600)
    effect(number)


@once.task(key="sleeper:{number}", effect="steps")
def sleeper(number):
    current_operation().sleep("a day", DAY)
    effect(number)


@once.task(key="long:{steps}", effect="steps")
def long(steps, first_turn):
    """Each signal makes it replay all its steps before the next effect."""
    op = current_operation()
    for step in range(steps):
        op.step(f"step {step}", lambda _, step=step: {"id": step})
    for turn in itertools.count(first_turn):
        op.step(f"effect {turn}", lambda _: effect(steps))
        op.wait_for(f"go {turn}")


def enqueue_many(numbers):
    in_chunks(in_steps.s if STEPS else job.s, numbers)


def start_waiters(numbers):
    in_chunks(waiter.s, numbers)
    _wait_until_suspended([f"waiter:{number}" for number in numbers])


def signal(number):
    once.operations.signal(f"waiter:{number}", "go", True)


def start_long(numbers):
    """For each length, the milliseconds of its first run."""
    times = []
    for steps in SETTINGS["lengths"]:
        started = time.time()
        once.enqueue(long.s(steps, first_turn=numbers.stop))
        times.append((effect_time(steps) - started) * 1000)
    return times


def replay_long(turns):
    """For each length, the median of the milliseconds from a signal to the effect behind it."""
    times = {steps: [] for steps in SETTINGS["lengths"]}
    for turn, steps in itertools.product(turns, times):
        _wait_until_suspended([f"long:{each}" for each in times])
        started = time.time()
        once.operations.signal(f"long:{steps}", f"go {turn}")
        times[steps].append((effect_time(steps) - started) * 1000)
    return [statistics.median(each) for each in times.values()]


def put_to_sleep(numbers):
    in_chunks(sleeper.s, numbers)
    _wait_until_suspended([f"sleeper:{number}" for number in numbers])


def _wait_until_suspended(keys):
    wait_until(
        """
        SELECT count(*) = %s FROM onceproof.operations o JOIN onceproof.outbox m USING (key)
        WHERE key = ANY(%s) AND o.state = 'pending' AND o.waits_for <> ''
            AND m.state = 'due' AND m.since > now()
        """,
        len(keys),
        keys,
    )


def copy_sleep(numbers):
    """Records real calls, and writes into their rows what a worker wrote into a real sleeper's."""
    in_chunks(lambda number: sleeper.s(number).set(countdown=DAY), numbers)
    with psycopg.connect(DATABASE_URL, row_factory=dict_row) as connection:
        real = connection.execute("SELECT min(key) FROM onceproof.waits").fetchone()["min"]
        connection.execute(
            """
            CREATE TEMPORARY TABLE copies AS
            SELECT 'sleeper:' || n AS key FROM generate_series(%s::int, %s::int) n
            """,
            [numbers[0], numbers[-1]],
        )
        for table, own in _OWN_COLUMNS.items():
            columns = connection.execute(f"SELECT * FROM onceproof.{table} LIMIT 0").description
            taken = ", ".join(f"{c.name} = real.{c.name}" for c in columns if c.name not in own)
            connection.execute(
                f"""
                UPDATE onceproof.{table} it SET {taken} FROM onceproof.{table} real, copies
                WHERE real.key = %s AND it.key = copies.key
                """,
                [real],
            )
        connection.execute(
            """
            INSERT INTO onceproof.waits (key, kind, name, begun_at, wakes_at, ran_out)
            SELECT copies.key, kind, name, begun_at, wakes_at, ran_out
            FROM onceproof.waits real, copies WHERE real.key = %s
            """,
            [real],
        )
        connection.execute(
            """
            INSERT INTO onceproof.events (type, key, data)
            SELECT type, copies.key, data FROM copies, onceproof.events real
            WHERE real.key = %s AND (data ->> 'attempt')::int > 0 ORDER BY copies.key, position
            """,
            [real],
        )
        connection.commit()
        # Else the sweeper would number all these events during the first drain.
        while connection.execute("SELECT onceproof.number_events(10000) AS n").fetchone()["n"]:
            connection.commit()


def wake_last():
    """Moves the last sleeper's time to now. If it is a true copy, it goes on from its sleep."""
    with psycopg.connect(DATABASE_URL) as connection:
        [key] = connection.execute(
            "SELECT key FROM onceproof.operations WHERE task = %s ORDER BY id DESC LIMIT 1",
            [sleeper.name],
        ).fetchone()
        for table, column in (("waits", "wakes_at"), ("operations", "due_at"), ("outbox", "since")):
            connection.execute(
                f"UPDATE onceproof.{table} SET {column} = now() WHERE key = %s", [key]
            )
    effect_time(key.removeprefix("sleeper:"))
