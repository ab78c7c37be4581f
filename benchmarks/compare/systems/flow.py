"""Onceproof with flow control. The ledger's Redis also says whether the provider is down."""

import time

from onceproof import State

from . import SETTINGS, _ledger, effect
from .gate_plans import most_rows_read
from .guarded import enqueue, enqueue_many, in_chunks, once, prepare, work

__all__ = ["enqueue", "enqueue_many", "most_rows_read", "prepare", "work"]


@once.task(name="pay", key="pay:{number}")
def pay(number, is_bad=False):
    time.sleep(SETTINGS.get("seconds", 0))
    if is_bad or _ledger.exists("down"):
        _ledger.rpush("failures", time.time())
        raise TimeoutError("no reply")
    effect(number)


@once.task(key="call:{number}", rate=SETTINGS.get("rate", "1/s"), rate_key="tenant:{tenant}")
def call(number, tenant):
    effect(number)


def payments(numbers):
    in_chunks(pay.s, numbers)


def bad_then_good(numbers):
    in_chunks(lambda number: pay.s(number, number < numbers[len(numbers) // 2]), numbers)


def calls(numbers):
    in_chunks(lambda number: call.s(number, "busy"), numbers)


def calls_of_others(numbers):
    """When each was sent."""
    sent = {}
    for number in numbers:
        time.sleep(0.13)
        sent[number] = time.time()
        once.enqueue(call.s(number, f"tenant {number}"))
    return sent


def settle_restore():
    """What a person does: asks the provider, cancels what it has applied, and resumes."""
    for number in {int(entry.split()[0]) for entry in _ledger.lrange("effects", 0, -1)}:
        if (found := once.operations.get(f"pay:{number}")) and found.state is State.PENDING:
            once.operations.cancel(found.key)
    return once.operations.resume(pay, by="bench")
