import asyncio
import time

import procrastinate
import psycopg
import redis.asyncio

from . import DATABASE_URL, PAUSE, REDIS_URL, SETTINGS, effect

SLOTS = SETTINGS.get("slots", 8)
app = procrastinate.App(
    connector=procrastinate.PsycopgConnector(conninfo=DATABASE_URL, max_size=max(4, SLOTS))
)
ledger = redis.asyncio.Redis.from_url(REDIS_URL)


@app.task(name="job")
async def job(number):
    if PAUSE:
        await asyncio.to_thread(effect, number)
    else:  # the same RPUSH, without the cost of a thread
        await ledger.rpush("effects", f"{number} {time.time()}")


def prepare():
    app.open()
    with psycopg.connect(DATABASE_URL) as connection:
        if connection.execute("SELECT to_regclass('procrastinate_jobs')").fetchone() == (None,):
            app.schema_manager.apply_schema()


def enqueue(number):
    job.defer(number=number)


def enqueue_many(numbers):
    job.batch_defer(*({"number": number} for number in numbers))


async def _retry_stalled_jobs():
    """What its manual has users schedule, so that a dead worker's jobs are not lost."""
    while True:
        for stalled in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=2):
            await app.job_manager.retry_job(stalled)
        await asyncio.sleep(1)


async def _work(name):
    async with app.open_async(), asyncio.TaskGroup() as group:
        if PAUSE and name.endswith("0"):
            group.create_task(_retry_stalled_jobs())
        await app.run_worker_async(
            name=name, concurrency=SLOTS, update_heartbeat_interval=0.5 if PAUSE else 10
        )


def work(name):
    asyncio.run(_work(name))
