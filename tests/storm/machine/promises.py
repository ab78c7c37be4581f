"""What must be true of a world: after every step, and once its faults have stopped."""

from collections import Counter

from psycopg.rows import namedtuple_row

from onceproof import KeyConflict, OperationFailed, OutcomeUnknown
from onceproof.jobs.errors import WrongArguments
from onceproof.jobs.execution.delivery import Debt, Verb
from storm.machine.timing import SLEEP
from storm.machine.world import WINDOW
from storm.truth import NOTHING_APPLIED, untruth
from storm.workflows import TIMED_OUT, wrong_hearing, wrong_undoing

FINAL = ("succeeded", "denied", "expired", "cancelled", "aborted")
LIVE = ("pending", "awaiting_review", "running")


class Promises:
    def __init__(self, world):
        self._world = world
        self._final = {}
        self.withdrawn = set()  # keys that someone has tried to take back
        self.left_standing = set()  # steps whose undo a person has waived
        self.rows = {}
        self.applied = Counter()

    def look(self):
        rows = self._read(
            "SELECT *, (SELECT count(*) FROM writes WHERE key = o.key) AS written,"
            " (SELECT min(turn) FROM writes WHERE key = o.key) AS turn"
            " FROM {schema}.operations o ORDER BY id"
        )
        self.rows = {row.key: row for row in rows}
        self.applied = self._world.provider.applied + Counter({r.key: r.written for r in rows})

    def effects_of(self, row):
        """Whether each effect of an operation or a step has been applied."""
        steps = [name for name in self._world.module.EFFECTS[row.task] if name and not row.parent]
        return [self.applied[row.key + step] > 0 for step in steps or [""]]

    def needs_a_person(self, step):
        if step.key.endswith("#undo"):
            return step.state in ("failed", "outcome_unknown") and not step.is_passed
        return step.state == "outcome_unknown" and step.task not in self._world.module.RECONCILED

    def check_always(self):
        self.look()
        assert not self._world.database.errors, "Postgres refused a statement"
        assert not self._world.crowded, "too many bodies ran under a concurrency key or a subject"
        twice = [key for key, times in self.applied.items() if times > 1]
        assert not twice, f"{twice} applied twice"
        self._world.starts.check(self._world.provider.turn_of)
        self._check_refusals()
        for key, ending in self._final.items():
            assert _ending(self.rows[key]) == ending, f"{key} changed after it was {ending[0]}"
        for row in self.rows.values():
            self._check_state(row)
            if row.parent is None and row.task in self._world.module.WORKFLOWS:
                self._check_workflow(row)
            if row.state in FINAL:
                self._final[row.key] = _ending(row)
        for (key, _), answers in self._world.answers.items():
            for answer in answers:
                self._check_answer(key, answer)

    def check_without_faults(self):
        world = self._world
        assert not world.copied, f"{world.copied} copied, though nothing went wrong"
        # The copies of a debounced run count as one.
        letters = {(it.ticket.line, it.held[0].name) for it in world.queue.letters if it.held}
        lines = Counter(line for line, _ in letters)
        assert max(lines.values(), default=0) <= WINDOW, f"a window overflowed: {lines}"

    def check_handed_back(self, letters):
        out = self._read(
            "SELECT key, task_id FROM {schema}.outbox WHERE state IN ('sent', 'taken')"
        )
        kept = {held.name for letter in letters for held in letter.held} & set(out)
        assert not kept, f"{kept} not handed back by a worker that stopped"

    def check_no_false_hold(self):
        holds = self._read("SELECT data ->> 'reason' FROM {schema}.events WHERE type = 'task.held'")
        assert ("restore",) not in holds, "a task was held, though nothing was restored"

    def unfinished(self):
        """What is still owed: endings, and answers."""
        self.look()
        owed = [
            f"{row.key} is {row.state}"
            for row in self.rows.values()
            if row.parent is None and (row.state in LIVE or row.due_at)
        ]
        messages = self._read("SELECT * FROM {schema}.outbox WHERE state <> 'kept'")
        return owed + [f"a message for {row.key} is {row.state}" for row in messages]

    def check_at_rest(self):
        world = self._world
        for key, task_id in world.acknowledged:
            assert world.answers[key, task_id], f"the caller {task_id} of {key} got no answer"
        for task in world.starts.unserved():
            run = [row for row in self.rows.values() if row.task == task][-1]
            is_excused = run.state != "succeeded" and run.key in self.withdrawn | world.cut_off
            assert is_excused, f"the last call of {task} was not served"
        successes = self._read("SELECT key FROM {schema}.events WHERE type = 'operation.succeeded'")
        succeeded = [key for key, row in self.rows.items() if row.state == "succeeded"]
        assert sorted(key for (key,) in successes) == sorted(succeeded), "each success is one event"
        for row in self.rows.values():
            assert row.state != "running", f"the step {row.key} was left running"
            if row.parent is None:
                # An answer that is marked as given before sends no chain or errback.
                answers = world.answers[row.key, row.task_id]
                told = {_told(answer) for answer in answers if answer.debt is not Debt.PAID}
                stands = "withdrawn" if row.state in NOTHING_APPLIED else row.state
                assert stands in told, f"{row.key} is {row.state}; its caller was told {told}"
            if row.task in world.module.WORKFLOWS:
                assert row.state != "outcome_unknown", f"{row.key} stays unknown, though settled"
            if row.task in world.module.RECONCILED:
                assert row.state != "outcome_unknown", f"{row.key} stays unknown despite reconcile"

    def _check_refusals(self):
        """A process that was cut off may not have told of one."""
        world = self._world
        excused = world.cut_off | world.starts.retried
        for key in world.provider.too_soon:
            assert key.partition("#")[0] in excused, f"{key} came back while it was throttled"
        for key in world.provider.declined.values():
            whole, state = key.partition("#")[0], self.rows[key].state
            if whole not in excused and not key.endswith("#undo"):
                due = ("running", "failed", *(NOTHING_APPLIED if whole in self.withdrawn else ()))
                assert state in due, f"{key} was declined, and is {state}"
                assert not self.applied[key], f"{key} was declined, and applied"

    def _check_state(self, row):
        world, whole = self._world, row.parent or row.key
        effects = {"#apology": world.module.APOLOGY.effect, **world.module.EFFECTS[row.task]}
        effect = effects[row.key.removeprefix(whole).removesuffix("#undo")]
        reason = untruth(row.state, row.maybe_applied, effect, self.effects_of(row))
        assert reason is None, f"{row.key}: {reason}"
        if row.state == "succeeded" and not row.key.endswith("#undo"):
            receipt = world.runtime.receipts.unpack(row.result_type, row.result)
            assert receipt == {"receipt": row.key}, f"{row.key} has a wrong receipt"
        if row.state in ("failed", "aborted"):
            causes = world.cut_off | {key.partition("#")[0] for key in world.provider.failed}
            if self._has_steps(row):
                causes |= self.withdrawn
                causes |= {key for key, it in world.provider.heard.items() if TIMED_OUT in it}
            assert whole in causes or effect == "transactional", f"{row.key} failed for no reason"
        if row.state == "outcome_unknown":
            doubts = world.cut_off | {k.partition("#")[0] for k in world.provider.left_in_doubt}
            doubts |= {k.partition("#")[0] for k in world.provider.failed if k.endswith("#undo")}
            assert effect != "transactional", f"{row.key} is transactional, and unknown"
            assert whole in doubts, f"{row.key} is unknown for no reason"

    def _check_workflow(self, row):
        world, provider = self._world, self._world.provider
        turns = provider.turn_of | {it.key: it.turn for it in self.rows.values() if it.written}
        applied = sorted((key for key in turns if key.startswith(f"{row.key}#")), key=turns.get)
        steps = world.module.WORKFLOWS[row.task]
        undoable = {f"{row.key}#{step.name}" for step in steps if step.has_undo}
        breaches = [
            *wrong_undoing(row.state, undoable - self.left_standing, applied),
            *wrong_hearing(world.signals[row.key], provider.heard[row.key]),
        ]
        if (apology := f"{row.key}#apology") in applied:
            later = applied[applied.index(apology) + 1 :]
            breaches += [f"{key} came after its apology" for key in later if "#undo" not in key]
        assert not breaches, f"{row.key}: {breaches}"
        assert provider.slept.get(row.key, SLEEP) >= SLEEP - 1e-6, f"{row.key} woke early"

    def _check_answer(self, key, answer):
        row, told = self.rows.get(key), _told(answer)
        is_refused = isinstance(answer.error, KeyConflict | WrongArguments)
        assert not is_refused, f"an equal call of {key} was refused"
        if told == "succeeded":
            assert answer.value == {"receipt": key}, f"a caller of {key} got a wrong result"
            assert row.state == "succeeded", f"{key} is {row.state}, but a caller got a result"
        elif told == "withdrawn" and answer.record:
            assert not any(self.effects_of(row)), f"{key} was applied, though called withdrawn"

    def _has_steps(self, row):
        return len(self._world.module.EFFECTS[row.task]) > 1

    def _read(self, query):
        cursor = self._world.connection.cursor(row_factory=namedtuple_row)
        return cursor.execute(query.format(schema=self._world.schema)).fetchall()


def _ending(row):
    return row.state, row.result, row.attempt


def _told(answer):
    if answer.verb is Verb.RETURN:
        return "succeeded"
    if isinstance(answer.error, OutcomeUnknown):
        return "outcome_unknown"
    if answer.record and answer.record.state == "aborted":
        return "aborted"
    is_withdrawn = isinstance(answer.error, OperationFailed) and answer.error.state != "failed"
    return "withdrawn" if is_withdrawn or answer.verb is Verb.REVOKE else "failed"
