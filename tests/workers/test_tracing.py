"""Each attempt, step and `reconcile` has a span in the trace of whoever sent the call."""

import json
import sys

import pytest

from support.waiting import PATIENCE, eventually

APP = "apps.traced"
# In a process of its own, since a tracer provider is set once and for good.
SENDER = """
import json
from celery import chord
from apps.traced import *

calls = {
    "delay": lambda: echo.delay("delay"),
    "enqueue": lambda: once.enqueue(echo.s("enqueue")),
    "straight": lambda: quick.delay("straight"),
    "direct": lambda: echo("direct"),
    "many": lambda: once.enqueue_many([bulk.s(1), bulk.s(2)]),
    "others": lambda: once.enqueue_many([bulk.s(3), bulk.s(4)]),
    "then": lambda: once.enqueue_many([echo.s("member")], group="g", then=after.s("then")),
    "chain": lambda: (echo.s("first") | after.s("second")).delay(),
    "chord": lambda: chord([echo.s("a"), echo.s("b")], after.s("body")).delay(),
    "trouble": lambda: charge.delay(7, "hunter2-hunter2"),
    "workflow": lambda: ship.delay(7),
}
print(json.dumps({name: send(name, call) for name, call in calls.items()}))
echo.apply_async(["bad header"], headers={"traceparent": 7, "tracestate": "?"})
echo.delay("broken tracer")
"""


@pytest.fixture(scope="module")
def once(module_sandbox):
    return module_sandbox.load("apps.shop").once


@pytest.fixture(scope="module")
def spans(module_sandbox, once):
    """Waits for so many spans under a sender's, and gives each with the name of its parent."""
    module_sandbox.worker(APP, pool="threads", concurrency=2)
    traces = json.loads(module_sandbox.run(sys.executable, "-c", SENDER).stdout)

    def spans(sender, count):
        eventually(lambda: module_sandbox.ledger.count(traces[sender]) > count, f"{count} spans")
        found = [entry["span"] for entry in module_sandbox.ledger.entries(traces[sender])]
        names = {it["context"]["span_id"]: it["name"] for it in found}
        found.sort(key=lambda it: it["start_time"])
        return [{**it, "under": names.get(it["parent_id"])} for it in found[1:]]

    return spans


@pytest.mark.parametrize(
    ("sender", "keys"),
    [
        ("delay", ["echo:delay"]),
        ("enqueue", ["echo:enqueue"]),
        ("straight", ["quick:straight"]),
        ("direct", ["echo:direct"]),
        ("many", ["bulk:1", "bulk:2"]),
        ("others", ["bulk:3", "bulk:4"]),
        ("then", ["after:then", "echo:member"]),
        ("chain", ["after:second", "echo:first"]),
        ("chord", ["after:body", "echo:a", "echo:b"]),
    ],
)
def test_every_way_of_sending_keeps_the_senders_trace(spans, sender, keys):
    found = spans(sender, len(keys))
    assert sorted(it["attributes"]["onceproof.key"] for it in found) == keys
    assert {it["under"] for it in found} == {sender}
    assert {it["attributes"]["onceproof.ending"] for it in found} == {"succeeded"}


def test_retries_and_reconcile_have_spans_whose_errors_are_redacted(spans):
    found = spans("trouble", 3)
    assert [
        (it["name"], it["under"], it["attributes"]["onceproof.ending"], it["status"]["status_code"])
        for it in found
    ] == [
        ("attempt apps.traced.charge", "trouble", "not_applied", "ERROR"),
        ("attempt apps.traced.charge", "trouble", "raised", "ERROR"),
        ("reconcile apps.traced.charge", "trouble", "applied", "UNSET"),
    ]
    [event] = found[1]["events"]
    assert "raise TimeoutError" in event["attributes"]["exception.stacktrace"]
    assert "hunter2" not in json.dumps(found)


def test_a_step_is_under_its_attempt_and_waiting_is_no_error(spans, once):
    once.operations.wait("ship:7", PATIENCE)
    found = spans("workflow", 2 + once.operations.get("ship:7").attempt)
    assert [(it["name"], it["under"]) for it in found[:3]] == [
        ("attempt apps.traced.ship", "workflow"),
        ("step weigh", "attempt apps.traced.ship"),
        ("scales", "step weigh"),
    ]
    assert {(it["name"], it["under"]) for it in found[3:]} <= {(found[0]["name"], "workflow")}
    assert {it["status"]["status_code"] for it in found} == {"UNSET"}


@pytest.mark.usefixtures("spans")
@pytest.mark.parametrize("name", ["bad header", "broken tracer"])
def test_a_fault_in_tracing_does_not_end_the_job(once, name):
    assert once.operations.wait(f"echo:{name}", PATIENCE).result == name


@pytest.mark.usefixtures("once")
@pytest.mark.parametrize(
    "first", ["sys.modules['opentelemetry'] = None", "import opentelemetry.trace"]
)
def test_without_the_api_or_without_a_provider_nothing_is_traced(module_sandbox, first):
    program = f"""import sys
{first}
from apps.shop import keyless
keyless("untraced")
keyless.apply_async(["untraced"], queue="nobody")
assert "opentelemetry.propagate" not in sys.modules
"""
    done = module_sandbox.run(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
