"""The storm's workflows. Each waits for a signal after two steps, and sleeps before its last."""

import asyncio
import zlib
from functools import partial

from onceproof import NotApplied, current_operation
from storm.workflows import TIMED_OUT

TIME_OUT = 1.0  # signals come sooner, later, and at about that time
SLEEP = 0.3


def body(kind, call_provider, diary):
    """`call_provider(effect, name, seconds, mishap)` is the app's."""

    def call(effect, seconds, mishap, step, _result=None):
        diary.record("called", key=step.key)
        return call_provider(effect, step.key, seconds, mishap)

    async def call_async(effect, seconds, mishap, step, _result=None):
        await asyncio.sleep(seconds)
        return call(effect, 0.0, mishap, step)

    def steps(key, seconds, mishap):
        """A mishap befalls one step, and also the undo of the step before it."""
        unlucky = zlib.crc32(key.encode()) % len(kind.steps)
        for place, step in enumerate(kind.steps):
            its = partial(call_async if kind.is_async else call, step.effect, seconds / 4)
            options = {"effect": step.effect}
            if step.has_undo:
                is_spoilt = place + 1 == unlucky and mishap != "declined"
                options["undo"] = partial(its, mishap if is_spoilt else None)
            if step.retries:
                options["autoretry_for"] = (TimeoutError,)
            yield step.name, partial(its, mishap if place == unlucky else None), options

    def checkout(key, seconds, mishap, concurrency_key):
        operation = current_operation()
        *first, last = steps(key, seconds, mishap)
        for name, function, options in first:
            operation.step(name, function, **options)
        try:
            diary.record("heard", key=key, data=operation.wait_for("paid", TIME_OUT))
        except TimeoutError:
            diary.record("heard", key=key, data=TIMED_OUT)
            raise NotApplied("never paid", retry=False) from None
        operation.sleep("cooling off", SLEEP)
        operation.step(last[0], last[1], **last[2])
        return {"receipt": key}

    async def booking(key, seconds, mishap, concurrency_key):
        operation = current_operation()
        *first, last = steps(key, seconds, mishap)
        for name, function, options in first:
            await operation.step_async(name, function, **options)
        diary.record("heard", key=key, data=await operation.wait_for_async("paid"))
        await operation.sleep_async("cooling off", SLEEP)
        await operation.step_async(last[0], last[1], **last[2])
        return {"receipt": key}

    return booking if kind.is_async else checkout
