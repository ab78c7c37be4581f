"""Holds Onceproof's account of a storm against what happened outside. Pure."""

from collections import defaultdict

from storm.chaos.judge_flows import of_flow
from storm.chaos.judge_gates import of_gates
from storm.chaos.kinds import KINDS, PIPELINE_WORKERS
from storm.chaos.landings import of_landings
from storm.truth import untruth
from storm.workflows import TIMED_OUT, undo_of, wrong_hearing, wrong_undoing

PROMISES = (
    "applied twice",
    "landed twice",
    "landed unverified",
    "lost",
    "stuck",
    "untrue",
    "unanswered",
    "followed when not due",
    "undone wrongly",
    "signal lost",
    "over a concurrency limit",
    "over a rate",
    "out of order",
    "started while paused",
    "held for no restore",
    "unknown despite reconcile",
    "unknown though not cut off",
)
_LIVE = ("pending", "running", "awaiting_review")
_DECLINES = ("declined", "key_declined")
_ERRORS_OF_A_JOB = {"OutcomeUnknown", "OperationFailed", "NotApplied", "Declined"}


def judge(facts):
    """For each promise, every breach of it."""
    breaches = {promise: [] for promise in PROMISES}
    found = [*_twice(facts), *_stuck(facts), *_crowding(facts), *_conflicts(facts)]
    found += of_gates(facts)
    for job in facts.jobs:
        found += _of_job(facts, job)
    for flow in facts.flows:
        found += of_flow(facts, flow)
    for task_id, key in facts.callers.items():
        found += _of_get(facts.records.get(key), facts.got.get(task_id))
    steps = defaultdict(list)
    for key, record in facts.records.items():
        if key.startswith("run:"):
            steps[key.split(":")[1]].append(record)
    for todo in facts.todos:
        found += _of_todo(facts, todo, steps)
    found += of_landings(facts, steps)
    for promise, account in found:
        breaches[promise].append(account)
    return breaches


def _twice(facts):
    for name, times in facts.effects.items():
        if times > 1:
            yield "applied twice", f"{name} was applied {times} times"


def _conflicts(facts):
    """Every duplicate is an equal call, whichever release sent it."""
    for task_id, answers in facts.answers.items():
        if ("FAILURE", "KeyConflict") in answers:
            yield "untrue", f"the caller {task_id} was told that its arguments differ"


def _stuck(facts):
    for key, record in facts.records.items():
        # A step that has yet to run again waits for its parent, which is judged itself.
        if record.state == "running" or ("#" not in key and _is_open(record)):
            yield "stuck", f"{key} is still {record.state}"
    for key in facts.unsent:
        if key not in facts.records or not _is_open(facts.records[key]):
            yield "stuck", f"a message for {key} is still in the outbox"


def _is_open(record):
    return record.state in _LIVE or record.is_waiting


def _of_job(facts, job):
    kind, record = KINDS[job.task], facts.records.get(job.key)
    if record is None:
        yield "lost", f"{job.key} has no record"
        return
    steps = {f"{job.key}#{step.name}": step.effect for step in kind.steps}
    yield from _untruths(facts, record, kind.effect, steps or [job.key])
    for key, effect in [*steps.items(), *((undo_of(k), its) for k, its in steps.items())]:
        if key in facts.records:
            yield from _untruths(facts, facts.records[key], effect, [key])
    if kind.waits:
        yield from _of_workflow(facts, record, kind)
    if _is_open(record):
        return
    was_cancelled = job.key in facts.cancelled
    if record.state == "outcome_unknown":
        if kind.reconciles:
            yield "unknown despite reconcile", job.key
        elif not facts.cut_off[job.key]:
            yield "unknown though not cut off", job.key
        elif kind.effect == "idempotent" and not was_cancelled:
            yield "lost", f"{job.key} was safe to repeat, and was left unknown"
    elif record.state != "succeeded":
        was_declined = record.state in ("failed", "aborted") and job.mishap in _DECLINES
        if not (was_cancelled or was_declined or TIMED_OUT in facts.heard.get(job.key, ())):
            yield "lost", f"{job.key} ended {record.state} for no reason"
    yield from _of_answers(record, facts.answers.get(record.task_id, []), kind.ignores_result)


