"""Real guards, relays and sweepers on real servers, with nothing running unless it is told to."""

import itertools
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from functools import partial
from unittest import mock

from onceproof import InvalidCall, NotFound, StaleDecision, Unavailable, current_operation
from onceproof.jobs.admin.operations import Operations
from onceproof.jobs.base import persistence
from onceproof.jobs.base.loops import Health
from onceproof.jobs.definitions.policy import Effect
from onceproof.jobs.execution import claim, guard, pack, sharing_pack
from onceproof.jobs.execution.attempt import Attempts
from onceproof.jobs.execution.delivery import Delivery, Verb
from onceproof.jobs.execution.workflows import steps
from onceproof.jobs.flow import pacing
from onceproof.jobs.flow import releases as gate_releases
from onceproof.jobs.liveness import heartbeats
from onceproof.jobs.liveness.recovery import CutOff, LeftReceipt, Recovery
from onceproof.jobs.operations.endings import RetryRequested
from onceproof.jobs.outbox import paces, relay, windows
from onceproof.jobs.outbox.relay import Relay
from onceproof.models import operations, outbox_holdings
from onceproof.models.states import State
from onceproof.tasks.sending.packing import Packer
from storm import deploy
from storm.machine import wires
from storm.machine.broker import Call, Letter, Queue
from storm.machine.node import Node
from storm.machine.process import Process, current, reach
from storm.machine.provider import Provider
from storm.machine.starts import Starts
from storm.machine.timing import LEASE_TTL, LONGEST_PAUSE, RETRY_DELAY

_TABLES = ("outbox", "events", "turns", "reviews", "heartbeats", "holders", "waits", "operations")
_TABLES += ("gates", "starts", "duplicates")
# `direct` is a task with durable=False, or a sender of the first release.
WAYS_TO_SEND = ("enqueue", "delay", "direct")
NODES = 2
WINDOW = 4  # so that a short history can fill one


class _HeldLoop:
    """A background thread that makes a pass only when time passes."""

    def __init__(self, name, run_once, _pause_on_error):
        self.health = Health(name)
        current().loops.append(run_once)

    def start(self):
        pass

    wake = start


