"""An app that uses much of what Celery offers for sending a task."""

import os
from contextvars import ContextVar

import pydantic
from celery import Celery, Task, shared_task, signals
from kombu import Exchange, Queue

from onceproof import NotApplied, Onceproof, OnceTask, current_operation
from support.ledger import Ledger

in_app_context = ContextVar("in_app_context", default=False)
trace = ContextVar("trace", default=None)


class ContextTask(Task):
    """As Flask's guide has it."""

    def __call__(self, *args, **kwargs):
        reset = in_app_context.set(True)
        try:
            return self.run(*args, **kwargs)
        finally:
            in_app_context.reset(reset)


app = Celery("routed", task_cls=ContextTask)
app.conf.update(
    accept_content=["json", "msgpack", *os.environ.get("ALSO_ACCEPT", "").split()],
    task_default_queue="usual",
    task_queues=[
        Queue("usual"),
        Queue("urgent", queue_arguments={"x-max-priority": 9}),
        Queue("reports", Exchange("topics", type="topic"), routing_key="report.#"),
    ],
    task_routes={
        "*.by_route": {"queue": "urgent", "priority": 6},
        "*.by_topic": {"queue": "reports", "routing_key": "report.daily"},
    },
)
once = Onceproof(app)
ledger = Ledger()


def add_trace_header(headers, **_):
    """What a tracer connects to `before_task_publish`."""
    if trace.get():
        headers["traceparent"] = trace.get()


def tracing(value):
    signals.before_task_publish.connect(add_trace_header)
    trace.set(value)


def stop_tracing():
    signals.before_task_publish.disconnect(add_trace_header)
    trace.set(None)


def note(task, name):
    request = task.request
    ledger.record(
        name,
        queue=request.delivery_info["routing_key"],
        priority=request.delivery_info["priority"],
        headers={key: request.headers.get(key) for key in ("tenant", "traceparent")},
        compression=getattr(request, "compression", None),
        timelimit=list(request.timelimit or ()),
        in_app_context=in_app_context.get(),
    )


@once.task(key="probe:{name}", bind=True, effect="idempotent", default_retry_delay=0)
def probe(self, name, first_attempt=None, blob=None):
    note(self, name)
    ledger.checkpoint(name)
    if current_operation().attempt == 1 and first_attempt == "not_applied":
        raise NotApplied("not yet", countdown=0)
    if current_operation().attempt == 1 and isinstance(first_attempt, dict):
        raise self.retry(**first_attempt)
    if first_attempt == "refuse":
        raise NotApplied("never", retry=False)
    return [name, repr(blob)]


@once.task(key="route:{name}")
def by_route(name):
    pass


@once.task(key="topic:{name}")
def by_topic(name):
    pass


@once.task(
    key="options:{name}",
    queue="urgent",
    priority=3,
    serializer="msgpack",
    compression="zlib",
    time_limit=90,
    soft_time_limit=80,
    ignore_result=True,
)
def by_options(name):
    return name


@shared_task(base=OnceTask, key="shared:{name}")
def shared(name):
    return in_app_context.get()


@app.task(bind=True)
def follow(self, value, name):
    ledger.record(name, value=value, parent_id=self.request.parent_id)


class Invoice(pydantic.BaseModel):
    id: int
    cents: int = 100


@once.task(key="invoice:{invoice.id}", pydantic=True)
def bill(invoice: Invoice) -> Invoice:
    ledger.record(f"invoice:{invoice.id}")
    return invoice
