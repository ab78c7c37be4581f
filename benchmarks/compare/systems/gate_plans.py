"""How much each statement at a gate reads, by EXPLAIN ANALYZE. All of it is rolled back."""

import itertools

import psycopg
from psycopg import sql

from onceproof.models.flow import gates, held_messages, starts
from onceproof.models.postgres.pool import _SESSION_SETTINGS
from onceproof.models.postgres.statement import Statement

from . import DATABASE_URL

_PARAMETERS = {
    "gate": "rate:tenant:busy",
    "key": "call:0",
    "task_id": "none",
    "revision": 1,
    "limit": 10,
    "is_counted": True,
    "within": 5,
    "also_running": False,
    "after": "",
    "owner": "call",
    "most": 200,
    "period": 1,
    "spacing": 1,
    "lead": 3600,
    "number": 1,
    "first": 1,
    "last": 9,
    "held": '[[1, "rate:tenant:busy", 200, 1]]',
    "taken_at": "now",
}


def most_rows_read():
    """By statement: the most rows that one of its scans has read, with either kind of plan."""
    statements = {
        f"{module.__name__.rpartition('.')[2]}.{name}": statement.numbered("onceproof")
        for module in (gates, held_messages, starts)
        for name, statement in vars(module).items()
        if isinstance(statement, Statement) and ".outbox" in statement.sql("onceproof")
    }
    most = dict.fromkeys(statements, 0)
    for name, kind in itertools.product(statements, ("generic", "custom")):
        text, parameters = statements[name]
        values = sql.SQL(", ").join(_PARAMETERS[each] for each in parameters)
        with psycopg.connect(DATABASE_URL) as connection:
            connection.execute(_SESSION_SETTINGS)
            connection.execute(f"SET plan_cache_mode = force_{kind}_plan")
            connection.execute(b"PREPARE it AS " + text)
            explain = sql.SQL("EXPLAIN (ANALYZE, FORMAT JSON) EXECUTE it({})").format(values)
            [plan] = connection.execute(explain).fetchone()[0]
            connection.rollback()
        most[name] = max(most[name], _rows_read(plan["Plan"]))
    return most


def _rows_read(node):
    rows = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
    return max([rows, *map(_rows_read, node.get("Plans", ()))])
