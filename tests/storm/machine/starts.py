"""When each body began, as the outside sees it, and what flow control promises of that."""

from collections import defaultdict

from storm.flow_control import out_of_order, too_fast
from storm.machine.process import current
from storm.machine.timing import RATE


class OwnTime:
    """The `time` of a process that waits for its start. It runs ahead, so nobody else waits."""

    def __init__(self, clock):
        self._clock = clock

    def monotonic(self):
        return max(self._clock.monotonic(), current().sleeps_until)

    def sleep(self, seconds):
        current().sleeps_until = self._clock.monotonic() + seconds


class Starts:
    def __init__(self, module, clock):
        self.time = OwnTime(clock)
        self.paused = {}  # for each paused task, the attempts that each key had had by then
        self.retried = set()  # keys that a person has run again, and so out of turn
        self.last_call = {}  # for each debounced task
        self._module = module
        self._in_line = []  # keys of ordered operations, as they were recorded
        self._times = defaultdict(list)  # by rate key
        self._served = defaultdict(list)  # for each debounced task, the call of each start
        self._despite_a_pause = []

    def note_call(self, task, number):
        """The first for its key, if its sender records it."""
        if task in self._module.ORDERED:
            self._in_line.append(f"{task}:{number}")

    def note_start(self, task, operation, number):
        if task in self.paused and operation.attempt > self.paused[task].get(operation.key, 0):
            self._despite_a_pause.append(operation.key)
        if rate_key := self._module.RATE_KEYS.get(task):
            now = self.time.monotonic()
            self._times[rate_key(number)].append((now, now))
        is_in_turn = not (current().was_frozen or operation.key in self.retried)
        if task in self._module.DEBOUNCED:
            self._served[task].append((number, is_in_turn))

    def check(self, turn_of):
        assert not self._despite_a_pause, f"{self._despite_a_pause} started while paused"
        for key, times in self._times.items():
            breaches = list(too_fast(times, *RATE))
            assert not breaches, f"the rate of {key} was passed: {breaches}"
        applied = [key for key in self._in_line if key in turn_of and key not in self.retried]
        breaches = list(out_of_order(map(applied.index, sorted(applied, key=turn_of.get))))
        assert not breaches, f"{applied} were applied out of order: {breaches}"
        for task, served in self._served.items():
            breaches = list(out_of_order(call for call, is_in_turn in served if is_in_turn))
            assert not breaches, f"the runs of {task} went backwards: {breaches}"

    def unserved(self):
        """The debounced tasks whose last call no body has had."""
        served = {(task, call) for task, its in self._served.items() for call, _ in its}
        return [task for task, call in self.last_call.items() if (task, call) not in served]
