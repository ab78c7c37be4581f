"""An app that has set up OpenTelemetry's SDK. Finished spans go to the ledger."""

import json

from celery import Celery
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from onceproof import Applied, NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("traced")
once = Onceproof(app)
ledger = Ledger()


class ToLedger(SpanProcessor):
    def on_start(self, span, parent_context=None):
        if span.attributes.get("onceproof.key") == "echo:broken tracer":
            raise RuntimeError("the tracer is broken")

    def on_end(self, span):
        ledger.record(f"{span.context.trace_id:032x}", span=json.loads(span.to_json()))


provider = TracerProvider()
provider.add_span_processor(ToLedger())
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("shop")


@once.task(key="echo:{name}")
def echo(name):
    return name


@once.task(key="after:{name}")
def after(_result, name):
    return name


@once.task(key="quick:{name}", durable=False)
def quick(name):
    return name


@once.task(key="bulk:{name}", effect="idempotent", batch=10)
def bulk(name):
    return name


@once.task(key="charge:{name}", reconcile=lambda: Applied("found"), settle_time=0)
def charge(name, password):
    if current_operation().attempt == 1:
        raise NotApplied("closed", countdown=0)
    raise TimeoutError(f"no reply for {password}")


def weigh(_step):
    with tracer.start_as_current_span("scales"):
        return 1


@once.task(key="ship:{name}", effect="steps")
async def ship(name):
    await current_operation().step_async("weigh", weigh)
    await current_operation().sleep_async("pause", 0.3)


def send(name, call):
    """Returns the id of the trace."""
    with tracer.start_as_current_span(name) as span:
        call()
    return f"{span.get_span_context().trace_id:032x}"
