"""What `doctor` asks Postgres."""

from typing import NamedTuple

from ..outbox import SENT
from ..postgres.statement import Executor, Statement, after


class ServerFacts(NamedTuple):
    version: str
    is_standby: bool
    is_read_only: bool
    fsync: str
    full_page_writes: str
    synchronous_commit: str
    synchronous_standby_names: str
    autovacuum: str
    replicas: int
    unlogged_tables: list[str]


_SETTINGS = ", ".join(f"current_setting('{name}')" for name in ServerFacts._fields[3:8])
# A role without pg_monitor sees that a replica is connected, but nothing about it.
_FACTS = Statement(f"""
    SELECT current_setting('server_version'), pg_is_in_recovery(),
        current_setting('default_transaction_read_only')::bool, {_SETTINGS}, (
            SELECT count(*) FROM pg_stat_replication WHERE state IS DISTINCT FROM 'backup'
                AND pid NOT IN (
                    SELECT active_pid FROM pg_replication_slots
                    WHERE slot_type = 'logical' AND active_pid IS NOT NULL
                )
        ), ARRAY(
            SELECT relname::text FROM pg_class
            WHERE relnamespace = '{{schema}}'::regnamespace AND relkind = 'r'
                AND relpersistence = 'u'
        )
""")
_LATE_RESULTS = Statement(f"""
    SELECT key FROM {{schema}}.events
    WHERE type = 'operation.late_result' AND at > {after("-%(within)s::float8")}
    GROUP BY key ORDER BY max(at) DESC
""")
_SENT_QUEUES = Statement(
    f"SELECT DISTINCT queue FROM {{schema}}.outbox WHERE state = {SENT} AND queue IS NOT NULL"
)
_VERSION = Statement("SELECT version_num FROM {schema}.onceproof_version")


def server_facts(executor: Executor) -> ServerFacts:
    return ServerFacts(*executor.run(_FACTS)[0])


def late_results(executor: Executor, within: float) -> list[str]:
    """Their keys, the latest first."""
    return [key for (key,) in executor.run(_LATE_RESULTS, within=within)]


def queues_sent_to(executor: Executor) -> set[str]:
    return {queue for (queue,) in executor.run(_SENT_QUEUES)}


def schema_version(executor: Executor) -> str:
    return str(executor.run(_VERSION)[0][0])
