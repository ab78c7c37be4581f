"""What a call was sent with still holds when it is retried or parked, on a real worker."""

import secrets
import time

import pytest
from celery import VERSION

from onceproof import KeyConflict
from support.waiting import eventually

OPTIONS = {
    "queue": "urgent",
    "priority": 6,
    "headers": {"tenant": "Zoë"},
    "serializer": "msgpack",
    "compression": "zlib",
    "time_limit": 90,
    "soft_time_limit": 80,
}
SEEN = {
    "queue": "urgent",
    "priority": 6,
    "headers": {"tenant": "Zoë", "traceparent": "00-sender-01"},
    "compression": "application/x-gzip",
    "timelimit": [90, 80],
    "in_app_context": True,
}

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")


@pytest.fixture(scope="module")
def routed(module_sandbox):
    module_sandbox.env["ALSO_ACCEPT"] = "pickle"
    routed = module_sandbox.load("apps.routed")
    module_sandbox.worker("apps.routed", pool="threads", concurrency=3)
    return routed


@pytest.fixture(params=["enqueue", "apply_async"])
def send(routed, request):
    def send(signature):
        routed.tracing("00-sender-01")
        try:
            if request.param == "apply_async":
                return signature.apply_async()
            return routed.app.AsyncResult(routed.once.enqueue(signature).task_id)
        finally:
            routed.stop_tracing()

    return send


@pytest.fixture
def name():
    return secrets.token_hex(4)


def seen(routed, name):
    return [{key: entry[key] for key in SEEN} for entry in routed.ledger.entries(name)]


@pytest.mark.parametrize("first_attempt", ["not_applied", {}, {"queue": "usual"}], ids=str)
def test_a_retry_keeps_its_route_headers_serialiser_and_link(routed, send, name, first_attempt):
    link = routed.follow.s(f"after {name}")
    result = send(routed.probe.s(name, first_attempt, b"\xff").set(link=link, **OPTIONS))
    assert result.get(timeout=60) == [name, r"b'\xff'"]
    changes = first_attempt if isinstance(first_attempt, dict) else {}
    assert seen(routed, name) == [SEEN, {**SEEN, **changes}]
    routed.ledger.wait_for(f"after {name}")
    assert [entry["parent_id"] for entry in routed.ledger.entries(f"after {name}")] == [result.id]


def test_a_retry_keeps_its_topic_route(routed, send, name):
    route = {"queue": "reports", "routing_key": "report.weekly"}
    send(routed.probe.s(name, "not_applied").set(**route)).get(timeout=60)
    assert [entry["queue"] for entry in seen(routed, name)] == ["report.weekly"] * 2


def test_a_parked_duplicate_keeps_its_options_and_its_chain(routed, module_sandbox, name):
    parked = "SELECT queue, envelope::jsonb FROM {schema}.outbox WHERE state = 'parked'"
    with routed.ledger.hold(name) as gate:
        routed.probe.delay(name)
        gate.wait_for_arrival()
        result = (routed.probe.s(name).set(**OPTIONS) | routed.follow.s(f"after {name}")).delay()
        [(queue, stored)] = eventually(lambda: module_sandbox.sql(parked), "the duplicate to park")
    result.get(timeout=60)
    assert (queue, stored["properties"]["priority"]) == ("urgent", 6)
    assert stored["headers"]["tenant"] == "Zoë"
    assert [entry["value"] for entry in routed.ledger.entries(f"after {name}")] == [[name, "None"]]
    assert routed.ledger.count(name) == 1


def test_a_shared_task_runs_inside_the_apps_own_task_class(routed, name):
    assert routed.shared.delay(name).get(timeout=60) is True


def test_an_errback_fires(routed, send, name):
    send(routed.probe.s(name, "refuse").set(link_error=routed.follow.si(None, f"after {name}")))
    routed.ledger.wait_for(f"after {name}")
    assert routed.once.operations.get(f"probe:{name}").state == "failed"


def test_a_countdown_is_kept(routed, send, name):
    sent_at = time.time()
    send(routed.probe.s(name).set(countdown=0.5)).get(timeout=60)
    assert routed.ledger.entries(name)[0]["at"] >= sent_at + 0.5


def test_an_ignored_result_still_has_its_receipt(routed, send, name):
    result = send(routed.by_options.s(name))
    assert routed.once.operations.wait(f"options:{name}", timeout=60).result == name
    assert routed.app.AsyncResult(result.id).state == "PENDING"


def test_pickle_works_where_the_app_accepts_it(routed, send, name):
    result = send(routed.probe.s(name, "not_applied", {1}).set(serializer="pickle"))
    assert result.get(timeout=60) == [name, "{1}"]


if VERSION >= (5, 5):

    def test_a_pydantic_task_is_keyed_and_compared_by_its_models(routed, send):
        number = secrets.randbelow(2**40)
        invoice = {"id": number, "cents": 100}
        # Celery has dumped models by itself only since 5.7.
        given = routed.Invoice(id=number) if VERSION >= (5, 7) else invoice
        assert send(routed.bill.s(given)).get(timeout=60) == invoice
        assert routed.bill.delay(invoice).get(timeout=60) == invoice
        with pytest.raises(KeyConflict):
            send(routed.bill.s({"id": number, "cents": 5})).get(timeout=60)
        assert routed.ledger.count(f"invoice:{number}") == 1


def test_an_app_without_a_result_backend_has_receipts_retries_and_links(sandbox):
    del sandbox.env["CELERY_RESULT_BACKEND"]
    routed = sandbox.load("apps.routed")
    sandbox.worker("apps.routed")
    routed.once.enqueue(routed.probe.s("a", "not_applied").set(link=routed.follow.s("after")))
    (routed.probe.s("a", "not_applied") | routed.follow.s("after")).delay()
    routed.ledger.wait_for("after", count=2)
    assert routed.once.operations.get("probe:a").result == ["a", "None"]
    eventually(lambda: not sandbox.sql("SELECT 1 FROM {schema}.outbox"), "an empty outbox")
    assert (routed.ledger.count("a"), routed.ledger.count("after")) == (2, 2)
