"""A checkout that waits for its payment's webhook, and undoes itself if the order cannot go out.

    export SERVICES_URL=https://services.example.com WEBHOOK_SECRET=...
    celery -A checkout:app worker
    uvicorn checkout:api
    python -c "import checkout; checkout.checkout.delay(7, 1200)"

`SERVICES_URL` stands for your warehouse and your payment provider. Both take an Idempotency-Key.
"""

import hmac
import os
from typing import Annotated, Literal

import httpx
from celery import Celery
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel

from onceproof import NotApplied, NotFound, Onceproof, StaleDecision, current_operation

WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"].encode()
THREE_DAYS = 3 * 86_400
# A repeat carries the same key, so each step, and each undo, may be retried after any outage.
RETRIED = {
    "effect": "idempotent",
    "autoretry_for": (httpx.HTTPError,),
    "max_retries": 8,
    "retry_backoff": True,
}

api = FastAPI()
app = Celery("checkout")
once = Onceproof(app)
services = httpx.Client(base_url=os.environ["SERVICES_URL"], timeout=20)


def post(step, path, **body):
    reply = services.post(path, json=body, headers={"Idempotency-Key": step.idempotency_key})
    if reply.status_code in (400, 402, 404, 422):
        raise NotApplied(f"{path} answered {reply.status_code}: {reply.text}", retry=False)
    return reply.raise_for_status().json()["id"]


@once.task(key="checkout:{order_id}", effect="steps")
def checkout(order_id, cents, pay_within=THREE_DAYS):
    op = current_operation()
    reservation = op.step(
        "reserve",
        lambda step: post(step, "/reservations", order=order_id),
        undo=lambda step, reserved: post(step, "/releases", order=order_id, reservation=reserved),
        **RETRIED,
    )
    # A reversal closes the payment and refunds what has come, so money that is late goes back too.
    op.step(
        "ask for payment",
        lambda step: post(step, "/payments", order=order_id, cents=cents),
        undo=lambda step, payment: post(step, "/reversals", order=order_id, payment=payment),
        **RETRIED,
    )
    try:
        status = op.wait_for("payment", timeout=pay_within)  # no worker is held meanwhile
    except TimeoutError:
        status = "not made in time"
    if status != "paid":
        raise NotApplied(f"the payment was {status}", retry=False)  # reverse, then release
    return op.step(
        "ship",
        lambda step: post(step, "/shipments", order=order_id, reservation=reservation),
        **RETRIED,
    )


class Payment(BaseModel):
    order: int
    status: Literal["paid", "declined"]


async def verify(request: Request, signature: Annotated[str, Header()] = ""):
    expected = hmac.new(WEBHOOK_SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise HTTPException(401)


@api.post("/webhooks/payment", dependencies=[Depends(verify)])
def on_payment(payment: Payment):
    """It may come twice, or before the checkout has begun to wait."""
    try:
        is_taken = once.operations.signal(f"checkout:{payment.order}", "payment", payment.status)
    except StaleDecision:  # it has been undone, so the provider need not send this again
        is_taken = False
    except NotFound:
        raise HTTPException(404) from None
    return {"taken": is_taken}
