"""`once.todos`: adding work that needs proof, and looking at it."""

import builtins
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from ...config.pipeline_file import PIPELINE_NAME, nearest
from ...config.settings import Settings
from ...models import reviews
from ...models.pipelines import comments, evidence, runs, todos
from ...models.pipelines.runs import RunRecord
from ...models.pipelines.todos import NewTodo, TodoRecord
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.text import person, storable
from ..base.waiting import page_size, wait_for
from ..definitions.keys import valid_key
from ..errors import InvalidCall, NotFound, Unavailable
from ..operations.withdrawal import withdraw
from .evidence import Role
from .flow.dispatch import Dispatch, new_id
from .flow.unserved import holdup_of
from .pipeline import Registry
from .requests import dump_request, valid_title
from .storage import each_todo, evidence_of, run_of, todo_of, whole_todos
from .values import Todo, TodoState

logger = logging.getLogger("onceproof")


class Todos:
    def __init__(
        self,
        database: Database,
        registry: Registry,
        dispatch: Dispatch,
        settings: Settings,
        erase: Callable[[Executor, str, str | None], None],
    ) -> None:
        self._erase = erase
        self._database, self._registry = database, registry
        self._dispatch, self._settings = dispatch, settings

    def add(
        self,
        title: str,
        pipeline: str,
        key: str | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        body: str = "",
        must_pass: Sequence[str] = (),
        may_break: Sequence[str] = (),
        session: object = None,
    ) -> Todo:
        """Records a todo and starts it. The same key again returns the same todo, unchanged."""
        todo_id, settings = new_id(), self._settings
        limits = {"limit": settings.max_argument_bytes, "depth": settings.max_argument_depth}
        new = NewTodo(
            todo_id,
            f"todo:{todo_id}" if key is None else valid_key(key),
            valid_title(title),
            self._known(pipeline),
            TodoState.RUNNING.value,
            dump_request(body, params, must_pass, may_break, **limits),
        )
        with self._database.on(session).atomic() as transaction:
            if record := todos.insert(transaction, new):
                run = self._dispatch.begin(transaction, record)
                return replace(todo_of(record), runs=[run_of(record, run)])
            first = existing(transaction, new.key)
            if first.erased_at is None and (first.title, first.pipeline, first.request) != (
                new.title,
                new.pipeline,
                new.request,
            ):
                logger.warning(
                    "The todo %r exists with another request, and stays as it is.", new.key
                )
            return whole_todos(transaction, [first])[0]

    def get(self, key: str) -> Todo | None:
        record = todos.read(self._database, valid_key(key))
        return whole_todos(self._database, [record])[0] if record else None

    def list(
        self,
        state: str | None = None,
        pipeline: str | None = None,
        since: datetime | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> builtins.list[Todo]:
        """Newest first. `since` is about creation; `after` is the last key of the page before."""
        limit = page_size(limit, self._settings.max_page)
        found = find(self._database, state, pipeline, since, limit, after)
        return list(each_todo(self._database, found))

    def wait(self, key: str, timeout: float | None = None) -> Todo:
        """The todo once its state is final; else `TimeoutError`, with nothing changed."""
        valid_key(key)

        def ended() -> Todo | None:
            state = todos.state_of(self._database, key)
            return self.get(key) if state and TodoState(state).is_final else None

        try:
            return wait_for(ended, timeout, f"The todo {key!r} has not ended")
        except TimeoutError as error:
            with suppress(Unavailable):
                if holdup := holdup_of(self._database, key):
                    raise TimeoutError(f"{error} {holdup}") from None
            raise

    def start(self, key: str, *, session: object = None) -> Todo:
        """Starts an `open` todo, such as a follow-up. Any other is returned as it stands."""
        with self._database.on(session).atomic() as transaction:
            record = existing(transaction, key, lock=True)
            if record.state == TodoState.OPEN:
                todos.move(transaction, record, TodoState.RUNNING.value)
                # All that an open todo's comments can hold is why the one before it failed.
                said = [text for _, text, _ in comments.of_todos(transaction, [record.id])]
                self._dispatch.begin(transaction, record, "\n".join(said))
            return _whole(transaction, key)

    def cancel(self, key: str, by: str | None = None, *, session: object = None) -> Todo:
        """Ends the todo and its commands. A Python worker that has begun is only asked to stop."""
        by = None if by is None else person(by)
        with self._database.on(session).atomic() as transaction:
            record = existing(transaction, key, lock=True)
            if not TodoState(record.state).is_final:
                comment = f"Cancelled by {by}." if by else "Cancelled."
                for run in runs.of_todos(transaction, [record.id])[-1:]:
                    comment += _stop(transaction, record, run, by)
                todos.move(transaction, record, TodoState.CANCELLED.value, {"by": by})
                comments.add(transaction, record.id, comment)
            return _whole(transaction, key)

    def forget(self, key: str, by: str | None = None, *, session: object = None) -> Todo:
        """Erases the text, output and diffs of one that has ended, and of its follow-ups.

        Its verdicts and hashes stay, and its key stays used. An open follow-up is cancelled.
        """
        executor = self._database.on(session)
        self._erase(executor, key, by)
        return _whole(executor, key)

    def _known(self, pipeline: object) -> str:
        """A process that defines no pipeline only adds todos, and cannot check their names."""
        if not isinstance(pipeline, str) or not PIPELINE_NAME.fullmatch(pipeline):
            raise InvalidCall(f"`pipeline` must be a pipeline's name, not {pipeline!r:.100}.")
        known = self._registry.all()
        if known and pipeline not in known:
            raise NotFound(f"There is no pipeline {pipeline!r}; {nearest(pipeline, known)}")
        return pipeline


def existing(executor: Executor, key: str, *, lock: bool = False) -> TodoRecord:
    record = todos.read(executor, valid_key(key), lock=lock)
    if record is None:
        raise NotFound(f"No todo has the key {key!r}.")
    return record


def find(
    database: Database,
    state: str | None,
    pipeline: str | None,
    since: datetime | None,
    limit: int,
    after: str | None,
    search: str | None = None,
) -> list[TodoRecord]:
    if state is not None and state not in list(TodoState):
        raise InvalidCall(f"{state!r} is not a state of a todo. They are: {', '.join(TodoState)}.")
    if not isinstance(since, datetime | None):
        raise InvalidCall(f"`since` must be a datetime, not {type(since).__name__}.")
    if after is not None:
        existing(database, after)
    query = todos.newest_first(
        state=state and str(state),
        pipeline=None if pipeline is None else storable(str(pipeline)),
        since=since and since.astimezone(),
        after=after,
        search=search and storable(search),
        limit=limit,
    )
    return [TodoRecord(*row) for row in database.query(query)]


def _whole(executor: Executor, key: str) -> Todo:
    return whole_todos(executor, [existing(executor, key)])[0]


def _stop(executor: Executor, todo: TodoRecord, run: RunRecord, by: str | None) -> str:
    """Ends a live run, and says what the comment must add. Commands notice by themselves."""
    work = (row for row in evidence.of_runs(executor, [run.id]) if row.step == Role.WORKER)
    pushed = [commit for row in work if (commit := evidence_of(todo, row).commit)]
    runs.end(executor, run, pushed[-1] if pushed else None)
    steps = evidence.operations_of(executor, run.id)
    for step in steps:
        if step.state == State.PENDING and not step.attempt:
            withdraw(executor, step.key, State.CANCELLED, by)
    if todo.state == TodoState.AWAITING_REVIEW and run.review_version:
        reason = "The todo was cancelled."
        reviews.close(executor, todo.key, run.review_version, "superseded", by, reason)
    if run.branch is not None:
        return ""
    workers = [each for each in steps if Role.of(each.step) is Role.WORKER and each.attempt]
    for operation in workers:
        if operation.state == State.RUNNING:
            withdraw(executor, operation.key, State.CANCELLED, by)
    return " A worker had begun, and what it does is not undone." if workers else ""
