"""What happens in a world that has no faults, and the promises that are checked in every world."""

from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from storm.deploy import OLD, RELEASES
from storm.machine.promises import Promises
from storm.machine.provider import SCRIPT_LINES
from storm.machine.timing import KEY_WINDOW, LEASE_TTL, RETRY_DELAY, SETTLE_TIME
from storm.machine.world import NODES, WAYS_TO_SEND, WINDOW
from storm.workflows import undo_of

POINTS = ("claimed", "called", "calling", "applied", "uncommitted", "recorded", "asked")
POINTS += ("leased", "answered", "stored")
ROUNDS_TO_COME_TO_REST = 120

picks = st.integers(0, 11)  # taken modulo however many there are to pick from
stops = st.sampled_from(POINTS) | st.integers(1, 12)
scripts = st.lists(st.lists(st.sampled_from(SCRIPT_LINES), max_size=3), min_size=3, max_size=3)
ways = st.sampled_from(WAYS_TO_SEND)
calls = st.tuples(picks, ways, scripts)
nodes = st.integers(0, NODES - 1)
durations = st.sampled_from([RETRY_DELAY, LEASE_TTL // 4, LEASE_TTL + 1, SETTLE_TIME, KEY_WINDOW])


def one_of(among, pick):
    return among[pick % len(among)] if among else None


class Routine(RuleBasedStateMachine):
    def __init__(self, new_world, tasks=None):
        super().__init__()
        self.world = new_world()
        self.promises = Promises(self.world)
        self.tasks = tasks or list(self.world.module.EFFECTS)
        self.sent = []
        self._is_sound = True

    @property
    def workflows(self):
        return [f"{task}:{n}" for task, n in self.sent if task in self.world.module.WORKFLOWS]

    @initialize(data=st.data(), first_calls=st.lists(calls, min_size=1, max_size=3))
    def begin(self, data, first_calls):
        # Few kinds at a time, so that seats and packs fill.
        self.tasks = data.draw(st.lists(st.sampled_from(self.tasks), min_size=1, max_size=2))
        for call in first_calls:
            self.send(call)

    @rule(call=calls, priority=st.sampled_from([None, None, 5]))
    def send(self, call, priority=None):
        pick, way, scripts = call
        task, number = one_of(self.tasks, pick), len(self.sent)
        steps = [step for step in self.world.module.EFFECTS[task] if step]
        key = f"{task}:{number}"
        if task in self.world.module.DEBOUNCED:
            key = f"{self.world.module.subject_of(task)}@{number + 1}"
        for step, script in zip(steps or [""], scripts, strict=False):
            self.world.provider.misbehave(key + step, script)
        if task in self.world.module.WORKFLOWS:  # the undos get the same, one step further on
            for step, script in zip(steps, scripts[1:] + scripts[:1], strict=False):
                self.world.provider.misbehave(undo_of(f"{task}:{number}{step}"), script)
        self.sent.append((task, number))
        self.world.send(task, number, way, priority)
        if way != "direct":
            self.world.starts.note_call(task, number)

    @rule(pick=picks, way=ways)
    def send_duplicate(self, pick, way):
        self.world.send(*one_of(self.sent, pick), way)

    @precondition(lambda self: self.workflows)
    @rule(pick=picks)
    def signal(self, pick):
        self.world.signaller(one_of(self.workflows, pick)).run_to()

    @rule(pick=picks)
    def pause_or_resume(self, pick):
        task, world = one_of(self.tasks, pick), self.world
        (world.resume_task if task in world.starts.paused else world.pause_task)(task)

    @rule(others=st.integers(0, 3))
    def share_the_queue(self, others):
        self.world.queue.others = others

    @rule(node=nodes, count=st.integers(1, WINDOW))
    def prefetch(self, node, count):
        self.world.relay().run_to()
        letters = self.world.queue.letters
        for _ in range(min(count, len(letters))):
            self.world.nodes[node].prefetch(letters.pop(0))

    @rule(node=nodes, pick=picks, stop=st.none() | stops)
    def begin_a_prefetched_one(self, node, pick, stop):
        """Not in order, as under a rate_limit."""
        node = self.world.nodes[node]
        if letter := one_of(node.reserve, pick):
            node.reserve.remove(letter)
            process = self.world.worker(letter, node=node)
            process.run_to(stop)
            if process.at == "uncommitted":  # it holds a lock; see PostgresWire
                process.run_to(1)

    @rule()
    def deliver_all(self):
        self.world.relay().run_to()
        self.prefetch(0, len(self.world.queue.letters))
        for number, node in enumerate(self.world.nodes):
            while node.reserve:
                self.begin_a_prefetched_one(number, pick=0, stop=None)

    @rule(node=nodes)
    def stop_node(self, node):
        node = self.world.nodes[node]
        self.world.stop_node(node)
        self.promises.check_handed_back(node.reserve)

    @rule(seconds=durations)
    def pass_time(self, seconds):
        self.world.pass_time(seconds)

    @rule(seconds=durations)
    def look_for_losses(self, seconds):
        for _ in range(2):  # once to see that a message has left, and once that nobody has it
            self.world.pass_time(seconds)
            self.world.search().run_to()
        self.world.relay().run_to()

    @rule(node=nodes)
    def report_late(self, node):
        """But within its lease."""
        self.world.pass_time(LEASE_TTL // 4)
        self.prefetch(node, 1)
        self.world.search().run_to()
        self.world.pass_time(LEASE_TTL - 1, silent=self.world.nodes[node])
        self.world.search().run_to()
        self.world.report(self.world.nodes[node]).run_to()
        self.world.relay().run_to()

    @invariant()
    def promises_hold(self):
        self._is_sound = False
        self.world.clock.tick()
        self.promises.check_always()
        self._is_sound = True

    def teardown(self):
        try:
            if self._is_sound:
                self.come_to_rest()
        finally:
            self.world.close()

    def come_to_rest(self):
        world = self.world
        for process in world.living():
            process.run_to()
        for task in list(world.starts.paused):  # no other, or it would end a breaker's hold
            world.resume_task(task)
        for round_ in range(ROUNDS_TO_COME_TO_REST):
            world.deploy(OLD, [RELEASES[round_ % 2]])  # some worker fits each call
            self.deliver_all()
            self.promises_hold()
            for row in self.promises.rows.values():
                if row.state == "awaiting_review":
                    reviews = world.module.once.reviews
                    reviews.approve(row.key, reviews.get(row.key).version, "on-call")
            self._help_workflows_on()
            if not (owed := self.promises.unfinished()) and not world.queue.letters:
                break
            world.pass_time(LEASE_TTL + 1 if round_ % 4 < 3 else SETTLE_TIME)
            world.sweeper().run_to()
            world.search().run_to()
        self.promises.check_no_false_hold()
        assert not owed, f"stuck: {owed}"
        self.promises.check_at_rest()

    def _help_workflows_on(self):
        """With what only the outside can give: a signal that must come, and a person's word."""
        world, promises = self.world, self.promises
        for key in self.workflows:
            if key.startswith("booking:") and not any(world.signals[key].values()):
                world.signaller(key).run_to()
        for row in promises.rows.values():
            if row.parent in self.workflows and promises.needs_a_person(row):
                found = {"result": {"receipt": row.key}} if promises.applied[row.key] else {}
                outcome = "applied" if found else "run_again"
                seen = world.operations.get(row.key)
                resolve = partial(world.operations.resolve, seen, outcome, "on-call", **found)
                world.person(resolve).run_to()


class Calm(Routine):
    """A history without faults. The provider may still misbehave."""

    @invariant()
    def promises_hold(self):
        super().promises_hold()
        self._is_sound = False
        self.promises.check_without_faults()
        self._is_sound = True
