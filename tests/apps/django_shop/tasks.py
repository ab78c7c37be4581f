from functools import partial

from celery import shared_task
from django.db import transaction
from sqlalchemy import text

from onceproof import OnceTask, current_operation
from support.ledger import Ledger

from .celery import once
from .models import Credit

ledger = Ledger()


class ShopTask(OnceTask):
    pass


@shared_task(base=ShopTask, key="receipt:{order_id}")
def send_receipt(order_id):
    ledger.record(f"receipt:{order_id}")


@shared_task(base=OnceTask, key="credit:{refund_id}", effect="transactional")
def credit(refund_id, cents):
    Credit.objects.create(refund_id=refund_id, cents=cents)
    once.enqueue(send_receipt.s(refund_id))  # all three commit with the receipt
    return cents


@once.task(key="careful:{refund_id}", effect="transactional", default_retry_delay=0)
def careful_credit(refund_id):
    Credit.objects.create(refund_id=refund_id, cents=1)
    transaction.on_commit(partial(ledger.record, f"committed:{refund_id}"))
    ledger.checkpoint(f"written:{refund_id}")
    Credit.objects.create(refund_id=refund_id, cents=2)


@once.task(key="script:{name}", effect="transactional")
def run_script(name):
    return scripts[name]()


scripts = {}


def credit_by_session(refund_id, cents):
    insert = text("INSERT INTO django_shop_credit (refund_id, cents) VALUES (:refund, :cents)")
    current_operation().session.execute(insert, {"refund": refund_id, "cents": cents})


once.pipeline("count", workers=[lambda assignment: None], verifier=lambda assignment, work: [])


@once.task(key="audit:{refund_id}", effect="steps")
async def audit(refund_id):
    op, mine = current_operation(), Credit.objects.filter(refund_id=refund_id)

    def add(step):
        Credit.objects.create(refund_id=refund_id, cents=2)

    await op.step_async("add", add, effect="transactional")
    return [
        await mine.acount(),
        await op.step_async("count", lambda step: mine.acount()),
        op.cancel_requested,
    ]
