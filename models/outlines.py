"""Reading many operations: first without their large arguments and results, then those."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .operations import COLUMNS, Record
from .postgres.statement import NOW, Executor, Row, Statement, opaque, readable_time
from .slices import SMALL_BYTES, slices

_PAYLOADS = ("arguments", "result")
_KEYS_AT_ONCE = 1_000


class Outline(NamedTuple):
    """In `record`, a value that was left behind is empty. Its size is here; any other's is 0."""

    record: Record
    arguments_left: int
    result_left: int

    @classmethod
    def of(cls, row: Row) -> "Outline":
        return cls(Record.of(row), *row[-2:])


def _if_large(column: str, then: str, otherwise: str) -> str:
    # Postgres knows a value's length without reading it.
    return f"CASE WHEN octet_length({column}) > {SMALL_BYTES} THEN {then} ELSE {otherwise} END"


def columns(now: str = NOW) -> list[str]:
    """What `Outline.of` takes."""
    special = {"due_at": readable_time("due_at"), **{c: _if_large(c, "''", c) for c in _PAYLOADS}}
    stored = (special.get(column, column) for column in COLUMNS.split(", "))
    return [*stored, now, *(_if_large(c, f"octet_length({c})", "0") for c in _PAYLOADS)]


OUTLINE = ", ".join(columns())

_OF_KEYS = f"FROM {{schema}}.operations WHERE key = ANY({opaque('keys', 'text[]')})"
_BY_KEYS = Statement(f"SELECT {OUTLINE} {_OF_KEYS}")
_STEPS = Statement(f"""
    WITH steps AS MATERIALIZED (
        SELECT * FROM {{schema}}.operations WHERE parent = %(key)s::text AND (
            %(token)s::text IS NULL
            OR (SELECT claim FROM {{schema}}.operations WHERE key = %(key)s::text) = %(token)s::text
        )
    )
    SELECT {OUTLINE} FROM steps ORDER BY id
""")
_IN_USE = Statement(f"SELECT key {_OF_KEYS}")
_LEFT_BEHIND = Statement(f"""
    SELECT key, arguments_type, CASE WHEN key = ANY(%(for_arguments)s::text[]) THEN arguments END,
        result_type, CASE WHEN key = ANY(%(for_result)s::text[]) THEN result END
    {_OF_KEYS}
""")


def in_use(executor: Executor, keys: list[str]) -> set[str]:
    return {key for (key,) in executor.run(_IN_USE, keys=keys)} if keys else set()


def steps(executor: Executor, key: str, token: str | None = None) -> list[Outline]:
    """In the order in which they began. With a `token`, none unless the parent has that claim."""
    return [Outline.of(row) for row in executor.run(_STEPS, key=key, token=token)]


def each_record(executor: Executor, keys: list[str]) -> Iterator[Record]:
    """Those that exist, in no order."""
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        rows = executor.run(_BY_KEYS, keys=keys[first : first + _KEYS_AT_ONCE])
        yield from filled(executor, map(Outline.of, rows))


def filled(executor: Executor, outlines: Iterable[Outline]) -> Iterator[Record]:
    """In order. A stored value changes only by erasure, so it still belongs to its outline."""
    for some in slices(outlines, lambda it: it.arguments_left + it.result_left):
        values = _left_behind(executor, some)
        for outline in some:
            record, arguments_left, result_left = outline
            arguments_type, arguments, result_type, result = values.pop(record.key, (None,) * 4)
            if arguments_left:
                record = record._replace(arguments_type=arguments_type, arguments=arguments)
            if result_left:
                record = record._replace(result_type=result_type, result=result)
            yield record


def _left_behind(executor: Executor, outlines: list[Outline]) -> dict[str, Row]:
    for_arguments = [it.record.key for it in outlines if it.arguments_left]
    for_result = [it.record.key for it in outlines if it.result_left]
    if not (keys := for_arguments + for_result):
        return {}
    rows = executor.run(_LEFT_BEHIND, keys=keys, for_arguments=for_arguments, for_result=for_result)
    return {row[0]: row[1:] for row in rows}
