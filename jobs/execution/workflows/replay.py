"""What earlier attempts have recorded of a workflow, and how far this one has followed them."""

from collections import OrderedDict
from functools import partial

from ....models import operations, outlines, waits
from ....models.operations import Record, Role
from ....models.outlines import Outline
from ....models.postgres.database import Database
from ....models.states import State
from ....models.waits import Kind, Wait
from ...base.persistence import persistently
from ...definitions.keys import step_key, undo_key
from ...errors import InvalidCall
from ..receipt import Claim


class Replay:
    """Each lookup is from memory, so a replay costs two statements and is linear in its steps."""

    def __init__(self, database: Database, parent: Claim) -> None:
        self._database = database
        self._key = parent.key
        self._steps: dict[str, Outline] = {}
        self._waits: dict[tuple[str, str], Wait] = {}
        if parent.attempt > 1:
            persistently(partial(self._read, parent.token), parent.key)
        self._used: set[str] = set()
        ahead = {key: it.record for key, it in self._steps.items() if _is_finished(it.record)}
        # Not yet reached, and begun by the body itself, which must therefore reach them in order.
        self._in_order = OrderedDict.fromkeys(k for k, it in ahead.items() if not it.is_concurrent)
        self._to_undo = {key for key, step in ahead.items() if _is_to_undo(step)}
        self._has_undos = bool(self._to_undo)

    def _read(self, token: str) -> None:
        """A standby that lags would leave steps out. It lacks the claim, and refuses to lock."""
        database, key = self._database, self._key
        has_steps, its_waits = waits.under_claim(database, key, token) or (None, [])
        steps = outlines.steps(database, key, token) if has_steps else []
        if has_steps is None or (has_steps and not steps):
            with database.atomic() as transaction:
                operations.read(transaction, key, lock=True)
                steps, its_waits = outlines.steps(transaction, key), waits.of(transaction, key)
        self._steps = {it.record.key: it for it in steps}
        self._waits = {(it.kind, it.name): it for it in its_waits}

    def use(self, name: str, was: tuple[str, ...] = ()) -> str:
        """The step's key: its old one, if it has begun under an old name."""
        keys = [step_key(self._key, each) for each in (name, *was)]
        key = next((each for each in keys if each in self._steps), keys[0])
        taken = {keys[0], key, undo_key(key)}
        if not self._used.isdisjoint(taken):
            raise InvalidCall(
                f"The name {name!r} is used twice in {self._key!r}. Give each step, sleep and "
                "wait its own, for example with the id of what it handles."
            )
        self._used |= taken
        return key

    def step(self, key: str) -> Record | None:
        self._in_order.pop(key, None)
        self._to_undo.discard(key)
        if (outline := self._steps.get(key)) is None or not outline.result_left:
            return outline and outline.record
        return persistently(lambda: next(outlines.filled(self._database, [outline])), key)

    def wait(self, kind: Kind, name: str) -> Wait | None:
        wait = self._waits.get((kind, name))
        if wait is None or wait.data is not None or wait.data_type is None:
            return wait
        read = partial(waits.data_of, self._database, self._key, name)
        return wait._replace(data=persistently(read, self._key))

    def in_order_of_starting(self) -> list[str]:
        return list(self._steps)

    @property
    def passed_over(self) -> str | None:
        """The name of the first finished step that the body should have reached by now."""
        return next(map(self.name_of, self._in_order), None)

    @property
    def unreached_undo(self) -> str | None:
        """The name of a step that is to be undone, and whose `undo` only the body can give."""
        return self.name_of(min(self._to_undo)) if self._to_undo else None

    @property
    def short_of(self) -> str | None:
        """The name of a finished step that keeps a failure from undoing those before it."""
        return self.unreached_undo or (self.passed_over if self._has_undos else None)

    @property
    def has_reached_every_undo(self) -> bool:
        return not self._to_undo

    def name_of(self, key: str) -> str:
        return key.removeprefix(f"{self._key}#")


def _is_finished(step: Record) -> bool:
    """Or may be: under another name, it could be applied again."""
    return step.role != Role.UNDO and (
        step.state is State.SUCCEEDED or step.in_doubt or step.is_passed
    )


def _is_to_undo(step: Record) -> bool:
    return step.state is State.SUCCEEDED and step.role == Role.UNDOABLE
