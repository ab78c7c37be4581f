"""Whether anything new may begin in this attempt, and what must be recorded before it does."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

from ....models import operations, transitions
from ....models.operations import Record, Role
from ....models.postgres.database import Database
from ....models.postgres.statement import Executor
from ....models.states import State
from ...base.persistence import persistently
from ...coroutines.lines import current_line
from ...definitions.policy import stored_policy
from ...errors import OnceproofError
from ...operations import endings, leftovers
from ...operations.endings import Ending, Failure, Suspension
from ..receipt import Claim

T = TypeVar("T")


class Suspended(BaseException):
    """Ends the attempt, so that the body can go on later. `except Exception` lets it pass."""

    is_routine = True  # for the event loop, which logs any other error that a task is left with


class GivenUp(OnceproofError):
    """This attempt no longer holds its operation, so it may start no further step."""


class _Seen(NamedTuple):
    """An error that the body has been given."""

    step: Record
    error: BaseException
    line: object
    tasks: set["asyncio.Task[object]"]  # those that were running beside it


class Gate:
    """Once it has closed, it stays closed, whatever the body catches."""

    def __init__(self, database: Database, parent: Claim) -> None:
        self.ending: Failure | None = None
        self.refusal: GivenUp | None = None
        self._database = database
        self._parent = parent
        self._bodys_line = current_line()
        self._seen: dict[str, _Seen] = {}
        self._under_way = 0
        self._has_ended = False
        self._changed = threading.Condition()

    @property
    def is_on_the_bodys_line(self) -> bool:
        return current_line() is self._bodys_line

    def close(self, ending: Failure) -> None:
        with self._changed:
            self.ending = ending if self.ending is None else _together(self.ending, ending)

    def stop(self, ending: Failure) -> NoReturn:
        self.close(ending)
        raise Suspended(ending.suspension.reason or ending.text)

    def suspend(self, suspension: Suspension) -> NoReturn:
        self.stop(suspended(suspension))

    def saw(self, step: Record, error: BaseException) -> None:
        line = current_line()
        tasks = asyncio.all_tasks(line.get_loop()) if isinstance(line, asyncio.Task) else set()
        with self._changed:
            self._seen[step.key] = _Seen(step, error, line, tasks)

    def begin(self, write: Callable[[], T]) -> T:
        """Makes the write that begins a step or a wait, if the body may still go on."""
        with self._changed:
            if self._has_ended:
                self.give_up()
            if self.ending is None:
                self._pass_errors()
            if self.ending is not None:
                raise Suspended(self.ending.suspension.reason or self.ending.text)
            return persistently(write, self._parent.key)

    def explain_refusal(self) -> None:
        """After a write that was not made: raises if it is the parent that has changed."""
        key = self._parent.key
        parent = persistently(lambda: operations.read(self._database, key, lock=True), key)
        if not self._holds(parent):
            self.give_up()
        if parent and parent.cancel_requested and parent.undoing is None:
            self.suspend(Suspension())

    def give_up(self) -> NoReturn:
        self.refusal = GivenUp(
            f"Attempt {self._parent.attempt} of {self._parent.key!r} was given up."
        )
        raise self.refusal

    @contextmanager
    def under_way(self) -> Iterator[None]:
        with self._changed:
            self._under_way += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify_all()

    def end(self) -> None:
        """A step on another thread is not cut off by a wait, which would make it unknown."""
        with self._changed:
            self._has_ended = True
            self._changed.wait_for(lambda: self.ending is None or not self._under_way)

    def _pass_errors(self) -> None:
        """What begins now may make up for a step's error, so that step must never run again."""
        for seen in [it for it in self._seen.values() if self._goes_past(it)]:
            del self._seen[seen.step.key]
            step = persistently(partial(self._pass, seen.step), seen.step.key)
            if step is None:
                self.give_up()
            if not step.is_passed:  # it is unknown, or a person has decided about it
                self.close(suspended(Suspension()))

    def _goes_past(self, seen: _Seen) -> bool:
        """A step beside the one that failed does not: it knows nothing of the error."""
        line = current_line()
        if self._bodys_line in (line, seen.line):
            return True
        if isinstance(line, asyncio.Task):
            return line is seen.line or line not in seen.tasks
        return sys.exception() is seen.error

    def _pass(self, seen: Record) -> Record | None:
        with self._database.atomic() as transaction:
            if not self._holds(operations.read(transaction, self._parent.key, lock=True)):
                return None
            return _passed(transaction, seen) or operations.read(transaction, seen.key)

    def _holds(self, parent: Record | None) -> bool:
        return bool(parent and parent.state is State.RUNNING and parent.claim == self._parent.token)


def suspended(suspension: Suspension) -> Failure:
    return Failure(Ending.SUSPENDED, "", suspension=suspension)


def _passed(transaction: Executor, step: Record) -> Record | None:
    if step.in_doubt and step.role == Role.UNDOABLE:  # or nobody could tell whether to undo it
        return leftovers.stop(transaction, step, is_for_good=False)
    if step.state is State.FAILED:
        return transitions.pass_over(transaction, step)
    stop = endings.stopped(step.in_doubt, stored_policy(step.policy), None)
    return transitions.move(transaction, step, replace(stop, passes=stop.state is State.FAILED))


def _together(first: Failure, second: Failure) -> Failure:
    """Steps that were under way may each ask for a wait. The workflow wakes for the earliest."""
    if first.ending is not Ending.SUSPENDED or second.ending is not Ending.SUSPENDED:
        return second if first.ending is Ending.SUSPENDED else first
    both = first.suspension, second.suspension
    if any(each.reason is None for each in both):
        return suspended(Suspension())
    if held := [each for each in both if each.held_at]:
        return suspended(held[0])
    timed = [each for each in both if each.until is not None]
    earliest = min(timed, key=lambda each: each.until or 0, default=both[0])
    return suspended(replace(earliest, signals=both[0].signals + both[1].signals))
