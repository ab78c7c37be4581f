"""The sweeper's chore behind search and charts. It follows the event log, off every job's path."""

from ...models.admin import key_index, summaries
from ...models.postgres.database import Database

_EVENTS_AT_ONCE = 5_000
_BLOCKS_AT_ONCE = 40


def summarise(database: Database) -> bool:
    """One short transaction. True if there is more to do."""
    if not summaries.is_behind(database):
        return False
    with database.atomic() as transaction:
        if (progress := summaries.lock(transaction)) is None:
            return False
        position, unindexed = progress.position, progress.unindexed_blocks
        last = max(position, min(position + _EVENTS_AT_ONCE, progress.latest))
        found, blocks = summaries.add(transaction, position, last)
        if found < last - position:  # they were pruned unread, and may have been anyone's
            unindexed = progress.blocks
        left = max(0, unindexed - _BLOCKS_AT_ONCE)
        key_index.refresh(transaction, {*blocks, *range(left, unindexed)})
        summaries.advance(transaction, last, left)
    return last < progress.latest or left > 0
