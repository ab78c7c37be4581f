"""All that a storm will send and do, worked out from its seed."""

import itertools
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from storm.chaos.flows import FOLLOWER_EFFECTS, SHAPES, Flow
from storm.chaos.kinds import DEBOUNCED, KINDS, PIPELINES
from storm.chaos.landings import Landing, landing
from storm.chaos.timing import QUICK
from storm.deploy import NEW, OLD, RELEASES

_BEATS_PER_FAULT = 6
_JOBS_PER_TODO = 100
_JOBS_PER_LANDING = 120
_MOST_LANDINGS = 200  # they go one at a time, and more would hold a long storm back
_JOBS_PER_FLOW = 12
_JOBS_PER_BURST = 100
_BURSTS_PER_OUTAGE = 7
_KEYS_OF_BURSTS = 4
_MEMBERS = ("mail", "wire", "charge", "payout", "credit")
_MISHAPS_OF_MEMBERS = {None: 70, "closed": 5, "declined": 15, "request_lost": 5, "reply_lost": 5}
_MISHAPS_OF_WAITERS = {None: 50, "closed": 10, "declined": 20, "request_lost": 10, "reply_lost": 10}
_MISHAPS = {None: 96, "closed": 1, "declined": 1, "request_lost": 1, "reply_lost": 1}
_SECONDS_OF_WORK = {0.0: 500, 0.02: 400, 0.2: 50}
_CONCURRENCY_KEYS = 8
_MOMENTS = ("before the effect", "after the effect", None)


class Job(NamedTuple):
    task: str
    key: str
    seconds: float
    mishap: str | None
    concurrency_key: str | None
    is_enqueued: bool  # else it is sent with delay()
    release: str  # of its sender


class Todo(NamedTuple):
    pipeline: str
    key: str
    is_honest: bool


class Fault(NamedTuple):
    name: str
    pick: int  # chooses the victim
    seconds: float  # for one that lasts
    moment: str | None  # in some job of the victim's; else it strikes blindly


@dataclass
class Beat:
    jobs: list[Job] = field(default_factory=list)
    duplicates: list[Job] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)  # one debounced call for each
    flows: list[Flow] = field(default_factory=list)
    todos: list[Todo] = field(default_factory=list)
    landings: list[Landing] = field(default_factory=list)
    cancelled_landings: list[str] = field(default_factory=list)
    fault: Fault | None = None


