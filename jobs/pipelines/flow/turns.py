"""Decides when a run begins: after the todos that it names, in order, and when there is room.

A run asks at its first step, which shows that a worker is free. One that must wait is parked in
Postgres, and called to ask again when it is at the front. Only workers decide, so no caller's
transaction ever holds the line.
"""

from ....models.pipelines import comments, line, runs, todos
from ....models.pipelines.line import Place
from ....models.pipelines.runs import RunRecord, Stage
from ....models.pipelines.todos import TodoRecord
from ....models.postgres.database import Database
from ....models.postgres.statement import Executor
from ..pipeline import Pipeline
from ..registry import Registry
from ..values import TodoState
from .dispatch import Dispatch

NEVER_DONE = (TodoState.CANCELLED, TodoState.DENIED, TodoState.EXPIRED)

_AT_ONCE = 200


class Turns:
    def __init__(self, database: Database, registry: Registry, dispatch: Dispatch) -> None:
        self._database, self._registry, self._dispatch = database, registry, dispatch

    def ask(self, pipeline: Pipeline, seen: RunRecord, todo: TodoRecord) -> bool:
        """Admits the run, or parks it. Safe to repeat."""
        if not (pipeline.takes_turns or todo.predecessors or seen.fenced):
            return True
        with self._database.atomic() as transaction:
            line.lock(transaction, pipeline.name)
            todos.read(transaction, todo.key, lock=True)
            run, todo = runs.read(transaction, seen.id) or (seen, todo)
            if run.ended_at or (run.round, run.stage) != (seen.round, Stage.PREPARE):
                return False
            if run.admitted:
                return True
            if pipeline.takes_turns:
                may_begin = any(each.run_id == run.id for each in _front(transaction, pipeline))
            else:
                before = line.predecessors(transaction, todo.predecessors or [])
                may_begin = all(each.state == TodoState.DONE for each in before)
            if not may_begin:
                runs.advance(transaction, run, run._replace(stage=Stage.QUEUED.value))
            else:
                runs.advance(transaction, run, run._replace(admitted=True))
                if todo.state == TodoState.OPEN:
                    todos.move(transaction, todo, TodoState.RUNNING.value)
            self._call(transaction, pipeline)
            return may_begin

    def call_next(self, pipeline: Pipeline) -> None:
        """A run that is parked at this very moment is left to the chore."""
        if pipeline.name in line.pipelines_with_parked_runs(self._database):
            self._call_atomically(pipeline)

    def _call_atomically(self, pipeline: Pipeline) -> bool:
        """True if more may be ready."""
        with self._database.atomic() as transaction:
            line.lock(transaction, pipeline.name)
            return self._call(transaction, pipeline) == _AT_ONCE

    def run_once(self) -> bool:
        """For when a run has ended, and as a chore. True if there may be more."""
        known = self._registry.all()
        waiting = line.pipelines_with_parked_runs(self._database) if known else []
        hopeless = line.hopeless(self._database, _AT_ONCE) if waiting else []
        for key in hopeless:
            self._give_up(key)
        more = [self._call_atomically(known[name]) for name in waiting if name in known]
        return bool(hopeless) or any(more)

    def _call(self, executor: Executor, pipeline: Pipeline) -> int:
        called = 0
        for place in _front(executor, pipeline):
            if called == _AT_ONCE:
                break
            is_free = place.is_parked and line.try_lock_todo(executor, place.run_id)
            if is_free and (found := runs.read(executor, place.run_id)):
                run, todo = found
                to = run._replace(stage=Stage.PREPARE.value, round=run.round + 1)
                self._dispatch.advance(executor, todo, run, to)
                called += 1
        return called

    def _give_up(self, key: str) -> None:
        with self._database.atomic() as transaction:
            todo = todos.read(transaction, key, lock=True)
            if todo is None or TodoState(todo.state).is_final:
                return
            before = line.predecessors(transaction, todo.predecessors or [])
            cause = next(each for each in before if each.state in NEVER_DONE)
            runs.end(transaction, runs.of_todos(transaction, [todo.id])[-1])
            todos.move(transaction, todo, TodoState.CANCELLED.value, {"after": cause.key})
            said = f"Cancelled: it was to start after {cause.key}, which is {cause.state}."
            comments.add(transaction, todo.id, said)


def _front(executor: Executor, pipeline: Pipeline) -> list[Place]:
    """The runs that may begin now."""
    if not pipeline.takes_turns:
        return line.front(executor, pipeline.name, None)
    active, idle = line.at_work(executor, pipeline.name)
    # A run that is under way and has no worker gets the next free one.
    if idle or (pipeline.max_active and active >= pipeline.max_active):
        return []
    return line.front(executor, pipeline.name, 1)
