"""Run under pytest-django, with no database_url."""

import asyncio
import itertools
import os
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from django.db import IntegrityError, connection, transaction
from sqlalchemy import text

from apps.django_shop import app, once, tasks
from apps.django_shop.models import Credit
from onceproof import KeyConflict, OperationFailed, SetupError, current_operation

commits = pytest.mark.django_db(transaction=True, databases="__all__")
never_commits = pytest.mark.django_db
_numbers = itertools.count(1)


class Abort(Exception):
    pass


@pytest.fixture
def n():
    return next(_numbers)


def committed(query, *parameters):
    with psycopg.connect(
        os.environ["DJANGO_DATABASE_URL"], dbname=connection.settings_dict["NAME"]
    ) as other:
        query = query.format(schema=os.environ["ONCEPROOF_SCHEMA"])
        return [value for (value,) in other.execute(query, parameters)]


def committed_state(key):
    return next(iter(committed("SELECT state FROM {schema}.operations WHERE key = %s", key)), None)


def committed_cents(refund):
    return committed("SELECT cents FROM django_shop_credit WHERE refund_id = %s ORDER BY 1", refund)


def run(n, script):
    tasks.scripts[str(n)] = script
    return tasks.run_script(str(n))


def test_django_uses_the_driver_under_test():
    assert connection.Database.__name__ == os.environ["DJANGO_DRIVER"]


def test_settings_are_read_from_celerys_namespace():
    assert once._services.settings.max_batch == 77


def test_a_test_that_asked_for_no_database_cannot_enqueue():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        once.enqueue(tasks.send_receipt.s(0))


@commits
def test_enqueue_commits_with_the_block(n):
    with transaction.atomic():
        operation = once.enqueue(tasks.send_receipt.s(n))
        assert committed_state(operation.key) is None
    assert committed_state(operation.key) == "pending"
    assert abs(operation.created_at - datetime.now(UTC)) < timedelta(minutes=10)
    assert once.operations.get(operation.key).created_at == operation.created_at


@commits
def test_enqueue_outside_a_block_commits_at_once(n):
    assert committed_state(once.enqueue(tasks.send_receipt.s(n)).key) == "pending"


@commits
def test_a_group_commits_with_the_block(n):
    groups = "SELECT count(*) FROM {schema}.joins WHERE id = %s"
    with transaction.atomic():
        for _ in range(2):
            then = tasks.send_receipt.si(f"{n}then")
            once.enqueue_many([tasks.send_receipt.s(n)], group=str(n), then=then)
        assert committed(groups, f"group:{n}") == [0]
    assert committed(groups, f"group:{n}") == [1]
    assert once.groups.get(str(n)).counts["pending"] == 1


@commits
def test_every_write_rolls_back_with_the_block(n):
    kept = once.enqueue(tasks.send_receipt.s(f"{n}kept"))
    messages = committed("SELECT count(*) FROM {schema}.outbox")
    with transaction.atomic():
        once.enqueue(tasks.send_receipt.s(n))
        once.enqueue_many([tasks.send_receipt.s(f"{n}a"), tasks.send_receipt.s(f"{n}b")])
        once.publish(app.signature("plain", (n,)))
        once.todos.add("Count", pipeline="count", key=f"todo:{n}")
        assert once.operations.cancel(kept.key).state == "cancelled"
        transaction.set_rollback(True)
    assert committed("SELECT count(*) FROM {schema}.outbox") == messages
    assert once.todos.get(f"todo:{n}") is None
    assert committed_state(kept.key) == "pending"


@commits
def test_a_savepoint_takes_back_only_its_own_operations(n):
    with transaction.atomic():
        once.enqueue(tasks.send_receipt.s(f"{n}outer"))
        with transaction.atomic():
            once.enqueue(tasks.send_receipt.s(f"{n}inner"))
            transaction.set_rollback(True)
        once.todos.add("Count", pipeline="count", key=f"todo:{n}")
    assert committed_state(f"receipt:{n}outer") == "pending"
    assert committed_state(f"receipt:{n}inner") is None
    assert once.todos.get(f"todo:{n}").title == "Count"


