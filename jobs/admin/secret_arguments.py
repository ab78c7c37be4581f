"""Operations as people are shown them, also in a process that lacks the code of their tasks."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...models import secret_parameters
from ...models.postgres.statement import Executor
from ..base.masking import SecretPositions, masked, masked_args, secrets_among
from ..base.redaction import Redactor
from ..base.sweeper import Chore
from ..snapshots import LEFT_OUT, Operation

_AGAIN_AFTER = 60.0


class SecretArguments:
    def __init__(self, database: Executor, layouts: Callable[[], Mapping[str, str]]) -> None:
        """`layouts` gives the layout of each guarded task that this process has."""
        self._database = database
        self._layouts = layouts
        self._is_recorded = False

    def chore(self) -> Chore:
        return Chore("secret parameters", _AGAIN_AFTER, self._record)

    def hide(
        self, operations: Sequence[Operation], whole: Operation | None = None
    ) -> list[Operation]:
        """By every layout that the task has had, since a call may be older than a deploy.

        `whole` is the operation that they all are, or are steps of.
        """
        tasks = {each.task for each in (*operations, whole) if each and each.args}
        known = secret_parameters.of_tasks(self._database, tasks) if tasks else {}
        for task, layout in self._layouts().items():
            known.setdefault(task, []).append(layout)
        return [_hidden(each, whole or each, known) for each in operations]

    def hide_in(self, values: Sequence[Any], whole: Operation) -> list[Any]:
        """Such as signals' data, which may repeat a secret argument as a result may."""
        as_results = [replace(whole, args=[], kwargs={}, result=value) for value in values]
        return [each.result for each in self.hide(as_results, whole)] if values else []

    def _record(self) -> None:
        if not self._is_recorded:
            secret_parameters.add(self._database, self._layouts())
            self._is_recorded = True


def _positions(it: Operation, layouts: list[str] | None) -> Container[int]:
    if layouts is not None:
        return SecretPositions(layouts)
    # Until a worker has named the parameters, any text among them may be a password.
    return {position for position, value in enumerate(it.args) if isinstance(value, str | bytes)}


def _hidden(it: Operation, call: Operation, known: Mapping[str, list[str]]) -> Operation:
    """`call` has the arguments that its result may repeat."""
    secrets = secrets_among(call.args, call.kwargs, _positions(call, known.get(call.task)))
    result = masked(it.result, Redactor(secrets))
    if call.kwargs == LEFT_OUT and not isinstance(result, int | float | None):
        result = dict(LEFT_OUT)  # nothing tells which of its texts are secret
    return replace(
        it,
        args=masked_args(it.args, _positions(it, known.get(it.task))),
        kwargs=masked(it.kwargs),
        result=result,
        error=masked(it.error),
    )
