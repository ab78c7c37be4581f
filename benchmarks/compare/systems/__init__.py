"""One module for each system. Each runs in processes of its own, set up by the environment.

A module has `prepare()`, `enqueue(number)`, `enqueue_many(numbers)` and `work(name)`.
"""

import json
import os
import time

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


def was_applied(number):
    return any(int(entry.split()[0]) == number for entry in _ledger.lrange("effects", 0, -1))
