"""Adds a backlog: all of it or nothing, and safe to repeat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...models.pipelines import todos
from ...models.pipelines.todos import NewTodo
from ...models.postgres.statement import Executor
from ..errors import InvalidCall, NotFound
from .backlog_file import Row, WrongRow
from .intake import Intake, differences


class Imported(NamedTuple):
    """Keys, in the order in which the todos will begin."""

    added: list[str]
    existing: list[str]


def import_backlog(executor: Executor, intake: Intake, rows: Sequence[Row]) -> Imported:
    lines: dict[str, int] = {}
    checked: dict[str, NewTodo] = {}
    for line, request in rows:
        with _at(line):
            new = intake.check(request)
            if new.key in lines:
                raise InvalidCall(
                    f"Line {lines[new.key]} is the same todo, {new.key}. Give each its own key."
                )
        lines[new.key], checked[new.key] = line, new
    imported, in_order = Imported([], []), list(_in_order(checked, lines))
    with executor.atomic() as transaction:
        for new in in_order:
            with _at(lines[new.key]):
                is_added = intake.record(transaction, new) is not None
                first = None if is_added else todos.read(transaction, new.key)
                if first and (changed := differences(transaction, first, new)):
                    raise InvalidCall(
                        f"The todo {new.key} was added before, and differs in its {changed[0]}. "
                        "A todo's terms cannot change, so give this one a new key."
                    )
            (imported.added if is_added else imported.existing).append(new.key)
    return imported


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except (InvalidCall, NotFound) as error:
        raise WrongRow(line, error) from None


def _in_order(checked: dict[str, NewTodo], lines: dict[str, int]) -> Iterator[NewTodo]:
    """As in the file, but each after those that it names. graphlib would not keep the order."""
    placed: set[str] = set()
    for first in checked:
        path = {} if first in placed else {first: None}
        while path:
            key = next(reversed(path))
            named = checked[key].predecessors or ()
            due = next((each for each in named if each in checked and each not in placed), None)
            if due in path:
                cycle = [*list(path)[list(path).index(due) :], due]
                raise WrongRow(lines[key], f"`after` has a cycle: {' → '.join(cycle)}.")
            if due:
                path[due] = None
            else:
                path.popitem()
                placed.add(key)
                yield checked[key]
