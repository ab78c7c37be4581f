"""Run under pytest-django, with a database_url that is not Django's."""

import pytest
from django.db import transaction
from sqlalchemy import text

from apps.django_shop import once, tasks
from apps.django_shop.models import Credit
from onceproof import SetupError, current_operation

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_write_inside_a_block_is_refused_and_leaves_it_usable():
    with transaction.atomic():
        for write in (
            lambda: once.enqueue(tasks.send_receipt.s(1)),
            lambda: once.enqueue_many([tasks.send_receipt.s(1)]),
            lambda: once.publish(tasks.send_receipt.s(1)),
            lambda: once.todos.add("Count", pipeline="count"),
        ):
            with pytest.raises(SetupError, match="cannot commit together"):
                write()
        Credit.objects.create(refund_id=1, cents=1)
    assert once.operations.get("receipt:1") is None
    assert Credit.objects.count() == 1


def test_a_write_after_the_commit_is_taken():
    with transaction.atomic():
        transaction.on_commit(lambda: once.enqueue(tasks.send_receipt.s(2)))
    assert once.operations.get("receipt:2").state == "pending"


def test_a_body_that_writes_through_the_orm_fails():
    with pytest.raises(SetupError, match="cannot commit with its receipt"):
        tasks.credit(3, 5)
    assert once.operations.get("credit:3").state == "failed"
    assert not Credit.objects.exists()


def test_a_body_that_only_reads_through_the_orm_keeps_its_session():
    def script():
        return [Credit.objects.count(), current_operation().session.scalar(text("SELECT 1"))]

    tasks.scripts["read"] = script
    assert tasks.run_script("read") == [0, 1]
