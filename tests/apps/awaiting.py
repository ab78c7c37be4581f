"""Tasks that are coroutines."""

import asyncio
import logging
import os
import time

import httpx
from celery import Celery, current_task
from sqlalchemy import text

from onceproof import Applied, NotApplied, Onceproof, current_operation
from onceproof.jobs.coroutines import awaiting
from onceproof.jobs.coroutines.event_loop import why_not_here
from support.ledger import Ledger

app = Celery("awaiting")
app.conf.worker_task_log_format = "[%(task_id)s %(onceproof_key)s] %(message)s"
app.conf.worker_log_format = "[%(onceproof_key)s] %(message)s"
once = Onceproof(app)
ledger = Ledger()
client = httpx.AsyncClient(trust_env=False)


@once.task(key="fetch:{n}", effect="idempotent", bind=True)
async def fetch(self, n, url):
    reply = await client.get(url)
    logging.getLogger("shop").warning("fetched")
    return {
        "port": reply.text,
        "pid": os.getpid(),
        "ids": [self.request.id, current_task.request.id],
        "key": current_operation().key,
    }


@once.task(key="meet:{name}:{n}", bind=True)
async def meet(self, name, n):
    await asyncio.to_thread(ledger.checkpoint, name)
    return [self.request.id, current_operation().key, id(asyncio.get_running_loop())]


@once.task(effect="idempotent", bind=True)
async def flaky(self):
    await asyncio.sleep(0)
    if self.request.retries < 2:
        raise self.retry(countdown=0)
    return self.request.retries


@once.task(key="packed:{n}", effect="idempotent", batch=3, bind=True)
async def packed(self, n):
    return self.request.args


async def tick(name):
    try:
        while True:
            ledger.record(f"tick:{name}")
            await asyncio.sleep(0.01)
    finally:
        ledger.record(f"ended:{name}")


@once.task(key="endless:{name}")
async def endless(name):
    asyncio.create_task(tick(name))  # noqa: RUF006 - left behind on purpose
    await asyncio.sleep(600)


@once.task(key="stubborn:{name}")
async def stubborn(name):
    while True:
        try:
            await tick(name)
        except asyncio.CancelledError:
            continue


@once.task(key="blocking:{name}")
async def blocking(name):
    awaiting.WAIT_BEFORE_EXIT = 0.1
    ledger.record(f"tick:{name}")
    time.sleep(600)  # noqa: ASYNC251


@once.task(key="polite:{name}")
async def polite(name):
    try:
        await tick(name)
    except asyncio.CancelledError:
        raise NotApplied("it had only been reading") from None


async def find(n):
    await asyncio.sleep(0)
    return Applied(current_operation().key)


@once.task(key="pay:{n}", reconcile=find)
async def pay(n):
    raise TimeoutError("the reply was lost")


@once.task(key="order:{name}", effect="steps")
async def order(name):
    op = current_operation()

    async def call(step):
        ledger.record(step.key)
        await asyncio.to_thread(ledger.checkpoint, name)
        return current_operation().key

    both = await asyncio.gather(op.step_async("a", call), op.step_async("b", call))
    await op.step_async("c", lambda step: ledger.record(step.key))
    return both


@once.task(key="count:{n}", effect="transactional", max_retries=0)
async def count(n):
    ledger.record(f"counting:{n}")
    current_operation().session.execute(text("UPDATE counter SET n = n + 1"))
    await asyncio.to_thread(ledger.checkpoint, "holding the row")


if os.environ.get("WORKER_READY_FILE"):
    awaiting.ASK_EVERY = awaiting.WAIT_BEFORE_CANCEL = 0.1
    if not why_not_here("This"):  # so that a pool forks from a process whose loop is running
        awaiting.wait(asyncio.sleep(0), lambda _: (), None)
