"""An app whose arguments, results and errors all hold something private."""

from celery import Celery

from onceproof import NotApplied, Onceproof, current_operation
from support.ledger import Ledger

app = Celery("clinic")
app.conf.result_extended = True
once = Onceproof(app)
ledger = Ledger()


@once.task(key="treat:{patient}")
def treat(patient, illness, ending="ok"):
    if ending == "refused":
        raise NotApplied(f"nothing helps against {illness}", retry=False)
    ledger.record(current_operation().key)
    if ending == "unsure":
        raise TimeoutError(f"no word about the {illness}")
    return f"treated {illness}"


@once.task(key="operate:{patient}", effect="steps", review=True)
def operate(patient, illness):
    return current_operation().step("cut", lambda step: f"removed {illness}")


@once.task
def notice(event):
    return event["data"].get("error")


@app.task
def follow(value):
    ledger.record("followed", value=value)


once.events.subscribe("operation.failed", notice)
