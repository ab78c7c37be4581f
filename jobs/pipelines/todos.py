"""`once.todos`: adding work that needs proof, and looking at it."""

import builtins
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from ...config.settings import Settings
from ...models import reviews
from ...models.pipelines import comments, evidence, runs, todos
from ...models.pipelines.runs import RunRecord, Stage
from ...models.pipelines.todos import TodoRecord
from ...models.postgres.database import Database
from ...models.postgres.statement import Executor
from ...models.states import State
from ..base.text import person, storable
from ..base.waiting import page_size, wait_for
from ..definitions.keys import valid_key
from ..errors import InvalidCall, NotFound, StaleDecision, Unavailable
from ..operations.withdrawal import withdraw
from .evidence import Role
from .flow.conclusion import cancel
from .flow.dispatch import Dispatch
from .flow.unserved import holdup_of
from .intake import Intake, Request, differences
from .judge.wording import short
from .requests import valid_test_names
from .storage import each_todo, evidence_of, run_of, todo_of, whole_todos
from .terms import valid_proof
from .values import Todo, TodoState
from .waiting import waits_for

logger = logging.getLogger("onceproof")


class Todos:
    def __init__(
        self,
        database: Database,
        intake: Intake,
        dispatch: Dispatch,
        settings: Settings,
        erase: Callable[[Executor, str, str | None], None],
    ) -> None:
        self._erase = erase
        self._database, self._intake = database, intake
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
        hidden_tests: Mapping[str, str] | None = None,
        after: Sequence[str] = (),
        base: str | None = None,
        proof: str | None = None,
        session: object = None,
    ) -> Todo:
        """Records a todo and starts it. The same key again returns the same todo, unchanged."""
        terms = (must_pass, may_break, hidden_tests, after, base, proof)
        new = self._intake.check(Request(title, pipeline, key, params, body, *terms))
        with self._database.on(session).atomic() as transaction:
            if added := self._intake.record(transaction, new):
                record, run = added
                waits = waits_for(transaction, record, run)
                return replace(todo_of(record), runs=[run_of(record, run)], waits_for=waits)
            first = existing(transaction, new.key)
            if differences(transaction, first, new):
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
                todo, holdup = self.get(key), holdup_of(self._database, key)
                waits = todo and todo.waits_for and f"It waits for {todo.waits_for}."
                if why := [str(each) for each in (waits, holdup) if each]:
                    raise TimeoutError(" ".join([str(error), *why])) from None
            raise

    def start(self, key: str, *, session: object = None) -> Todo:
        """Starts a follow-up that nobody has started. Any other todo is returned as it stands."""
        with self._database.on(session).atomic() as transaction:
            record = existing(transaction, key, lock=True)
            if _is_unstarted(transaction, record):
                # All that such a todo's comments can hold is why the one before it failed.
                said = [text for _, text, _ in comments.of_todos(transaction, [record.id])]
                self._begin(transaction, record, "\n".join(said))
            return _whole(transaction, key)

    def rejudge(
        self,
        key: str,
        by: str,
        may_break: Sequence[str] = (),
        proof: str | None = None,
        *,
        session: object = None,
    ) -> Todo:
        """Starts a failed todo's follow-up on the same commit, with no worker, and returns it.

        `may_break` adds to the todo's own, and `proof` replaces its proof. Safe to repeat.
        """
        names = valid_test_names(may_break, "may_break")
        terms = json.dumps({"by": person(by), "may_break": names, "proof": valid_proof(proof)})
        with self._database.on(session).atomic() as transaction:
            failed = existing(transaction, key)
            if failed.follow_up is None:
                instead = f" Name the todo that failed: {failed.follows}." if failed.follows else ""
                raise InvalidCall(
                    f"{key!r} is {failed.state}, and only a failed todo is judged again.{instead}"
                )
            follow_up = existing(transaction, failed.follow_up, lock=True)
            if follow_up.rejudging == terms:
                return _whole(transaction, follow_up.key)
            if not _is_unstarted(transaction, follow_up):
                raise StaleDecision(
                    f"{key!r} cannot be judged again: its follow-up {follow_up.key} has been "
                    f"taken up, and is {follow_up.state}. If that one fails, judge it again."
                )
            tried = runs.of_todos(transaction, [failed.id])
            made = [run for run in tried if run.head_commit not in (None, run.base_commit)]
            if not made:
                raise InvalidCall(
                    f"{key!r} left no commit to judge. Start its follow-up, {follow_up.key}."
                )
            said = f"{person(by)} had {short(made[-1].head_commit)} judged again, with no worker."
            comments.add(transaction, follow_up.id, said)
            self._begin(transaction, todos.rejudge(transaction, follow_up, terms), of=made[-1])
            return _whole(transaction, follow_up.key)

    def cancel(self, key: str, by: str | None = None, *, session: object = None) -> Todo:
        """Ends the todo and its commands. A Python worker that has begun is only asked to stop.

        One that is landing stays `running` until it is known whether its push was made.
        """
        by = None if by is None else person(by)
        with self._database.on(session).atomic() as transaction:
            record = existing(transaction, key, lock=True)
            if TodoState(record.state).is_final:
                return _whole(transaction, key)
            run = next(reversed(runs.of_todos(transaction, [record.id])), None)
            if run is None or run.stage != Stage.LAND:
                cancel(transaction, record, by, _stop(transaction, record, run, by) if run else "")
            elif runs.ask_to_cancel(transaction, run, by):
                said = "It is landing, and will be cancelled unless its push has been made."
                comments.add(transaction, record.id, said)
            return _whole(transaction, key)

    def forget(self, key: str, by: str | None = None, *, session: object = None) -> Todo:
        """Erases the text, output and diffs of one that has ended, and of its follow-ups.

        Its verdicts and hashes stay, and its key stays used. An open follow-up is cancelled.
        """
        executor = self._database.on(session)
        self._erase(executor, key, by)
        return _whole(executor, key)

    def _begin(
        self, executor: Executor, todo: TodoRecord, feedback: str = "", of: RunRecord | None = None
    ) -> None:
        if self._intake.first_state(todo.pipeline) is TodoState.RUNNING:
            todos.move(executor, todo, TodoState.RUNNING.value)
        self._dispatch.begin(executor, todo, feedback, of)


def _is_unstarted(executor: Executor, todo: TodoRecord) -> bool:
    return todo.state == TodoState.OPEN and not runs.of_todos(executor, [todo.id])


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
