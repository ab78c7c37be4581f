"""Operations as people are shown them, also in a process that lacks the code of their tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...models import secret_parameters
from ...models.postgres.statement import Executor
from ..base.masking import SecretPositions, masked, masked_args
from ..base.sweeper import Chore
from ..snapshots import Operation

_AGAIN_AFTER = 60.0


class SecretArguments:
    def __init__(self, database: Executor, layouts: Callable[[], Mapping[str, str]]) -> None:
        """`layouts` gives the layout of each guarded task that this process has."""
        self._database = database
        self._layouts = layouts
        self._is_recorded = False

    def chore(self) -> Chore:
        return Chore("secret parameters", _AGAIN_AFTER, self._record)

    def hide(self, operations: Sequence[Operation]) -> list[Operation]:
        """By every layout that the task has had, since a call may be older than a deploy."""
        tasks = {each.task for each in operations if each.args}
        known = secret_parameters.of_tasks(self._database, tasks) if tasks else {}
        for task, layout in self._layouts().items():
            known.setdefault(task, []).append(layout)
        return [_hidden(each, known.get(each.task)) for each in operations]

    def _record(self) -> None:
        if not self._is_recorded:
            secret_parameters.add(self._database, self._layouts())
            self._is_recorded = True


def _hidden(it: Operation, layouts: list[str] | None) -> Operation:
    # Until a worker has named the parameters, any text among them may be a password.
    texts = {position for position, value in enumerate(it.args) if isinstance(value, str | bytes)}
    return replace(
        it,
        args=masked_args(it.args, texts if layouts is None else SecretPositions(layouts)),
        kwargs=masked(it.kwargs),
        result=masked(it.result),
        error=masked(it.error),
    )
