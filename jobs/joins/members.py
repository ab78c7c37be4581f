"""Putting operations into a join, and reading them back. `models/joins.py` opens and closes one."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ...models import joins
from ...models.joins import Member
from ...models.postgres.statement import Executor
from ..errors import NotFound

_CHUNK = 5000
_PAGE = 1000
_PAGE_BYTES = 8 * 2**20


def add(executor: Executor, join_id: str, members: Iterable[tuple[str, int | None]]) -> int:
    """Takes (key, place), and returns how many places were free. A taken place keeps its member.

    Each operation must be recorded, under exactly that key, and may be in any state. Without a
    place it gets one of its own, in order of recording.
    """
    added, rest = 0, iter(members)
    with executor.atomic() as transaction:
        while chunk := list(islice(rest, _CHUNK)):
            joins.mark(transaction, [key for key, _ in chunk])
            count, missing = joins.add(transaction, join_id, chunk)
            if missing is not None:
                raise NotFound(f"There is no operation {missing!r} to wait for. Enqueue it first.")
            added += count
    return added


def replace(executor: Executor, join_id: str, place: int, key: str) -> None:
    """Puts the operation at that place, whether or not another is there."""
    with executor.atomic() as transaction:
        while (present := joins.key_at(transaction, join_id, place)) != key:
            if present is not None:
                joins.mark(transaction, [present])
                joins.remove(transaction, join_id, place, present)
            add(transaction, join_id, [(key, place)])


def in_order(executor: Executor, join_id: str) -> Iterator[Member]:
    """With their receipts. It holds one page at a time, bounded by rows and by bytes."""
    place = -1
    while page := joins.members(executor, join_id, place, _PAGE, _PAGE_BYTES):
        yield from page
        place = page[-1].place
