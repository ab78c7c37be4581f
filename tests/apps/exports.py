"""Python pipelines whose steps do as a todo's params say, and note each call in the ledger."""

import os
import signal
import sys
import time
from pathlib import Path

from celery import Celery
from sqlalchemy import text

from onceproof import Check, Onceproof, Work, current_operation
from support.ledger import Ledger

app = Celery("exports")
once = Onceproof(app)
ledger = Ledger()

SECRET = "ghp" + "_" + "s3cr3T" * 6

ACTS = {
    "nothing": lambda: None,
    "empty work": Work,
    "placeholder": lambda: Work("Done.", data={"status": "ok"}),
    "text": lambda: "exported everything",
    "missing file": lambda: Work("wrote 3 rows", files=["no-such-file.csv"]),
    "opaque data": lambda: Work("wrote 3 rows", data=object()),
    "no checks": list,
    "truthy": lambda: [Check("rows match", "false")],
    "bare True": lambda: True,
    "failing": lambda: [Check("file exists", True), Check("rows match", False, "2 != 3")],
    "raise": lambda: int(f"postgres://app:hunter22@db {SECRET}"),
    "exit 12": lambda: sys.exit(12),
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(120),
    "leak": lambda: Work(f"used {SECRET}\0", data={"url": "redis://:hunter22@cache"}),
}


def act(role, assignment):
    """The name of what the step does in place of honest work, if anything."""
    key = assignment.todo.key
    ledger.record(f"{role}:{key}", plan=assignment.plan, feedback=assignment.feedback)
    ledger.checkpoint(f"{role}:{key}")
    acts = assignment.params.get(role, [])
    return (
        acts
        if isinstance(acts, str)
        else dict(enumerate(acts, 1)).get(ledger.count(f"{role}:{key}"))
    )


def plan(assignment):
    if name := act("planner", assignment):
        return ACTS[name]()
    return f"Export three rows. {assignment.feedback}".strip()


def export(assignment):
    if name := act("worker", assignment):
        return ACTS[name]()
    path = Path(f"{assignment.run_id}.csv")
    path.write_text("a\nb\nc\n")
    return Work("wrote 3 rows", data={"rows": 3}, files=[path])


def index(assignment):
    act("indexer", assignment)
    return Work(data={"indexed": 3})


def book(assignment):
    booking = text("INSERT INTO bookings VALUES (:key)")
    current_operation().session.execute(booking, {"key": assignment.todo.key})
    return export(assignment)


def gate(assignment, work):
    name = act("verifier", assignment)
    if name == "tamper":
        work[0].files[0].write_text("x\ny\nz\n")
    elif name:
        return ACTS[name]()
    rows = len(work[0].files[0].read_text().split()) if work[0].files else 3
    return [Check("rows match", rows == 3, f"{rows} == 3")]


def is_wanted(run):
    [work] = (evidence for evidence in run.evidence if evidence.step == "worker")
    name = once.todos.get(work.todo).params.get("rule")
    return ACTS[name]() if name else Check("few rows", work.data["rows"] < 10)


once.pipeline("export", workers=[export], verifier=gate)
once.pipeline("planned-export", workers=[export], verifier=gate, planner=plan)
once.pipeline("hasty", workers=[export], verifier=gate, timeout=2)
once.pipeline("planned-hasty", workers=[export], verifier=gate, planner=plan, timeout=2)
once.pipeline("unhurried", workers=[export], verifier=gate, timeout=20)
once.pipeline("planned-unhurried", workers=[export], verifier=gate, planner=plan, timeout=20)
once.pipeline("pair", workers=[export, index], verifier=gate)
once.pipeline("ruled", workers=[export], verifier=gate, rules=[is_wanted])
once.pipeline("thrice", workers=[export], verifier=gate, max_runs=3)
once.pipeline("planned-thrice", workers=[export], verifier=gate, planner=plan, max_runs=3)
once.pipeline("repeatable", workers=[export], verifier=gate, effect="idempotent", max_runs=2)
once.pipeline("booked", workers=[book], verifier=gate, effect="transactional")
once.pipeline("impatient", workers=[export], verifier=gate, planner=plan, review_timeout=0.5)
once.pipeline("elsewhere", workers=[export], verifier=gate, queue="elsewhere")