def plan(seed, operations, faults, fault_shares, timing=QUICK):
    dice = random.Random(seed)
    beats = [Beat() for _ in range(max(faults, 1) * _BEATS_PER_FAULT)]
    for number, job in enumerate(itertools.islice(_jobs(dice, timing), operations)):
        place = number * len(beats) // operations
        beats[place].jobs.append(job)
        soon = beats[min(place + dice.choice([0, 0, 1, 5, 30]), len(beats) - 1)]
        if dice.random() < 0.1:
            soon.duplicates.append(job._replace(release=NEW if job.release == OLD else OLD))
        elif dice.random() < (0.2 if KINDS[job.task].steps else 0.01):
            soon.cancels.append(job.key)
        if KINDS[job.task].waits:
            for _ in range(dice.choice([0, 0, 0, 1, 2])):  # others come once it waits
                later = min(place + dice.choice([0, 1, 3, 6, 12, 24]), len(beats) - 1)
                beats[later].signals.append(job.key)
        if number % _JOBS_PER_FLOW == 0:
            beats[place].flows.append(flow := _flow(dice, number // _JOBS_PER_FLOW))
            for member in flow.members:
                if dice.random() < 0.1:
                    soon.duplicates.append(member)
                elif dice.random() < 0.05:
                    soon.cancels.append(member.key)
        if number % _JOBS_PER_TODO == 0:
            turn = number // _JOBS_PER_TODO
            pipeline = list(PIPELINES)[turn % len(PIPELINES)]
            beats[place].todos.append(Todo(pipeline, f"todo:{number}", is_honest=turn % 5 < 4))
    _add_landings(beats, operations)
    for turn, number in enumerate(range(0, operations, _JOBS_PER_BURST)):
        _add_burst(beats[number * len(beats) // operations :], turn)
    _add_faults(beats, dice, faults, fault_shares, timing)
    return beats


def _add_landings(beats, operations):
    every = max(_JOBS_PER_LANDING, operations // _MOST_LANDINGS)
    for turn, number in enumerate(range(0, operations, every)):
        place = number * len(beats) // operations
        beats[place].landings.append(todo := landing(turn))
        if todo.kind == "cancelled":
            beats[min(place + turn % 25, len(beats) - 1)].cancelled_landings.append(todo.key)


def _add_faults(beats, dice, faults, fault_shares, timing):
    # Every kind of fault occurs, in any storm that has room for them all.
    names = [*fault_shares, *(_weighted(dice, fault_shares) for _ in range(faults))][:faults]
    dice.shuffle(names)
    for number, name in enumerate(names):
        long = dice.uniform(2.5 * timing.pace, timing.longest_pause)  # its victim is given up
        is_first = number == names.index(name)
        seconds = long if is_first else dice.choice([0.3, timing.pace, long])
        beat = beats[number * _BEATS_PER_FAULT + dice.randrange(1, _BEATS_PER_FAULT)]
        beat.fault = Fault(name, dice.randrange(1200), seconds, dice.choice(_MOMENTS))


def _jobs(dice, timing):
    """Jobs that may share a message come in a row."""
    numbers = itertools.count()
    seconds_of_work = {**_SECONDS_OF_WORK, 1.5 * timing.pace: 2}
    rows = {task: kind.share / (kind.batch or 1) for task, kind in KINDS.items()}
    while True:
        task = _weighted(dice, rows)
        kind, release = KINDS[task], dice.choice(RELEASES)
        for _ in range(kind.batch or 1):
            yield Job(
                task=task,
                key=f"{task}:{next(numbers)}",
                seconds=_weighted(dice, seconds_of_work),
                mishap=_weighted(dice, _MISHAPS_OF_WAITERS if kind.waits else _MISHAPS),
                concurrency_key=(
                    f"{task}-{dice.randrange(_CONCURRENCY_KEYS)}"
                    if kind.concurrency_limit
                    else None
                ),
                is_enqueued=bool(kind.batch) or dice.random() < 0.5,
                release=release,
            )


def _add_burst(beats, turn):
    """Jobs for flow control, with the first of the beats."""

    def add(task, *mishaps, wait=0):
        shared = f"{task}-{turn % _KEYS_OF_BURSTS}" if task != "fetch" else None
        later(wait).jobs += [
            Job(task, f"{task}:{turn}-{wait}-{place}", 0.02, mishap, shared, True, OLD)
            for place, mishap in enumerate(mishaps)
        ]

    def later(wait):
        return beats[min(wait, len(beats) - 1)]

    add("text", None, None, None, None, "throttled", None)
    add("hook", "closed_for_long", "key_declined", "throttled", None)
    if turn % _BURSTS_PER_OUTAGE == 0:
        add("fetch", "request_lost", "reply_lost", "request_lost")
        add("fetch", None, None, wait=3)
    for wait in (0, 0, 6, 24):
        later(wait).subjects.append(f"{DEBOUNCED}:{turn}")


def _flow(dice, number):
    shape = list(SHAPES)[number % len(SHAPES)]
    key, members = f"{shape}:{number}", []
    for place in range(SHAPES[shape]):
        task, mishap = dice.choice(_MEMBERS), _weighted(dice, _MISHAPS_OF_MEMBERS)
        members.append(Job(task, f"{task}:{key}-{place}", 0.02, mishap, None, False, OLD))
    return Flow(shape, key, tuple(members), dice.choice(FOLLOWER_EFFECTS), dice.random() < 0.3)


def _weighted(dice, weights):
    return dice.choices(list(weights), list(weights.values()))[0]