def _of_workflow(facts, record, kind):
    key = record.key
    applied = [name for name in facts.called.get(key, []) if facts.effects[name]]
    undoable = {f"{key}#{step.name}" for step in kind.steps if step.has_undo}
    for account in wrong_undoing(record.state, undoable, applied):
        yield "undone wrongly", f"{key}: {account}"
    for account in wrong_hearing(facts.signals.get(key, {}), facts.heard.get(key, set())):
        yield "signal lost", f"{key}: {account}"


def _untruths(facts, record, effect, names):
    applied = [facts.effects[name] > 0 for name in names]
    if reason := untruth(record.state, record.maybe_applied, effect, applied):
        yield "untrue", f"{record.key}: {reason}"
    elif record.state == "succeeded":
        receipt = None if record.key.endswith("#undo") else {"receipt": record.key}
        if record.result != receipt:
            yield "untrue", f"{record.key} has the receipt {record.result!r}"


def _of_answers(record, answers, ignores_result):
    results = [told for state, told in answers if state == "SUCCESS"]
    if any(record.state != "succeeded" or result != record.result for result in results):
        yield "untrue", f"{record.key} is {record.state}, and its caller got {results}"
    # An unknown can be settled later; no other error can be taken back.
    true_errors = {"OutcomeUnknown"} if record.state == "succeeded" else _ERRORS_OF_A_JOB
    if errors := {told for state, told in answers if state == "FAILURE"} - true_errors:
        yield "untrue", f"{record.key} is {record.state}, and its caller got {errors}"
    due = "SUCCESS" if record.state == "succeeded" else "FAILURE"
    if not ignores_result and due not in (state for state, _ in answers):
        yield "unanswered", f"{record.key} is {record.state}, and its caller got {answers}"


def _of_get(record, got):
    """Whatever Redis has lost, and for a duplicate's caller too."""
    if record is None or _is_open(record):
        return  # it is judged lost or stuck
    if got is None:
        yield "unanswered", f"{record.key} is {record.state}, and get() waits"
    elif got != ("SUCCESS", record.result) or record.state != "succeeded":
        # A duplicate's caller is answered once, and an unknown can be settled later.
        true_errors = {"OutcomeUnknown"} if record.state == "succeeded" else _ERRORS_OF_A_JOB
        if got[0] != "FAILURE" or got[1] not in true_errors:
            yield "untrue", f"{record.key} is {record.state}, and get() gives {got}"


def _of_todo(facts, todo, steps):
    record = facts.todo_records.get(todo.key)
    if record is None:
        yield "lost", f"{todo.key} has no record"
        return
    mishaps = [step for step in steps[record.run_id] if step.state != "succeeded"]
    for step in mishaps:
        if step.state == "outcome_unknown" and not facts.cut_off[step.key]:
            yield "unknown though not cut off", step.key
    if record.state == "done":
        if not all(facts.effects[f"{todo.key}/{worker}"] for worker in PIPELINE_WORKERS):
            yield "untrue", f"{todo.key} is done, and its work is missing"
    elif record.state != "failed":
        yield "stuck", f"{todo.key} is still {record.state}"
    elif todo.is_honest and not any(facts.cut_off[step.key] for step in mishaps):
        yield "lost", f"{todo.key} failed for no reason"
    elif not record.has_follow_up:
        yield "lost", f"{todo.key} failed, and has no follow-up"


def _crowding(facts):
    """An attempt that was cut off may have lost its seat, and so is not counted."""
    inside = defaultdict(list)
    for entry in facts.seat_traffic:
        keys = inside[entry["concurrency_key"]]
        if facts.cut_off[entry["key"]]:
            continue
        if entry["name"] == "left seat":
            keys.remove(entry["key"])
        else:
            keys.append(entry["key"])
            if len(keys) > entry["limit"]:
                yield "over a concurrency limit", f"{', '.join(keys)} ran together"
