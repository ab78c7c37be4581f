"""usage: python -m compare.systems SYSTEM VERB [NUMBERS]. Prints what it measured, as JSON."""

import importlib
import json
import random
import sys
import time

system = importlib.import_module(f"compare.systems.{sys.argv[1]}")
verb, words = sys.argv[2], sys.argv[3:]


def timed(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def one_at_a_time(numbers):
    for number in numbers:
        system.enqueue(number)


def paced(send, numbers):
    """When each was sent. The gaps are uneven, so that they fall in step with no poll."""
    gaps, sent = random.Random(1), {}
    for number in numbers:
        time.sleep(gaps.uniform(0.02, 0.05))
        sent[number] = time.time()
        send(number)
    return sent


if verb == "work":
    system.work(words[0])
else:
    numbers = range(*map(int, words)) if words else ()
    system.prepare()
    if verb == "one_at_a_time":
        one_at_a_time(numbers[:20])  # connections and imports are not what is measured
        answer = len(numbers[20:]) / timed(one_at_a_time, numbers[20:])
    elif verb == "paced":
        answer = paced(system.enqueue, numbers)
    elif verb == "paced_signals":
        system.start_waiters(numbers)
        answer = paced(system.signal, numbers)
    elif verb == "many":
        answer = timed(system.enqueue_many, numbers)
    else:
        answer = getattr(system, verb)(*([numbers] if words else []))
    print(json.dumps(answer))
