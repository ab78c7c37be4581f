"""A machine's speed drifts, so contenders take turns within each round."""

import statistics
import time


def in_turns(stages, rounds):
    """Forwards and backwards by turns, so that no place in the order is an advantage."""
    return (stages[:: -1 if number % 2 else 1] for number in range(rounds))


def drains(stages, rounds, jobs):
    for in_order in in_turns(stages, rounds):
        for stage in in_order:
            stage.drive("many", jobs * stage.contender.backlog)
        for stage in in_order:
            yield stage.contender, stage.drain(jobs * stage.contender.backlog)


def wait(condition, every=0.01, patience=120):
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("The benchmark stalled.")
        time.sleep(every)


def median_delay(stage, verb):
    """Milliseconds from each call that the verb makes to its effect, on idle workers."""
    with stage.turn():
        sent = stage.drive(verb, 70)
        delays = [at - sent[number] for number, at in stage.effects(70)[10:]]
    return statistics.median(delays) * 1000
