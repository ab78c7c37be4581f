"""An order is shipped once if it is paid, and all of it is taken back if it is not."""

import hmac
import json
import os

import pytest
from fastapi.testclient import TestClient

from support.providers import HANG_UP, serving
from support.waiting import PATIENCE, eventually

SECRET = "s3cret"
LOSES_A_REPLY, CANNOT_BE_SHIPPED = 2, 5
UNDONE = ["reservations", "payments", "reversals", "releases"]


class Services:
    """Applies each Idempotency-Key once, and keeps a ledger of what it has applied."""

    def __init__(self):
        self.ledger = {}

    def answer(self, _method, url, headers, body):
        what, body, key = url.path.strip("/"), json.loads(body), headers["Idempotency-Key"]
        if (what, body["order"]) == ("shipments", CANNOT_BE_SHIPPED):
            return 422, {"error": "no such address"}
        is_new = key not in self.ledger
        self.ledger.setdefault(key, (what, body))
        if is_new and (what, body["order"]) == ("reversals", LOSES_A_REPLY):
            return HANG_UP
        return 200, {"id": f"{what}-{body['order']}"}

    def applied(self, order):
        return dict(self._of(order))

    def history(self, order):
        return [what for what, _ in self._of(order)]

    def _of(self, order):
        return [entry for entry in list(self.ledger.values()) if entry[1]["order"] == order]


@pytest.fixture(scope="module")
def services():
    with serving(Services()) as services:
        yield services


@pytest.fixture(scope="module")
def shop(copy_example, services):
    sandbox = copy_example("checkout.py")
    sandbox.env |= {name: None for name in os.environ if name.lower().endswith("_proxy")}
    sandbox.env |= {"SERVICES_URL": services.url, "WEBHOOK_SECRET": SECRET}
    shop = sandbox.load("checkout")
    sandbox.worker("checkout:app")
    return shop


def webhook(shop, order, status, secret=SECRET):
    body = json.dumps({"order": order, "status": status}).encode()
    signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
    headers = {"Signature": signature, "Content-Type": "application/json"}
    return TestClient(shop.api).post("/webhooks/payment", content=body, headers=headers)


def begin(shop, order):
    shop.checkout.delay(order, 1200)
    eventually(
        lambda: any(
            "waits_for" in it.data for it in shop.once.events.list(key=f"checkout:{order}")
        ),
        "the checkout to wait",
    )


def ending(shop, order):
    return shop.once.operations.wait(f"checkout:{order}", PATIENCE)


def test_paid_order_is_shipped_once_though_its_webhook_repeats(shop, services):
    begin(shop, 1)
    assert webhook(shop, 1, "declined", secret="a guess").status_code == 401
    assert services.history(1) == ["reservations", "payments"]
    assert [webhook(shop, 1, "paid").json()["taken"] for _ in range(2)] == [True, False]
    assert ending(shop, 1).result == "shipments-1"
    assert services.history(1) == ["reservations", "payments", "shipments"]


def test_declined_order_is_undone_once_though_a_reply_is_lost(shop, services):
    begin(shop, LOSES_A_REPLY)
    webhook(shop, LOSES_A_REPLY, "declined")
    assert ending(shop, LOSES_A_REPLY).state == "aborted"
    assert services.history(LOSES_A_REPLY) == UNDONE
    applied = services.applied(LOSES_A_REPLY)
    assert applied["reversals"]["payment"] == "payments-2"
    assert applied["releases"]["reservation"] == "reservations-2"


def test_order_that_is_never_paid_undoes_itself_and_a_late_webhook_ships_nothing(shop, services):
    shop.checkout.delay(3, 1200, pay_within=0.2)
    ended = ending(shop, 3)
    assert (ended.state, "not made in time" in ended.error) == ("aborted", True)
    assert webhook(shop, 3, "paid").json() == {"taken": False}
    assert services.history(3) == UNDONE
    assert webhook(shop, 4, "paid").status_code == 404


def test_paid_order_that_cannot_be_shipped_is_refunded(shop, services):
    begin(shop, CANNOT_BE_SHIPPED)
    webhook(shop, CANNOT_BE_SHIPPED, "paid")
    assert ending(shop, CANNOT_BE_SHIPPED).state == "aborted"
    assert services.history(CANNOT_BE_SHIPPED) == UNDONE
