"""A person's wish that `reconcile` be asked about an unknown outcome, now."""

from ...models import events, operations, transitions
from ...models.postgres.database import Database
from ...models.states import State
from ..base.text import person
from ..definitions.keys import stored_key
from ..definitions.policy import stored_policy
from ..errors import InvalidCall, NotFound, StaleDecision
from ..operations.leftovers import unsettled_steps


def ask_reconcile(database: Database, key: str, by: str, *, task_has_one: bool = False) -> None:
    """A worker does the asking. `task_has_one` is for a `reconcile` added since the attempt."""
    by = person(by)
    with database.atomic() as transaction:
        seen = operations.read(transaction, stored_key(key))
        whole = seen and operations.read(transaction, seen.parent or key, lock=True)
        record = operations.read(transaction, key)
        if record is None or whole is None:
            raise NotFound(f"No operation has the key {key!r}.")
        for each in (record, whole):
            if each.state is not State.OUTCOME_UNKNOWN:
                raise StaleDecision(f"{each.key!r} is {each.state}, so there is nothing to ask.")
        steps = [record] if record.parent else unsettled_steps(transaction, key)
        asked = [each for each in steps or [record] if stored_policy(each.policy).reconciles]
        if not asked and not (task_has_one and not steps):
            raise InvalidCall(f"{key!r} has no reconcile function. Find out, and resolve it.")
        # A step's `reconcile` exists only inside its parent's body.
        for each in {each.key: each for each in (*asked, whole)}.values():
            transitions.ask_again(transaction, each, 0.0)
        events.append(transaction, "operation.reconcile", key, {"task": record.task, "by": by})