class World:
    def __init__(self, sandbox, releases, connection, standby_connection):
        """`releases` has the app's module from before a deploy, and from after it."""
        self.module = module = releases[deploy.OLD]
        self.connection, self.schema = connection, sandbox.schema
        self._releases = releases
        self.deploy(senders=deploy.OLD, workers=[deploy.OLD])
        self.runtime = runtime = module.once._runtime
        self._redis_client = sandbox.redis
        sandbox.redis.flushdb()
        tables = ["writes", *(f"{sandbox.schema}.{table}" for table in _TABLES)]
        connection.execute(";".join(f"DELETE FROM {table}" for table in tables))

        self.clock = wires.Clock(connection, sandbox.redis)
        self.provider = module.provider = Provider(self.clock)
        self.starts = Starts(module, self.clock)
        self.standby = wires.Standby(standby_connection, runtime.database, self.clock)
        self.database = wires.PostgresWire(runtime.database, self.standby)
        self.leases = wires.WiredLeases(sandbox.redis)
        self.queue = Queue(self.leases, Packer(module.app, runtime.codec), self._note_copies)
        self.operations = Operations(
            self.database, runtime.receipts, 100, runtime.retention, dict, 30
        )
        self.processes = []
        self.cut_off = set()  # keys whose process was killed or frozen
        self.crowded = []  # bodies that started with no seat free
        self.copied = []  # messages that were published again while they waited
        self.answers = defaultdict(list)  # by key and task id, what Celery would have stored
        self.acknowledged = set()  # callers whose message Celery has taken off the broker for good
        self.signals = defaultdict(dict)  # by key and data, what `signal()` said, if anything
        self._idle = defaultdict(list)
        self._numbers = itertools.count(1)
        self._patches = ExitStack()
        for real in (claim, pack, steps, heartbeats, persistence, relay, windows, gate_releases):
            self._patches.enter_context(mock.patch.object(real, "time", self.clock))
        for real in (paces, sharing_pack):
            self._patches.enter_context(mock.patch.object(real, "time", self.clock))
        # Room for four packs would open the windows wider than any history.
        unwidened = mock.patch.object(windows.Windows, "_with_room_for_packs", lambda _, size: size)
        self._patches.enter_context(unwidened)
        self._patches.enter_context(mock.patch.object(pacing, "time", self.starts.time))
        self._patches.enter_context(mock.patch.object(heartbeats, "Loop", _HeldLoop))
        sizes = dict.fromkeys(("FIRST_SIZE", "_SMALLEST", "_LARGEST"), WINDOW)
        self._patches.enter_context(mock.patch.multiple(windows, **sizes, _MOST_FOR_OTHERS=0))
        self.nodes = [self._new_node() for _ in range(NODES)]

    def close(self):
        with self._patches:
            for process in self.living():
                process.kill()
        self.leases.close()
        self.standby.close()

    def living(self):
        self.processes = [process for process in self.processes if not process.dead]
        return list(self.processes)

    def deploy(self, senders, workers):
        """Each names a release. The workers' take turns."""
        self._senders, self._workers = senders, itertools.cycle(workers)

    def send(self, task, number, way, priority=None):
        module = self._module_of(task, self._senders)
        if task in self.module.DEBOUNCED:  # calls that a worker records come in no certain order
            number = self.starts.last_call[task] = next(self._numbers)
            way = "delay" if way == "direct" else way
        signature = deploy.signature(module.app, self._senders, task, number)
        signature.set(task_id=f"id{next(self._numbers)}", priority=priority)
        runtime = module.once._runtime
        if way == "enqueue":
            module.once.enqueue(signature)
        elif way == "delay":
            with runtime.sender.collecting() as sends:  # or it might publish to the real broker
                signature.apply_async()
            runtime.sender.commit(runtime.database, sends)
        else:
            new = runtime.composer.submission(signature).new
            self.queue.put(Letter([Call(new.key, new.message, is_recorded=False)]))

    def pause_task(self, task):
        if self.module.once.operations.pause(task, "on-call"):
            attempts = self.connection.execute(f"SELECT key, attempt FROM {self.schema}.operations")
            self.starts.paused[task] = dict(attempts.fetchall())

    def resume_task(self, task):
        self.starts.paused.pop(task, None)
        self.module.once.operations.resume(task, "on-call")

    def lose_leases(self):
        self._redis_client.flushdb()

    def pass_time(self, seconds, silent=None):
        """Every node then reports, but for a `silent` one."""
        for process in self.living():
            if self.clock.monotonic() + seconds - process.started_at > LONGEST_PAUSE:
                process.run_to()
        self.clock.advance(seconds)
        for process in self.living():
            if process.frozen:
                self.cut_off |= process.keys
            for run_once in () if process.frozen else process.loops:
                with suppress(Unavailable):
                    run_once()
        for node in self.nodes:
            if node is not silent:
                self.report(node).run_to()

    def stop_node(self, node):
        self._finish_report(node)
        node.stop()
        self._replace(node)

    def kill_node(self, node):
        for process in self.living():
            if process in (*node.pool, node.reporter):
                self.kill(process)
        self._replace(node)

    def kill(self, process):
        self.cut_off |= process.keys
        process.kill()

    def crash(self, process):
        """Only a pool process dies, so its worker's main process can act for it."""
        self.kill(process)
        self.report_death(process)

    def report_death(self, process):
        if not (letter := process.letter):
            return
        recovery, is_pack = Recovery(self.database, self.leases), len(letter) > 1
        if is_pack:
            unbegun = Letter(letter[process.begun :], letter.ticket)
            keys = [call.key for call in unbegun]
            recovery.release_unbegun(process.token, keys, has_ended=True)
            again = keys[1:]
            outbox_holdings.hand_back(
                self.database, unbegun.held, of_a_pack=True, to_pack_again=again
            )
            self._write_receipts_left(recovery, process)
        for call in letter[: process.begun][-1:] if is_pack else letter:
            key, task_id = call.key if call.is_recorded else None, call.message.task_id
            cut_off = CutOff(process.token, "it died", task_id, key, False, is_member=is_pack)
            if recovery.after_cut_off(cut_off):
                self.acknowledged.add((call.key, task_id))
            else:
                self.queue.put(Letter([call], letter.ticket, letter.priority))

    def _write_receipts_left(self, recovery, process):
        recovery.write_receipts_left(process.token, {k: it for k, (it, _) in process.left.items()})
        for key, (_, tell) in process.left.items():
            if operations.read(self.database, key).state is State.SUCCEEDED:
                tell()

    # Each of these returns a process that has not moved yet.

    def relay(self):
        return self._pass_of("relay", self._new_relay, Relay.run_once)

    def search(self):
        return self._pass_of("relay", self._new_relay, Relay.search)

    def sweeper(self):
        new = lambda: Recovery(self.database, self.leases)  # noqa: E731
        return self._pass_of("sweeper", new, Recovery.run_once)

    def report(self, node):
        def work():
            with suppress(Unavailable):
                node.report()

        self._finish_report(node)
        node.reporter = self._spawn("reporter", work)
        return node.reporter

    def person(self, act):
        def work():
            with suppress(Unavailable, StaleDecision, InvalidCall):
                act()

        return self._spawn("person", work)

    def signaller(self, key):
        def act():
            signals, data = self.signals[key], f"signal{next(self._numbers)}"
            signals[data] = None
            try:
                signals[data] = self.operations.signal(key, "paid", data)
            except (NotFound, StaleDecision):
                signals[data] = False

        return self.person(act)

    def worker(self, letter, withdrawn=None, node=None):
        release, node = next(self._workers), node or self.nodes[0]
        process = self._spawn("worker", lambda: self._work_on(letter, withdrawn, release, node))
        process.letter = letter
        node.note_arrival(letter)
        node.pool.append(process)
        return process

    def successor(self, dead):
        """The pool never heard that `dead` had accepted its request, and hands it on as it is."""
        process = self.worker(dead.letter)
        process.token = dead.token
        return process

    def _module_of(self, task, release):
        return self._releases[release] if task in deploy.KEYWORDS else self.module

    def _spawn(self, role, work):
        process = Process(f"{role}{next(self._numbers)}", work, self.clock.monotonic())
        self.processes.append(process)
        return process

    def _new_node(self):
        node = Node(f"node{next(self._numbers)}", self.database, self.queue)
        node.report()
        return node

    def _replace(self, node):
        self.nodes[self.nodes.index(node)] = self._new_node()

    def _finish_report(self, node):
        if node.reporter is not None:
            node.reporter.run_to()

    def _new_relay(self):
        return Relay(
            self.database,
            self.queue,
            LEASE_TTL,
            "relay",
            self.runtime.definition_of,
            self.runtime.receipts,
            packs=True,
        )

    def _pass_of(self, role, new, make_pass):
        """Relays and sweepers remember things between passes, unless they are killed."""
        instance = self._idle[role].pop() if self._idle[role] else new()

        def work():
            with suppress(Unavailable):
                make_pass(instance)
            self._idle[role].append(instance)

        return self._spawn(role, work)

    def _note_copies(self, letter):
        waiting = self.queue.letters + [each for node in self.nodes for each in node.reserve]
        names = {held.name for each in waiting for held in each.held}
        # A call that puts off a debounced run cannot take its message back from the broker.
        names -= {name for name in names if name[0].partition(":")[0] in self.module.DEBOUNCED}
        self.copied += [held.name for held in letter.held if held.name in names]

    def _work_on(self, letter, withdrawn, release, node):
        begin = lambda: wires.BreakableTransaction(self.runtime.database)  # noqa: E731
        attempts = Attempts(self.database, self.runtime.receipts, begin)
        attempts.at_checkpoint = lambda point, _key: reach(point)
        own_guard = guard.Guard(
            attempts,
            self.leases,
            self.runtime.replies,
            self.runtime.generation,
            self.runtime.definition_of,
        )
        try:
            deliveries = [self._delivery(call, withdrawn, release) for call in letter]
        except InvalidCall:
            return  # a direct call does not wait for a worker that fits: Celery fails the task
        try:
            if len(deliveries) == 1:
                deliveries[0].is_followed = True
                self._deliver(own_guard, deliveries[0])
            else:
                with closing(self._pack_of(own_guard, deliveries)) as together:
                    for delivery in deliveries:
                        current().begun += 1
                        self._deliver(own_guard, delivery, together)
        except Unavailable:
            node.rejected.append(letter)
            return
        own_guard.heartbeats.get().flush()
        with suppress(Unavailable):  # a real process would remember its claim for its next job
            own_guard.claims.witnesses.get().share()

    def _pack_of(self, own_guard, deliveries):
        members = [
            pack.Member(it.key, it.task_id, it.args, it.kwargs, bool(it.withdrawn))
            for it in deliveries
        ]
        shared = own_guard.attempts, own_guard.claims, own_guard.heartbeats.get()
        definition, token = deliveries[0].definition, current().token
        if sharing_pack.may_share_commits(definition):
            return sharing_pack.SharingPack(*shared, definition, members, token, lambda: True)
        may_trail = deliveries[0].args[0] % 3 > 0
        return pack.Pack(*shared, definition, members, token, lambda: True, may_trail=may_trail)

    def _deliver(self, own_guard, delivery, together=None):
        answer = own_guard.run(delivery, together)
        reach("answered")

        def tell():
            if answer.verb in (Verb.RETURN, Verb.RAISE, Verb.REVOKE):
                self.answers[delivery.key, delivery.task_id].append(answer)

        clear = partial(own_guard.acknowledge, delivery, answer, at_once=delivery.is_followed)
        for action in (tell, clear):
            together.trail.after_receipt(delivery.key, action) if together else action()
        if receipt := together and together.unwritten_receipt(delivery.key):
            current().left[delivery.key] = LeftReceipt(delivery.task_id, receipt), tell
        self.acknowledged.add((delivery.key, delivery.task_id))

    def _delivery(self, call, withdrawn, release):
        message = call.message
        task = self._module_of(message.task, release).app.tasks[message.task]
        definition = task._definition
        args, kwargs = self.runtime.codec.load_arguments(message.body)
        identify = partial(definition.identify, args, kwargs, None, message.task_id)
        return Delivery(
            definition=definition,
            key=call.key,
            identity=None if call.is_recorded else identify(),
            task_id=message.task_id,
            args=args,
            kwargs=kwargs,
            body=partial(self._body, task),
            message=lambda: message,
            token=current().token,
            withdrawn=withdrawn,
        )

    def _body(self, task, args, kwargs, retries):
        policy, process = task._definition.policy, current()
        identity = task._definition.identify(args, kwargs, None, process.name)
        self.starts.note_start(task.name, current_operation(), args[0])
        subject = identity.key if task.name in self.module.DEBOUNCED else None
        room = identity.concurrency_key or subject
        process.in_body_of = room
        together = [p for p in self.living() if p.in_body_of == room and not p.was_frozen]
        if room and len(together) > policy.concurrency_limit:
            self.crowded.append(identity)
        try:
            return task.run(*args, **kwargs)
        except TimeoutError as error:
            if policy.effect is Effect.AT_MOST_ONCE or retries >= policy.max_retries:
                raise
            raise RetryRequested(error, RETRY_DELAY) from None  # as autoretry_for does
        finally:
            process.in_body_of = None
