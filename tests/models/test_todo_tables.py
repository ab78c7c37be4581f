"""What the database itself refuses, whoever asks."""

import psycopg
import pytest

EVIDENCE = (
    "INSERT INTO {schema}.evidence (run_id, round, step, attempt, started_at, ended_at, findings) "
    "VALUES (%s, 1, 'verifier', 1, now(), now(), '')"
)
VERDICT = "INSERT INTO {schema}.verdicts VALUES (%s, %s, '')"
MOVE = "UPDATE {schema}.todos SET state = %s WHERE id = %s"


@pytest.fixture(scope="module")
def once(module_sandbox):
    return module_sandbox.load("apps.exports").once


@pytest.fixture
def sql(module_sandbox):
    return module_sandbox.sql


def test_a_todo_is_done_only_with_a_passing_verdict_of_its_own(once, sql):
    bare, failed, proven = (once.todos.add("Export", pipeline="export") for _ in range(3))
    sql(VERDICT, [failed.runs[0].id, False])
    with pytest.raises(psycopg.errors.CheckViolation, match="verifier's evidence"):
        sql(VERDICT, [proven.runs[0].id, True])
    sql(EVIDENCE, [proven.runs[0].id])
    sql(VERDICT, [proven.runs[0].id, True])
    sql(MOVE, ["done", proven.id])
    for todo in (bare, failed):
        with pytest.raises(psycopg.errors.CheckViolation, match="without a passing verdict"):
            sql(MOVE, ["done", todo.id])
    with pytest.raises(psycopg.errors.CheckViolation, match="from nothing to done"):
        sql("INSERT INTO {schema}.todos VALUES ('a', 0, 'k', 't', 'p', 'done', '')")


@pytest.mark.parametrize("state", ["open", "running", "failed"])
def test_a_final_state_is_final(once, sql, state):
    todo = once.todos.cancel(once.todos.add("Export", pipeline="export").key)
    with pytest.raises(psycopg.errors.CheckViolation, match="cannot go from cancelled"):
        sql(MOVE, [state, todo.id])


@pytest.mark.parametrize("table", ["evidence", "verdicts"])
@pytest.mark.parametrize("change", ["DELETE FROM %s", "UPDATE %s SET run_id = run_id"])
def test_evidence_and_verdicts_are_append_only(once, sql, table, change):
    run = once.todos.add("Export", pipeline="export").runs[0]
    sql(EVIDENCE, [run.id])
    sql(VERDICT, [run.id, False])
    with pytest.raises(psycopg.errors.CheckViolation, match="append-only"):
        sql(change % f"{{schema}}.{table}")


def test_a_todo_has_one_live_run(once, sql):
    todo = once.todos.add("Export", pipeline="export")
    with pytest.raises(psycopg.errors.UniqueViolation):
        sql(
            "INSERT INTO {schema}.runs (id, todo_id, number, feedback) VALUES ('r', %s, 2, '')",
            [todo.id],
        )
