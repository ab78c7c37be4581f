"""The state machine: the faults that Hypothesis may add to a routine, in any order."""

from functools import partial

import psycopg
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from onceproof.jobs.admin.ask_reconcile import ask_reconcile
from onceproof.models.states import State
from storm.deploy import NEW, OLD, RELEASES
from storm.machine.routine import Routine, nodes, one_of, picks, stops
from storm.machine.timing import KEY_WINDOW, LEASE_TTL, RETRY_DELAY, SETTLE_TIME, SLEEP, TIME_OUT
from storm.machine.wires import REFUSED, UNACKNOWLEDGED, Clock
from storm.machine.world import World

DEATHS = ("kill", "crash")

inside = st.sampled_from(["calling", "called", "applied"])
absences = st.sampled_from([RETRY_DELAY, 0, SETTLE_TIME, 2 * KEY_WINDOW])
fates = st.sampled_from(["freeze", "kill", "crash", "pause", "finish", UNACKNOWLEDGED, REFUSED])
detours = st.lists(st.booleans(), min_size=1, max_size=4)


def prepare(sandbox, cleanup):
    """Returns what makes a fresh world on the sandbox's servers."""
    releases = {
        OLD: sandbox.load("storm.machine.app"),
        NEW: sandbox.load("storm.machine.new_release"),
    }
    for module in releases.values():
        cleanup.callback(module.once._runtime.close)
    sandbox.sql("CREATE TABLE writes (key text, turn integer)")
    Clock.install(sandbox)
    connect = partial(psycopg.connect, sandbox.database_url, autocommit=True)
    return partial(World, sandbox, releases, *(cleanup.enter_context(connect()) for _ in range(2)))