@commits
def test_a_conflict_leaves_the_block_usable(n):
    once.enqueue(tasks.credit.s(n, 5))
    with transaction.atomic():
        with pytest.raises(KeyConflict):
            once.enqueue(tasks.credit.s(n, 9))
        with pytest.raises(KeyConflict):
            once.enqueue_many([tasks.send_receipt.s(n), tasks.credit.s(n, 9)])
        Credit.objects.create(refund_id=n, cents=1)
    assert committed_cents(n) == [1]
    assert committed_state(f"receipt:{n}") is None


@commits
def test_a_transaction_begun_by_hand_is_joined(n):
    transaction.set_autocommit(False)
    try:
        once.enqueue(tasks.send_receipt.s(f"{n}x"))
        tasks.credit(n, 5)
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert (committed_state(f"receipt:{n}x"), committed_state(f"credit:{n}")) == (None, None)


@commits
def test_a_block_on_another_database_alone_is_refused(n):
    with transaction.atomic(using="archive"), pytest.raises(SetupError, match="'archive'"):
        once.enqueue(tasks.send_receipt.s(n))
    assert committed_state(f"receipt:{n}") is None


@commits
def test_an_async_view_can_enqueue(n):
    operation = asyncio.run(once.enqueue_async(tasks.send_receipt.s(n)))
    assert committed_state(operation.key) == "pending"


@commits
def test_the_orm_and_what_the_body_enqueues_commit_with_the_receipt(n):
    assert [tasks.credit(n, 5), tasks.credit(n, 5)] == [5, 5]
    assert committed_cents(n) == [5]
    assert committed_state(f"credit:{n}") == "succeeded"
    assert committed_state(f"receipt:{n}") == "pending"


@commits
def test_a_body_that_raises_leaves_no_write(n):
    def script():
        Credit.objects.create(refund_id=n, cents=1)
        tasks.credit_by_session(n, 2)
        current_operation().session.commit()
        raise Abort

    with pytest.raises(Abort):
        run(n, script)
    assert (committed_cents(n), committed_state(f"script:{n}")) == ([], "failed")


@commits
def test_the_session_and_the_orm_share_one_transaction(n):
    def script():
        session = current_operation().session
        with transaction.atomic():
            tasks.credit_by_session(n, 1)
        with transaction.atomic():
            session.commit()
            Credit.objects.create(refund_id=n, cents=2)
        tasks.credit_by_session(n, 3)
        session.rollback()
        assert committed_cents(n) == []
        seen = Credit.objects.filter(refund_id=n).count()
        return [seen, session.scalar(text("SELECT jsonb_build_object('a', 1)"))]

    assert run(n, script) == [2, {"a": 1}]
    assert committed_cents(n) == [1, 2]


@commits
def test_a_body_that_broke_its_transaction_gets_no_receipt(n):
    def script():
        row = Credit.objects.create(refund_id=n, cents=1)
        with pytest.raises(IntegrityError):
            Credit.objects.create(id=row.id, refund_id=n, cents=2)

    with pytest.raises(transaction.TransactionManagementError):
        run(n, script)
    assert (committed_cents(n), committed_state(f"script:{n}")) == ([], "failed")


@commits
def test_a_callback_that_raises_after_the_commit_changes_nothing(n, caplog):
    def script():
        Credit.objects.create(refund_id=n, cents=1)
        transaction.on_commit(lambda: 1 / 0)
        return "done"

    assert run(n, script) == "done"
    assert committed_cents(n) == [1]
    assert "ZeroDivisionError" in caplog.text


