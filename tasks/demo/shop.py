"""The Celery app that the tour runs. Its servers come from the environment."""

import csv
from pathlib import Path
from typing import Any

from celery import Celery

from onceproof import Applied, Assignment, Check, NotApplied, Onceproof, Work, current_operation

from . import payments

app = Celery("shop")
once = Onceproof(app)


@app.task(acks_late=True)
def plain_charge(order: int) -> Any:
    return payments.charge(order)


@once.task(key="charge:{order}", effect="idempotent")
def charge_with_key(order: int) -> Any:
    return payments.charge(order, idempotency_key=current_operation().idempotency_key)


def look_up(order: int) -> Applied:
    for receipt in payments.statement():
        if receipt["order"] == order:
            return Applied(receipt)
    raise NotApplied("the statement has no such charge")


@once.task(key="charge:{order}", reconcile=look_up)
def charge_with_lookup(order: int) -> Any:
    return payments.charge(order)


@once.task(key="charge:{order}")
def charge_blind(order: int) -> Any:
    return payments.charge(order)


def export_nothing(assignment: Assignment) -> Work:
    return Work(summary="done")


def export_charges(assignment: Assignment) -> Work:
    rows = [(receipt["id"], receipt["order"]) for receipt in payments.statement()]
    path = Path(assignment.params["path"])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return Work(summary=f"exported {len(rows)} charges", files=[path])


def recount(assignment: Assignment, work: list[Work]) -> list[Check]:
    path = Path(assignment.params["path"])
    exported = len(path.read_text().splitlines()) if path.exists() else 0
    charged = len(payments.statement())
    return [Check("every charge is exported", exported == charged, f"{exported} of {charged}")]


once.pipeline("idle-export", workers=[export_nothing], verifier=recount)
once.pipeline("export", workers=[export_charges], verifier=recount)
