"""SQL that is written once and runs on any connection, ours or a caller's.

Transitions are plain SQL because they run prepared, for every job. Write `{schema}` for the
schema and `%(name)s::type` for a parameter. Drivers disagree on JSON, so it travels as text.
"""

import re
from contextlib import AbstractContextManager
from typing import Any, Protocol

Row = tuple[Any, ...]
_PARAMETER = re.compile(r"%\((\w+)\)s")


class Statement:
    def __init__(self, sql: str) -> None:
        self._sql = sql
        self._by_schema: dict[str, str] = {}
        self._numbered: dict[str, tuple[bytes, list[str]]] = {}
        self._quiet: Statement | None = None

    @property
    def quiet(self) -> "Statement":
        """The same, without waking the relays."""
        self._quiet = self._quiet or Statement(
            self._sql.replace(WAKE_RELAYS, "''").replace(WAKE_JOINS, "''")
        )
        return self._quiet

    def sql(self, schema: str) -> str:
        try:
            return self._by_schema[schema]
        except KeyError:
            sql = self._sql.replace("{schema}", f'"{schema}"').replace("{channel}", f"'{schema}'")
            self._by_schema[schema] = sql
            return sql

    def numbered(self, schema: str) -> tuple[bytes, list[str]]:
        """As libpq takes it, and the names of $1, $2 and so on."""
        if schema not in self._numbered:
            names = list(dict.fromkeys(_PARAMETER.findall(self._sql)))
            sql = _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", self.sql(schema))
            self._numbered[schema] = sql.replace("%%", "%").encode(), names
        return self._numbered[schema]


class Executor(Protocol):
    def run(self, statement: Statement, /, **parameters: Any) -> list[Row]: ...

    def atomic(self) -> AbstractContextManager["Executor"]:
        """All or nothing: a transaction, or a savepoint inside one that is already open."""
        ...


# Postgres is the only clock. It is read through a function, so that tests can move it.
NOW = "{schema}.clock()"
WAKE_RELAYS = "pg_notify({channel}, '')"
WAKE_JOINS = "pg_notify({channel}, 'joins')"
# For bookkeeping whose loss in a crash only means that a message is sent once more.
NEED_NOT_BE_DURABLE = "set_config('synchronous_commit', 'off', true) IS NOT NULL"


def after(seconds: str) -> str:
    return f"{NOW} + make_interval(secs => {seconds})"


def opaque(name: str, type_: str) -> str:
    """A parameter that the planner cannot look into. Else it plans anew for each short list."""
    return f"(SELECT %({name})s::{type_})::{type_}"


def readable_time(column: str) -> str:
    """A sender may have stored one that lies, in this session's zone, past Python's last year."""
    return f"CASE WHEN {column} > '9999-12-01' THEN '9999-12-01' ELSE {column} END"
