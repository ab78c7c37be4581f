"""A worker's statements about the messages that it holds."""

import json
from collections.abc import Sequence
from datetime import datetime

from .outbox import (
    DUE,
    SENT,
    TAKEN,
    Held,
)
from .postgres.statement import (
    NEED_NOT_BE_DURABLE,
    NOW,
    WAKE_RELAYS,
    Executor,
    Statement,
    opaque,
)

_GIVEN = f"""given AS MATERIALIZED (
    SELECT m.*, (held ->> 2)::timestamptz AS taken_at
    FROM jsonb_array_elements({opaque("held", "text")}::jsonb) held, LATERAL (
        SELECT ctid AS place, since FROM {{schema}}.outbox
        WHERE key = held ->> 0 AND task_id = held ->> 1 AND (state IN ({SENT}, {TAKEN})) IS TRUE
        FOR UPDATE SKIP LOCKED
    ) m
)"""
_OF_GIVEN = f"ctid = ANY(ARRAY(SELECT place FROM given)) AND {NEED_NOT_BE_DURABLE}"
# If it has been sent again since, that copy may still be in the broker.
_HOLD = Statement(f"""
    WITH {_GIVEN}
    UPDATE {{schema}}.outbox SET holder = %(holder)s::text, state = CASE
        WHEN ctid = ANY(ARRAY(SELECT place FROM given WHERE taken_at = since)) THEN {TAKEN}
        ELSE state
    END
    WHERE {_OF_GIVEN} RETURNING key, task_id
""")
# This one waits for its locks: a row that it skipped would be held for as long as the worker lives.
_LET_GO = Statement(f"""
    WITH {_GIVEN.replace("SKIP LOCKED", "")}
    UPDATE {{schema}}.outbox
    SET holder = NULL, since = CASE WHEN state = {TAKEN} THEN {NOW} ELSE since END
    WHERE {_OF_GIVEN} AND holder = %(holder)s::text
""")
_LET_GO_OF_ALL = Statement(f"""
    UPDATE {{schema}}.outbox
    SET holder = NULL, since = CASE WHEN state = {TAKEN} THEN {NOW} ELSE since END
    WHERE state IN ({SENT}, {TAKEN}) AND holder = %(holder)s::text AND {NEED_NOT_BE_DURABLE}
""")
_HAND_BACK = Statement(f"""
    WITH {_GIVEN}
    UPDATE {{schema}}.outbox SET state = {DUE}, since = created_at, holder = NULL,
        line = CASE WHEN key <> ALL(%(to_pack_again)s::text[]) THEN line END
    WHERE {_OF_GIVEN} AND (revision = 1 OR NOT %(of_a_pack)s::bool)
    RETURNING {WAKE_RELAYS}::text
""")


def hold(executor: Executor, holder: str, held: Sequence[Held]) -> set[tuple[str, str]]:
    """The names of those that are now marked as its own."""
    return {(row[0], row[1]) for row in executor.run(_HOLD, holder=holder, held=_as_json(held))}


def let_go(executor: Executor, holder: str, held: Sequence[Held]) -> None:
    executor.run(_LET_GO, holder=holder, held=_as_json(sorted(held, key=lambda each: each.name)))


def let_go_of_all(executor: Executor, holder: str) -> None:
    executor.run(_LET_GO_OF_ALL, holder=holder)


def hand_back(
    executor: Executor,
    held: Sequence[Held],
    *,
    of_a_pack: bool = False,
    to_pack_again: Sequence[str] = (),
) -> None:
    """A member whose operation has changed, as by a claim that went back, is on its way already."""
    executor.run(
        _HAND_BACK, held=_as_json(held), of_a_pack=of_a_pack, to_pack_again=list(to_pack_again)
    )


def _as_json(held: Sequence[Held]) -> str:
    return json.dumps(held, default=datetime.isoformat)
