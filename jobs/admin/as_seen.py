"""Decisions that hold only for the version that a person was looking at."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...models import operations, reviews
from ...models.pipelines import runs
from ...models.pipelines.todos import TodoRecord
from ...models.postgres.database import Database
from ...models.reviews import ReviewRecord
from ..definitions.keys import stored_key
from ..errors import NotFound, StaleDecision
from ..pipelines.todos import existing
from ..pipelines.values import Todo, TodoState


class Seen(NamedTuple):
    """One version of an operation."""

    key: str
    task_id: str
    revision: int


def version_of(todo: Todo) -> str:
    return _version(todo, has_run=bool(todo.runs))


def _version(todo: Todo | TodoRecord, *, has_run: bool) -> str:
    """One that has been started stays open while it waits for its turn."""
    return f"{todo.state}@{todo.updated_at.timestamp():.6f}{'+' * has_run}"


@contextmanager
def unchanged_operation(database: Database, seen: Seen) -> Iterator[object]:
    """A session in which the operation is, and stays, as it was seen."""
    with database.explained(), database.engine.begin() as session:
        record = operations.read(database.on(session), stored_key(seen.key), lock=True)
        if record is None:
            raise NotFound(f"No operation has the key {seen.key!r}.")
        if (record.task_id, record.revision) != (seen.task_id, seen.revision):
            raise changed(seen.key, record.state)
        yield session


@contextmanager
def unchanged_todo(database: Database, key: str, version: str) -> Iterator[object]:
    """A session in which the todo has, and keeps, that version."""
    with database.explained(), database.engine.begin() as session:
        record = existing(executor := database.on(session), key, lock=True)
        has_run = bool(runs.of_todos(executor, [record.id]))
        if _version(record, has_run=has_run) != version:
            is_in_line = has_run and record.state == TodoState.OPEN
            raise changed(key, "started" if is_in_line else record.state)
        yield session


def open_review(database: Database, key: str, version: int) -> ReviewRecord:
    """`once.reviews` takes a repeat in silence, though the decision and the note are another's."""
    review = reviews.read(database, stored_key(key), version)
    if review is None:
        raise NotFound(f"{key!r} has no review with the version {version!r}.")
    if review.state != "open":
        by = f", by {review.decided_by}" if review.decided_by else ""
        raise StaleDecision(
            f"Version {version} of {key!r} is {review.state} already{by}, so nothing was changed."
        )
    return review


def changed(key: str, state: str) -> StaleDecision:
    return StaleDecision(
        f"{key!r} has changed since you looked at it, and is {state} now. Look again, then decide."
    )
