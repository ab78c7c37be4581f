import asyncio
import time
from datetime import timedelta

import asyncpg
import redis.asyncio
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from . import DATABASE_URL, PAUSE, REDIS_URL, SETTINGS, effect

_runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
_queries = Queries(AsyncpgDriver(_runner.run(asyncpg.connect(DATABASE_URL))))
ledger = redis.asyncio.Redis.from_url(REDIS_URL, max_connections=10_000)


def prepare():
    if not _runner.run(_queries.schema_is_installed()):
        _runner.run(_queries.install())


def enqueue(number):
    _runner.run(_queries.enqueue("job", b"%d" % number))


def enqueue_many(numbers):
    count = len(numbers)
    _runner.run(_queries.enqueue(["job"] * count, [b"%d" % n for n in numbers], [0] * count))


async def _job(job):
    if PAUSE:
        await asyncio.to_thread(effect, int(job.payload))
    else:  # the same RPUSH, without the cost of a thread
        await ledger.rpush("effects", f"{int(job.payload)} {time.time()}")


def work(_name):
    manager = QueueManager(_queries)
    manager.entrypoint("job")(_job)
    options = {"batch_size": SETTINGS.get("batch", 10)}
    if PAUSE:  # as many at once as the others, and a dead worker's jobs come back as soon
        slots, soon = SETTINGS["slots"], timedelta(seconds=2)
        options = {"batch_size": slots // 2, "max_concurrent_tasks": slots}
        options |= {"heartbeat_timeout": soon, "dequeue_timeout": soon / 2}
    _runner.run(manager.run(**options))