@commits
def test_a_body_may_read_another_database_but_not_write_to_it(n):
    def script():
        Credit.objects.create(refund_id=n, cents=Credit.objects.using("archive").count())
        Credit.objects.using("archive").create(refund_id=n, cents=1)

    with pytest.raises(SetupError, match="wrote to Django's database 'archive'"):
        run(n, script)
    assert (committed_cents(n), Credit.objects.using("archive").count()) == ([], 0)
    Credit.objects.using("archive").create(refund_id=n, cents=1)


@commits
def test_a_transactional_call_inside_a_block_is_part_of_it(n):
    with transaction.atomic():
        assert [tasks.credit(n, 5), tasks.credit.apply((n, 5)).get()] == [5, 5]
        transaction.set_rollback(True)
    assert (committed_cents(n), committed_state(f"credit:{n}")) == ([], None)
    with transaction.atomic(), connection.cursor() as cursor:
        tasks.credit(n, 5)
        for setting, usual in {
            "synchronous_commit": "on",
            "idle_in_transaction_session_timeout": "0",
        }.items():
            cursor.execute("SELECT current_setting(%s)", [setting])
            assert cursor.fetchone() == (usual,)
    assert (committed_cents(n), committed_state(f"credit:{n}")) == ([5], "succeeded")


@commits
def test_no_rollback_forgets_an_outside_effect(n):
    with transaction.atomic():
        tasks.send_receipt(n)
        run(n, lambda: tasks.send_receipt(f"{n}nested"))
        transaction.set_rollback(True)
    assert committed_state(f"receipt:{n}") == committed_state(f"receipt:{n}nested") == "succeeded"


@commits
@pytest.mark.parametrize("task", [tasks.send_receipt, tasks.careful_credit], ids=["shared", "once"])
def test_delay_on_commit_waits_for_the_commit(n, task):
    def messages():
        return committed("SELECT count(*) FROM {schema}.outbox WHERE key LIKE %s", f"%:{n}")[0]

    before = messages()
    with transaction.atomic():
        task.delay_on_commit(n)
        task.apply_async_on_commit((n,))
        assert messages() == before
    assert messages() == before + 2


@commits
def test_delay_commits_by_itself_inside_a_block(n):
    with transaction.atomic():
        tasks.send_receipt.delay(n)
        assert committed_state(f"receipt:{n}") == "pending"
        transaction.set_rollback(True)
    assert committed_state(f"receipt:{n}") == "pending"


@never_commits
@pytest.mark.parametrize("cents", [5, 9])
def test_a_test_case_sees_its_own_operations_and_leaves_none_to_the_next(cents):
    assert once.enqueue(tasks.credit.s(0, cents)).created
    assert [operation.args for operation in once.operations.list(limit=1)] == [[0, cents]]
    assert [tasks.credit.apply((0, cents)).get(), tasks.credit(0, cents)] == [cents, cents]
    assert once.operations.get("credit:0").state == "succeeded"
    assert once.events.list(key="credit:0")[0].type == "operation.pending"
    assert list(Credit.objects.values_list("cents", flat=True)) == [cents]
    assert committed_state("credit:0") is None


@never_commits
def test_a_failure_in_a_test_case_is_recorded_and_replayed(n):
    def script():
        Credit.objects.create(refund_id=n, cents=1)
        raise Abort

    with pytest.raises(Abort):
        run(n, script)
    with pytest.raises(OperationFailed):
        run(n, script)
    assert not Credit.objects.exists()


@pytest.mark.parametrize(
    "_", [pytest.param("commits", marks=commits), pytest.param("held", marks=never_commits)]
)
def test_an_async_task_and_its_steps_see_the_tests_rows(n, _):
    Credit.objects.create(refund_id=n, cents=1)
    assert tasks.audit(n) == [2, 2, False]


@commits
def test_a_transactional_coroutine_is_refused_before_it_writes(n):
    with pytest.raises(SetupError, match="cannot be async"):
        run(n, lambda: Credit.objects.acreate(refund_id=n, cents=1))
    assert committed_cents(n) == []
