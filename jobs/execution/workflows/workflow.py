"""One attempt of a `steps` task: replays what is recorded, then goes on, or undoes it all."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any

from ....models import transitions
from ....models.operations import Record, Role
from ....models.states import State
from ....models.transitions import Claimant, NewStep
from ....models.waits import Kind, Wait
from ...base.finishing import finished
from ...base.persistence import persistently
from ...base.text import members
from ...coroutines.scope import has_other_tasks
from ...definitions.keys import step_key, undo_key
from ...errors import InvalidCall, NotApplied, SetupError
from ...operations import endings
from ...operations.endings import Ending, Failure, RetryRequested, Suspension
from ...operations.replies import Replies
from ..attempt import Attempts, Body
from ..context import CurrentOperation, current_key
from ..receipt import Claim
from .gate import Gate, Suspended, suspended
from .options import ErrorTypes, Step, Surroundings, step_of
from .replay import Replay
from .steps import Steps
from .waiting import Waiting

_TIME_FOR_OTHER_LINES = 5.0
_MOST_SKIPPED = 1_000


class Workflow:
    def __init__(
        self,
        attempts: Attempts,
        replies: Replies,
        parent: Claim,
        claimant: Claimant,
        not_applied_on: ErrorTypes,
        around: Surroundings,
        *,
        is_eager: bool,
    ) -> None:
        self._database = attempts.database
        self._parent = parent
        self._not_applied_on = not_applied_on
        self._replay = Replay(self._database, parent)
        self._gate = Gate(self._database, parent)
        self._steps = Steps(attempts, replies, self._gate, claimant, around, is_eager)
        self._waiting = Waiting(attempts, self._gate, parent, is_eager)
        # The body's own steps start nothing while it is undone, so undos have a gate of their own.
        self._undo_gate = Gate(self._database, parent)
        self._undos = Steps(attempts, replies, self._undo_gate, claimant, around, is_eager)
        self._undoable: dict[str, Step] = {}
        self._step_keys: set[str] = set()
        self._skipped = 0
        self._unawaited: str | None = None
        self._lock = Lock()

    @property
    def has_doubted_a_step(self) -> bool:
        return self._steps.has_doubted or self._undos.has_doubted

    @property
    def has_had_an_answer(self) -> bool:
        return self._steps.has_had_an_answer or self._undos.has_had_an_answer

    def run(self, body: Body, operation: CurrentOperation) -> Any:
        if self._parent.is_undoing:
            self._undo(self._collect_undos(body, operation))
        value = self._through(body, operation)
        # A body that was refused a step has not done its work, even if it has caught the error.
        if self._gate.refusal:
            raise self._gate.refusal
        self._stop_if_unawaited()
        if self._gate.ending:
            raise Suspended
        return value

    def classify(self, error: BaseException) -> Failure:
        ending = (self._undo_gate if self._parent.is_undoing else self._gate).ending
        if ending and (isinstance(error, Exception) or _is_suspension(error)):
            return ending
        if isinstance(error, ExceptionGroup):  # from a `TaskGroup` of steps
            return endings.gravest(map(self.classify, members(error)))
        cause = self._steps.meaning_of(error.cause) if isinstance(error, RetryRequested) else None
        failure = self._steps.meaning_of(error) or endings.classify(error, self._not_applied_on)
        if cause and cause.ending is Ending.REFUSED:
            failure = cause
        if (name := self._replay.short_of) and isinstance(error, Exception):
            why = f"{failure.text}. Nothing is undone, since it did not reach its step {name!r}"
            return replace(failure, text=why, keeps_steps=True)
        return failure

    def step(self, name: str, function: Body, given: Mapping[str, Any]) -> Any:
        parent = self._parent
        asked = step_key(parent.key, name)
        step = step_of(asked, function, given, parent.policy, self._not_applied_on)
        is_in_order = self._gate.is_on_the_bodys_line
        with self._lock:
            key = self._use(name, step.was)
            self._step_keys.add(key)
            record = self._replay.step(key)
            if step.undo:
                self._undoable[key] = step
        if record and step.undo and record.role is None:
            persistently(partial(transitions.note_undoable, self._database, key), key)
        if record is None and step.is_added and self._skips():
            return None
        if record is None and is_in_order and not step.is_added:
            self._stop_if_code_has_changed(name)
        new = NewStep(key, parent.key, Role.UNDOABLE.value if step.undo else None, not is_in_order)
        with self._letting_other_lines_catch_up(), self._gate.under_way():
            return self._steps.run(new, step, record)

    def sleep(self, name: str, duration: object) -> None:
        recorded = self._wait(Kind.SLEEP, name)
        if recorded or not self._skips():
            with self._letting_other_lines_catch_up():
                self._waiting.sleep(name, duration, recorded)

    def wait_for(self, name: str, timeout: object) -> Any:
        recorded = self._wait(Kind.SIGNAL, name)
        is_over = recorded is not None and recorded.is_over
        if not is_over and (not self._gate.is_on_the_bodys_line or has_other_tasks()):
            raise SetupError(
                f"The wait for {name!r} cannot run beside other work, which it would hold up for "
                "good. Wait in the body itself, when its other tasks have ended. For one of "
                "several things, wait for one signal whose data says which."
            )
        if not (recorded and recorded.begun_at) and self._skips():
            return None
        with self._letting_other_lines_catch_up():
            return self._waiting.wait_for(name, timeout, recorded)

    def note_unawaited(self, call: str) -> None:
        """The garbage collector calls this, so it takes no lock."""
        self._unawaited = self._unawaited or call

    def _stop_if_unawaited(self) -> None:
        if self._unawaited and self._gate.ending is None:
            why = f"{self._unawaited} was never awaited. Add the `await`, then retry the operation."
            self._gate.stop(Failure(Ending.STUCK, why, keeps_steps=True))

    def _wait(self, kind: Kind, name: str) -> Wait | None:
        with self._lock:
            self._use(name)
            return self._replay.wait(kind, name)

    def _use(self, name: str, was: tuple[str, ...] = ()) -> str:
        if (inside := current_key()) in self._step_keys:
            raise SetupError(
                f"{name!r} cannot begin inside the step {inside!r}, which a replay skips. "
                "Move it to the task's body."
            )
        self._stop_if_unawaited()
        return self._replay.use(name, was)

    def _through(self, body: Body, operation: CurrentOperation) -> Any:
        try:
            return finished(body(operation))
        finally:
            self._gate.end()

    def _stop_if_code_has_changed(self, name: str) -> None:
        if self._gate.ending is None and (old := self._replay.passed_over):
            why = (
                f"Its code has changed, or goes by something outside its steps: the step {name!r} "
                f"would start, but the body has not reached {old!r}, which an earlier run did. If "
                f"that was only renamed, give the step was={old!r}; if this one is new, "
                "added=True. Then retry the operation."
            )
            self._gate.stop(Failure(Ending.STUCK, why, keeps_steps=True))

    # Undoing. An `undo` exists only inside the body, so that is replayed as far as it had come.

    def _collect_undos(self, body: Body, operation: CurrentOperation) -> BaseException | None:
        """Returns what the body raised, which is the first caller's answer."""
        self._gate.close(suspended(Suspension()))
        try:
            self._through(body, operation)
        except BaseException as error:
            if _is_suspension(error):
                return None
            if not isinstance(error, Exception):
                raise
            return error.cause if isinstance(error, RetryRequested) else error
        return None

    def _skips(self) -> bool:
        """What was put before finished steps must not keep the replay from reaching them."""
        is_in_the_way = self._parent.is_undoing and self._gate.is_on_the_bodys_line
        if is_in_the_way and self._replay.passed_over and self._skipped < _MOST_SKIPPED:
            self._skipped += 1
            return True
        return False

    @contextmanager
    def _letting_other_lines_catch_up(self) -> Iterator[None]:
        """The first branch to raise would end the others before they have given their undos."""
        try:
            yield
        except (Exception, Suspended):
            if self._parent.is_undoing and not self._gate.is_on_the_bodys_line:
                until = time.monotonic() + _TIME_FOR_OTHER_LINES
                while not self._replay.has_reached_every_undo and time.monotonic() < until:
                    time.sleep(0.01)
            raise

    def _undo(self, cause: BaseException | None) -> None:
        gate = self._undo_gate
        if name := self._replay.unreached_undo:
            raised = f" It raised {endings.classify(cause, ()).text}." if cause else ""
            why = (
                f"The body no longer reaches its step {name!r}, whose undo it must give.{raised} "
                "Mend the code and run it again, or settle it as not applied to leave what stands."
            )
            gate.stop(Failure(Ending.STUCK, why))
        for key in reversed(self._replay.in_order_of_starting()):
            record = self._replay.step(key) if key in self._undoable else None
            if record and record.state is State.SUCCEEDED:
                self._undo_step(record, self._undoable[key])
        gate.stop(Failure(Ending.UNDONE, "", cause))

    def _undo_step(self, done: Record, step: Step) -> None:
        def undo(its_step: CurrentOperation) -> None:
            assert step.undo is not None
            try:
                result = self._undos.result(done.key, done.result_type, done.result)
            except InvalidCall as error:
                raise NotApplied(error, retry=False) from None
            finished(step.undo(its_step, result))

        new = NewStep(undo_key(done.key), self._parent.key, Role.UNDO.value, False)
        self._step_keys.add(new.key)
        record = self._replay.step(new.key)
        if record and (record.is_passed or record.state is State.SUCCEEDED):
            return
        try:
            self._undos.run(new, step.as_undo(undo), record)
        except Exception as error:
            if self._undos.meaning_of(error):  # its row says that a person is needed
                self._undo_gate.close(suspended(Suspension()))
            raise


def _is_suspension(error: BaseException) -> bool:
    """A task group wraps it, perhaps with the errors of other branches."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_suspension, error.exceptions))
    return isinstance(error, Suspended)
