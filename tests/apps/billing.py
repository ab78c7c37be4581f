"""An app whose provider has an outage: it takes some charges, and answers none."""

from celery import Celery

from onceproof import Onceproof, current_operation
from support.ledger import Ledger

app = Celery("billing")
once = Onceproof(app)
ledger = Ledger()


@once.task(key="charge:{order}")
def charge(order, cents):
    operation = current_operation()
    is_down = not (ledger.folder / "recovered").exists()
    if not is_down or order % 4 == 0:
        ledger.record(operation.key, provider_key=operation.idempotency_key)
    if is_down:
        raise TimeoutError("payments.example did not answer in 30 s")
    return {"charged": cents}
