"""The application that every release runs, so it uses only what the oldest one offers."""

import os
import sys
from pathlib import Path

from celery import Celery, chord, current_task
from sqlalchemy import text

import onceproof
from onceproof import Applied, Check, NotApplied, Onceproof, Work, current_operation
from support.ledger import Ledger
from upgrade.calls import Channel, receipt

app = Celery("upgrade")
once = Onceproof(app)
ledger = Ledger()


def code_name():
    """Which code this process runs. An editable install can lend modules to an older package."""
    folder = Path(os.environ["CODE_FOLDER"])
    strays = [
        module.__file__
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] == "onceproof"
        and getattr(module, "__file__", None)
        and not module.__file__.startswith(f"{folder}{os.sep}")
    ]
    assert not strays, f"this process should run only {folder}, but has imported {strays}"
    return os.environ["CODE_NAME"]


def effect(name):
    """Reaches the provider, and then a gate of the same name."""
    operation = current_operation()
    ledger.record(
        name, attempt=operation.attempt, provider_key=operation.idempotency_key, code=code_name()
    )
    ledger.checkpoint(name)
    return receipt(name)


def act(name, script=()):
    """Each line of the script spoils one attempt. "timeout -> q" also retries on the queue q."""
    attempt = current_operation().attempt
    if attempt > len(script):
        return effect(name)
    trouble, _, queue = script[attempt - 1].partition(" -> ")
    if trouble == "timeout":
        effect(name)
    error = {
        "timeout": TimeoutError("the reply was lost"),
        "lost": TimeoutError("the request was lost"),
        "closed": NotApplied("the provider is closed"),
        "refused": NotApplied("the card was declined", retry=False),
    }[trouble]
    raise current_task.retry(exc=error, queue=queue, countdown=0) if queue else error


@once.task(key="mail:{name}")
def mail(name, script=(), cents=100):
    return act(name, script)


@once.task(key="pay:{name}", effect="idempotent", max_retries=5)
def pay(name, script=(), cents=100):
    return act(name, script)


@once.task(key="credit:{name}", effect="transactional")
def credit(name, script=(), cents=100):
    current_operation().session.execute(text("INSERT INTO credits VALUES (:n)"), {"n": name})
    return act(name, script)


def ask_the_bank(name):
    if code_name() != "current":
        return None
    if ledger.count(name):
        return Applied(receipt(name))
    raise NotApplied("the bank has never heard of it")


@once.task(key="wire:{name}", reconcile=ask_the_bank, settle_time=1)
def wire(name, script=(), cents=100):
    return act(name, script)


@once.task(key="ship:{name}", effect="steps", max_retries=5)
def ship(name, script=(), cents=100):
    """The script, the gate and the count under `name` are the middle step's."""
    operation = current_operation()
    packed = operation.step("pack", lambda step: effect(f"{name}#pack"))
    assert packed == receipt(f"{name}#pack")
    label = operation.step("label", lambda step: act(name, script), effect="idempotent")
    operation.step("tell", lambda step: effect(f"{name}#tell"))
    return label


@once.task(key="order:{name}", effect="steps", max_retries=5)
def order(name, script=()):
    """The deploy that brings the current code renames a step, and adds undos and a wait."""
    operation = current_operation()
    is_new = code_name() == "current"

    def step(called, function, **options):
        if is_new:
            options["undo"] = lambda step, result: effect(f"{result['for']}#undo")
        return operation.step(called, function, **options)

    renamed = {"was": "pack"} if is_new else {}
    step("wrap" if is_new else "pack", lambda step: effect(f"{name}#pack"), **renamed)
    step("label", lambda step: act(f"{name}#label", script), effect="idempotent")
    if is_new:
        operation.wait_for("paid")
    return step("tell", lambda step: effect(f"{name}#tell"))


@once.task(key="refund:{name}", review=True)
def refund(name, cents=100):
    return effect(name)


@once.task(key="offer:{name}", review=True, review_timeout=0.1)
def offer(name, cents=100):
    return effect(name)


@once.task(key="index:{name}", effect="idempotent", batch=10)
def index(name, cents=100):
    return effect(name)


@once.task(key="sync:{name}", effect="idempotent", concurrency_key="customer:{customer}")
def sync(name, customer, cents=100):
    ledger.record(f"turns of {customer}", turn=f"{name} begins")
    result = effect(name)
    ledger.record(f"turns of {customer}", turn=f"{name} ends")
    return result


@once.task(key="value:{name}:{value}")
def by_value(name, value, cents=100):
    return effect(name)


@once.task(key="default:{name}:{copies}")
def by_default(name, copies=1, cents=100):
    return effect(name)


@once.task(key="enum-default:{name}:{channel}")
def by_enum_default(name, channel=Channel.MAIL, cents=100):
    return effect(name)


@once.task
def hear(event):
    effect(f"heard of {event['key']}")


once.events.subscribe("operation.cancelled", hear)


@app.task
def unguarded(name):
    ledger.record(name, code=code_name())


@app.task
def follow(result, name):
    ledger.record(name, is_receipt=result == receipt(name.removeprefix("after ")))


@app.task
def collect(results, name):
    ledger.record(name, members=[result["for"] for result in results])


@app.task
def fail_with(error):
    raise getattr(onceproof, error)("as it was raised")


def write_plan(assignment):
    effect(f"plan of {assignment.todo.key}")
    return "Export every row."


def export(assignment):
    effect(f"work on {assignment.todo.key}")
    return Work(summary=assignment.plan or "exported", data={"rows": assignment.params["rows"]})


def recount(assignment, work):
    return [Check("has rows", passed=work[0].data["rows"] > 0, detail=str(work[0].data))]


once.pipeline("export", [export], recount, effect="idempotent")
once.pipeline("planned-export", [export], recount, planner=write_plan)
once.pipeline("hurried-export", [export], recount, planner=write_plan, review_timeout=0.1)


# For senders in other processes, where snapshots and signatures cannot make the round trip.


def delay(signature):
    return app.tasks[signature.task].apply_async(
        signature.args, signature.kwargs, **signature.options
    )


def gather(name, first, last):
    """A chord of a task and a chain, which begin on the queue `first` and end on `last`."""
    steps = mail.si(f"{name}-1").set(queue=first) | mail.si(f"{name}-2").set(queue=last)
    header = [mail.si(f"{name}-0").set(queue=first), steps]
    return chord(header)(collect.s(name).set(queue=last))


def answer(task_id, timeout):
    return app.AsyncResult(task_id).get(timeout=timeout)


def retry(key):
    return once.operations.retry(once.operations.get(key), by="on-call")
