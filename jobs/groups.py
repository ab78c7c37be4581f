"""Groups: operations that are counted under one key, with a call that follows them all."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..models import joins, operations, outbox_writes
from ..models.joins import GROUP, Join, id_of_group
from ..models.postgres.statement import Executor
from .definitions.keys import valid_key
from .errors import InvalidCall, InvalidKey, KeyConflict
from .joins import members
from .joins.firing import Handler
from .outbox.enqueue import Enqueuer, Submission
from .snapshots import Group, Operation, group_of


class Then(NamedTuple):
    key: str
    plain_key: str | None
    payload: str
    digest: str


class Thens(Protocol):
    """Stores the call that follows a group, and completes it with the counts."""

    def prepare(self, group: str, signature: object) -> Then: ...

    def is_same(self, digest: str, other: str) -> bool: ...

    def complete(self, payload: str, counts: dict[str, int]) -> Submission: ...


# Takes a join, and new members that may have replaced themselves, each with its queue.
FollowReplaced = Callable[[Executor, str, Mapping[str, str | None]], None]


class Groups:
    def __init__(self, database: Executor) -> None:
        self._database = database

    def get(self, key: str) -> Group | None:
        """Takes the same time at any size."""
        join = joins.read(self._database, id_of_group(group_key(key)))
        return group_of(join) if join else None


class Grouper:
    def __init__(self, enqueuer: Enqueuer, thens: Thens, follow_replaced: FollowReplaced) -> None:
        self._follow_replaced = follow_replaced
        self._enqueuer = enqueuer
        self._thens = thens
        self.handler = Handler(self._fire)

    def enqueue_many(
        self,
        executor: Executor,
        batch: Sequence[Submission],
        group: object,
        signature: object,
    ) -> list[Operation]:
        """Records or finds them, and makes them members. A `signature` closes the group."""
        if group is None:
            raise InvalidCall("then= follows a group. Name one with group=.")
        key = group_key(group)
        then = None if signature is None else self._thens.prepare(key, signature)
        id_ = id_of_group(key)
        with executor.atomic() as transaction:
            while (is_closed := joins.hold(transaction, id_, alone=then is not None)) is None:
                joins.open_join(transaction, id_, GROUP)
            if is_closed and then:
                self._check_repeat(transaction, key, then)
            found = self._enqueuer.enqueue_many(transaction, batch)
            keys = sorted(each.key for each in found)  # the order of locking
            if members.add(transaction, id_, ((each, None) for each in keys)) and is_closed:
                raise InvalidCall(
                    f"The group {key!r} is closed, since a call has given it `then`, and takes no "
                    "new member. Use another key. A task without a key makes a new one each time."
                )
            pairs = zip(found, batch, strict=True)
            if older := {it.key: call.new.message.queue for it, call in pairs if not it.created}:
                self._follow_replaced(transaction, id_, older)
            if then and not is_closed:
                _close(transaction, key, then)
        return found

    def _check_repeat(self, transaction: Executor, key: str, then: Then) -> None:
        join = joins.read(transaction, id_of_group(key))
        if not (join and join.digest and self._thens.is_same(join.digest, then.digest)):
            raise InvalidCall(
                f"The group {key!r} is closed, with another `then`. "
                "Repeat the call as it was, or use another key."
            )

    def _fire(self, transaction: Executor, join: Join, payload: str | None) -> str:
        assert payload is not None
        submission = self._thens.complete(payload, group_of(join).counts)
        try:
            return self._enqueuer.enqueue(transaction, submission).key
        except KeyConflict:
            # Its key was taken while the group ran. A worker logs that, and calls its errbacks.
            outbox_writes.add(transaction, submission.new.message, key=submission.new.key)
            return submission.new.key


def group_key(key: object) -> str:
    try:
        return valid_key(key)
    except InvalidKey as error:
        name = repr(key[:60]) if isinstance(key, str) else f"This {type(key).__name__}"
        raise InvalidKey(f"{name} cannot name a group. {error}") from None


def _close(transaction: Executor, key: str, then: Then) -> None:
    if first := operations.find(transaction, then.key, then.plain_key):
        raise KeyConflict(
            f"`then` of the group {key!r} would be the operation {first.key!r}, which exists, so "
            "it would never run. Pass it arguments that give another key."
        )
    joins.close(transaction, id_of_group(key), None, payload=then.payload, digest=then.digest)
