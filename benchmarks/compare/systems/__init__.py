"""One module for each system. Each runs in processes of its own, set up by the environment.

A module has `prepare()`, `enqueue(number)`, `enqueue_many(numbers)` and `work(name)`.
"""

import json
import os
import time

import psycopg
import redis

DATABASE_URL = os.environ["BENCH_DATABASE_URL"]
REDIS_URL = os.environ["BENCH_REDIS_URL"]
SETTINGS = json.loads(os.environ["BENCH_SETTINGS"])
# With a pause on each side of the effect, a kill is as likely to come before it as after.
PAUSE = SETTINGS.get("pause", 0)

_ledger = redis.Redis.from_url(REDIS_URL, max_connections=1000)  # one for each thread


def effect(number):
    """The same job for every system: one RPUSH."""
    if PAUSE:
        _ledger.rpush("started", number)
        time.sleep(PAUSE)
    _ledger.rpush("effects", f"{number} {time.time()}")
    if PAUSE:
        time.sleep(PAUSE)
        _ledger.rpush("finished", number)


def effect_time(number):
    """Waits for the next effect, which must be this one, and takes it."""
    deadline = time.monotonic() + 120
    while not (entry := _ledger.lpop("effects")):
        if time.monotonic() > deadline:
            raise SystemExit(f"The effect {number} did not come.")
        time.sleep(0.02)
    applied, at = entry.decode().split()
    if applied != str(number):
        raise SystemExit(f"The effect {applied} came in place of {number}.")
    return float(at)


def wait_until(query, *parameters):
    deadline = time.monotonic() + 120
    with psycopg.connect(DATABASE_URL, autocommit=True) as connection:
        while not connection.execute(query, parameters).fetchone()[0]:
            if time.monotonic() > deadline:
                raise SystemExit(f"This did not come true: {query}")
            time.sleep(0.05)


def was_applied(number):
    return any(int(entry.split()[0]) == number for entry in _ledger.lrange("effects", 0, -1))
