"""The outside system: it applies what it is asked to, and misbehaves as its script says."""

import itertools
from collections import Counter, defaultdict, deque
from contextlib import contextmanager

from onceproof import Applied, Declined, NotApplied, Throttled
from storm.machine.process import reach
from storm.machine.timing import KEY_WINDOW, LONGEST_PAUSE, THROTTLE

CLEAR_FAILURES = ("closed", "declined")
AMBIGUOUS_FAILURES = ("request_lost", "reply_lost", "bug_after_the_call")
SCRIPT_LINES = (*AMBIGUOUS_FAILURES, *CLEAR_FAILURES, "cannot_tell", "throttled", "key_declined")


class Provider:
    def __init__(self, clock):
        self.applied = Counter()
        self.left_in_doubt = set()
        self.failed = set()  # keys whose call raised an error, clear or not
        self.declined = {}  # for each idempotency key that is refused for good, its key
        self.too_soon = []  # keys that were tried again before the time that they were told
        self.turns = itertools.count()
        self.turn_of = {}  # for each key, when it was applied
        self.heard = defaultdict(set)  # for each workflow, what its wait has given the body
        self.slept = {}  # for each workflow, its shortest sleep
        self._fell_asleep = {}
        self._clock = clock
        self._scripts = defaultdict(deque)
        self._remembered_until = {}
        self._throttled_until = {}

    def misbehave(self, key, script):
        self._scripts[key].extend(script)

    def call(self, operation, *, drops_repeats, for_ever=False, instead=None):
        key = operation.key
        reach("calling")
        line = self._scripts[key].popleft() if self._scripts[key] else None
        self._refuse(operation, line)
        if line in (*CLEAR_FAILURES, *AMBIGUOUS_FAILURES):
            self.failed.add(key)
        if line in CLEAR_FAILURES:
            raise NotApplied(line, retry=line == "closed")
        if line in AMBIGUOUS_FAILURES:
            self.left_in_doubt.add(key)
        if line == "request_lost":
            raise TimeoutError(line)
        if instead:
            instead()
        elif not (drops_repeats and self._is_repeat(operation.idempotency_key, for_ever)):
            self.applied[key] += 1
            self.turn_of[key] = next(self.turns)
        reach("called")
        if line == "reply_lost":
            raise TimeoutError(line)
        if line == "bug_after_the_call":
            raise ValueError(line)
        return {"receipt": key}

    @contextmanager
    def timing(self, key):
        since = self._fell_asleep.setdefault(key, self._clock.monotonic())
        yield
        self.slept.setdefault(key, self._clock.monotonic() - since)

    def look_up(self, key):
        shrugs = bool(self._scripts[key]) and self._scripts[key][0] == "cannot_tell"
        found = self.applied[key]
        reach("asked")  # the answer may be stale by the time that it is acted on
        if shrugs and self._scripts[key]:
            self._scripts[key].popleft()
        if shrugs:
            return None
        if found:
            return Applied({"receipt": key})
        raise NotApplied("never heard of it")

    def _refuse(self, operation, line):
        key, now = operation.key, self._clock.monotonic()
        if now < self._throttled_until.pop(key, now):
            self.too_soon.append(key)
        if line == "key_declined" and not self.applied[key]:
            self.declined[operation.idempotency_key] = key
        if operation.idempotency_key in self.declined:
            self.failed.add(key)
            raise Declined("for good")
        if line == "throttled":  # not among `failed`, since it must spend no retry
            self._throttled_until[key] = now + THROTTLE - 1e-6
            raise Throttled(THROTTLE)

    def _is_repeat(self, idempotency_key, for_ever):
        now = self._clock.monotonic()
        if now < self._remembered_until.get(idempotency_key, -1):
            return True
        # As with the default of 23 hours for a provider's 24, the window leaves room for a pause.
        memory = float("inf") if for_ever else KEY_WINDOW + LONGEST_PAUSE
        self._remembered_until[idempotency_key] = now + memory
        return False