class Machine(Routine):
    @rule(pick=picks, stop=stops, fate=fates, leaves_copy=st.booleans())
    def deliver(self, pick, stop, fate, leaves_copy=False):
        if letter := self._take_letter(pick, leaves_copy):
            self._drive(self.world.worker(letter), stop, fate)

    @rule(
        pick=picks, stop=inside | stops, fate=st.sampled_from(["kill", "freeze"]), absence=absences
    )
    def deliver_and_give_up(self, pick, stop, fate, absence=0):
        self.deliver(pick, stop, fate)
        self.wait_for_the_sweeper()
        self.world.pass_time(absence)

    @rule(pick=picks, stop=inside, absence=absences, next_stop=inside, next_fate=fates)
    def overtake(self, pick, stop, absence, next_stop, next_fate):
        """A worker freezes and is given up, another goes on, and the first wakes."""
        if letter := self._take_letter(pick, leaves_copy=False):
            self._drive(first := self.world.worker(letter), stop, "freeze")
            self.wait_for_the_sweeper()
            for seconds in (absence, RETRY_DELAY):  # the second time, for a retry after reconcile
                self.world.pass_time(seconds)
                self.world.relay().run_to()
                letters = self.world.queue.letters
                for again in [its for its in letters if its and its[0].key in first.keys]:
                    self.world.queue.letters.remove(again)
                    self._drive(self.world.worker(again), next_stop, next_fate)
            first.run_to()

    @rule(pick=picks, stop=stops, evicts=st.booleans(), next_stop=stops, next_fate=fates)
    def deliver_twice(self, pick, stop, evicts, next_stop, next_fate):
        """As when a run outlasts the broker's visibility timeout."""
        if letter := self._take_letter(pick, leaves_copy=False):
            self._drive(self.world.worker(letter), stop, "pause")
            if evicts:
                self.world.lose_leases()
            self._drive(self.world.worker(letter), next_stop, next_fate)

    @rule(pick=picks, stop=inside | stops, next_stop=stops, next_fate=fates)
    def hand_to_a_second_process(self, pick, stop, next_stop, next_fate):
        if letter := self._take_letter(pick, leaves_copy=False):
            first = self.world.worker(letter)
            first.run_to(stop)
            if not first.dead:
                self.world.kill(first)
                self._drive(self.world.successor(first), next_stop, next_fate)

    @rule(pick=picks, stop=stops, other_stop=inside | stops, is_handed_on=st.booleans())
    def crash_in_a_pair(self, pick, stop, other_stop, is_handed_on):
        """Both are dead before the main process acts, and it may take the second for idle."""
        pair = []
        for its_stop in (stop, other_stop):
            if letter := self._take_letter(pick, leaves_copy=False):
                self._drive(process := self.world.worker(letter), its_stop, "pause")
                pair.append(process)
        pair = [process for process in pair if not process.dead]
        for process in pair:
            self.world.kill(process)
        for process in pair:
            if is_handed_on and process is pair[-1]:
                self.world.successor(process).run_to()
            else:
                self.world.report_death(process)

    @rule(
        role=st.sampled_from(["worker", "worker", "worker", "sweeper", "relay", "search"]),
        pick=picks,
        stop=stops,
        detours=detours,
        lags=st.booleans(),
    )
    def meet_the_standby(self, role, pick, stop, detours, lags):
        """One that does not lag is as a primary in a read-only spell."""
        if role != "worker":
            process = getattr(self.world, role)()
        elif letter := self._take_letter(pick, leaves_copy=False):
            process = self.world.worker(letter)
        else:
            return
        process.run_to(stop)
        if not lags:
            self.world.standby.catch_up()
        process.detours = list(detours)
        process.run_to()

    @rule()
    def let_the_standby_catch_up(self):
        self.world.standby.catch_up()

    @rule(
        senders=st.sampled_from(RELEASES),
        workers=st.lists(st.sampled_from(RELEASES), min_size=1, max_size=2),
    )
    def deploy(self, senders, workers):
        self.world.deploy(senders, workers)

    @rule(
        pick=picks, wish=st.sampled_from([State.CANCELLED, State.EXPIRED]), stop=stops, fate=fates
    )
    def deliver_revoked_or_expired(self, pick, wish, stop, fate):
        if letter := self._take_letter(pick, leaves_copy=False):
            wish = wish if len(letter) == 1 else None
            self.promises.withdrawn |= {call.key for call in letter if wish}
            self._drive(self.world.worker(letter, wish), stop, fate)

    @rule(pick=picks, stop=st.integers(1, 10))
    def pause_a_task_midway(self, pick, stop):
        if letter := self._take_letter(pick, leaves_copy=False):
            self._drive(process := self.world.worker(letter), stop, "pause")
            self.world.pause_task(letter[0].message.task)
            process.run_to()

    @rule(pick=picks, stop=stops, fate=fates)
    def resume(self, pick, stop, fate):
        if process := one_of(self.world.living(), pick):
            self._drive(process, stop, fate)

    @rule(role=st.sampled_from(["sweeper", "relay", "search"]), stop=st.integers(1, 6), fate=fates)
    def run_loop(self, role, stop, fate):
        self._drive(getattr(self.world, role)(), stop, fate)

    @rule(stop=st.integers(1, 5), fate=st.just("finish") | fates)
    def wait_for_the_sweeper(self, stop=1, fate="finish"):
        self.world.pass_time(LEASE_TTL + 1)
        self.world.sweeper().run_to()
        self.world.pass_time(LEASE_TTL)
        self._drive(self.world.sweeper(), stop, fate)
        self.world.search().run_to()

    @rule(mishap=st.sampled_from(["flush", "eviction", "message lost"]), pick=picks)
    def upset_redis(self, mishap, pick):
        if mishap == "message lost":
            self._take_letter(pick, leaves_copy=False, arrives=False)
        else:
            self.world.lose_leases()
        if mishap == "flush":
            self.world.queue.lose_all()

    @rule(pick=picks, seconds=st.sampled_from([0, 3 * LEASE_TTL]))
    def go_without_redis(self, pick, seconds):
        letter = self._take_letter(pick, leaves_copy=False)
        self.world.leases.is_down = True
        if letter:
            self.world.worker(letter).run_to()
        self.world.pass_time(seconds)
        self.world.sweeper().run_to()
        self.resume(pick, None, "finish")
        self.world.relay().run_to()
        self.world.leases.is_down = False

    @rule(pick=picks, stop=st.integers(1, 3), fate=fates)
    def cancel(self, pick, stop, fate):
        if row := one_of([row for row in self.promises.rows.values() if not row.parent], pick):
            self._drive(self._canceller(row.key), stop, fate)

    @precondition(lambda self: self.workflows)
    @rule(rounds=st.integers(1, 3), seconds=st.sampled_from([0, SLEEP, TIME_OUT]))
    def let_workflows_go_on(self, rounds, seconds):
        """So that a short history can have its faults in a late step, or in an undo."""
        for _ in range(rounds):
            self.deliver_all()
            self.world.pass_time(seconds)

    @precondition(lambda self: self.workflows)
    @rule(
        pick=picks,
        stop=st.integers(1, 24),
        acts=st.lists(st.sampled_from(["signal", "cancel", "time"]), min_size=1, max_size=2),
        fate=st.just("finish") | fates,
    )
    def race_a_workflow(self, pick, stop, acts, fate):
        if letter := self._take_letter(pick, leaves_copy=False):
            self._drive(process := self.world.worker(letter), stop, "pause")
            for act in acts:
                if act == "time":
                    self.world.pass_time(TIME_OUT)
                elif act == "signal":
                    self.world.signaller(letter[0].key).run_to()
                elif self.world.module.once.operations.get(letter[0].key):
                    self._canceller(letter[0].key).run_to()
            self._drive(process, 1, fate)

    @precondition(lambda self: self.workflows)
    @rule(pick=picks, fate=fates)
    def upset_a_signal(self, pick, fate):
        self._drive(self.world.signaller(one_of(self.workflows, pick)), 1, fate)

    @rule(pick=picks, choice=picks, stop=st.integers(1, 2), fate=st.just("finish") | fates)
    def decide(self, pick, choice, stop, fate):
        """A person resolves, retries, reviews, or has reconcile asked; and never lies."""
        waiting = ("outcome_unknown", "failed", "awaiting_review")
        row = one_of([row for row in self.promises.rows.values() if row.state in waiting], pick)
        if row and (act := one_of(self._decisions(row), choice)):
            self._drive(self.world.person(act), stop, fate)

    @rule(node=nodes)
    def kill_node(self, node):
        self.world.kill_node(self.world.nodes[node])

    @rule(node=nodes, stop=st.integers(1, 4), fate=fates)
    def upset_a_report(self, node, stop, fate):
        node = self.world.nodes[node]
        self._drive(reporter := self.world.report(node), stop, "pause" if fate in DEATHS else fate)
        if fate in DEATHS and not reporter.dead:
            self.world.kill_node(node)

    @rule(node=nodes)
    def let_a_node_fall_silent(self, node):
        """It is given up, and later goes on with what it has prefetched."""
        self.world.pass_time(LEASE_TTL + 1, silent=self.world.nodes[node])
        self.world.search().run_to()

    def _canceller(self, key):
        self.promises.withdrawn.add(key)
        return self.world.person(partial(self.world.operations.cancel, key))

    def _retry(self, seen):
        self.world.starts.retried.add(seen.key.partition("#")[0])
        self.world.operations.retry(seen)

    def _let_stand(self, undo, resolve):
        self.promises.left_standing.add(undo.removesuffix("#undo"))
        resolve("not_applied")

    def _take_letter(self, pick, leaves_copy, arrives=True):
        """Out of its turn, unless it is the first."""
        letters = self.world.queue.letters
        if not letters:
            self.world.relay().run_to()
        if not letters:  # rather than do nothing
            self.send((pick, "enqueue", []))
            self.world.relay().run_to()
        if not letters:
            return None
        letter = one_of(letters, pick) if leaves_copy else letters.pop(pick % len(letters))
        if arrives:
            self.world.nodes[0].note_arrival(letter)
        return letter

    def _drive(self, process, stop, fate):
        process.run_to(None if fate == "finish" else stop)
        if process.dead:
            return
        if fate == "kill":
            self.world.kill(process)
        elif fate == "crash":
            self.world.crash(process)
        elif fate in (REFUSED, UNACKNOWLEDGED):
            process.mishap = fate
            process.run_to()
        else:
            if process.at == "uncommitted":  # it holds a lock; see PostgresWire
                process.run_to(1)
            if fate == "freeze":
                process.freeze()

    def _decisions(self, row):
        world, once = self.world, self.world.module.once
        if row.state == "awaiting_review":
            version = once.reviews.get(row.key).version
            verdicts = once.reviews.approve, once.reviews.deny
            return [partial(verdict, row.key, version, "on-call") for verdict in verdicts]
        seen = once.operations.get(row.key)
        is_undo = row.key.endswith("#undo")
        if row.state == "failed" and not is_undo:
            return [partial(self._retry, seen)]
        resolve = partial(world.operations.resolve, seen, by="on-call")
        applied = self.promises.effects_of(row)
        is_quiet = not any((row.parent or row.key) in process.keys for process in world.living())
        decisions = []
        if all(applied):
            decisions.append(partial(resolve, "applied", result={"receipt": row.key}))
        if is_quiet and not any(applied):
            let_stand = partial(self._let_stand, row.key, resolve)
            decisions.append(let_stand if is_undo else partial(resolve, "not_applied"))
        if len(applied) > 1 or (is_quiet and not any(applied)):
            decisions.append(partial(resolve, "run_again"))
        ask = partial(ask_reconcile, world.database, row.key, "on-call", task_has_one=True)
        return [*decisions, ask]
