"""The judge's part for canvases and groups. Pure."""

from collections import Counter

_ENDED_BADLY = {"failed", "cancelled"}


def of_flow(facts, flow):
    records = [facts.records.get(job.key) for job in flow.members]
    if None in records:
        return  # the job is judged lost
    states = Counter(record.state for record in records)
    receipts = [{"receipt": job.key} for job in flow.members]
    if flow.shape == "group":
        is_due, given = set(states) <= {"succeeded", *_ENDED_BADLY}, dict(states)
        if (counts := facts.group_counts.get(flow.key)) != given:
            yield "untrue", f"the group {flow.key} counts {counts}, and has {given}"
    else:
        is_due = set(states) <= {"succeeded"}
        given = receipts if flow.shape == "chord" else next(iter(receipts), None)
    for name in flow.followers:
        yield from _of_follower(facts, name, is_due, given)
        given = {"receipt": name}
    if flow.shape not in ("lone", "group"):
        yield from _of_errback(facts, flow, states)
    if flow.key in facts.flow_callers:
        yield from _of_caller(facts, flow, is_due, states)


def _of_follower(facts, name, is_due, given):
    runs = facts.followings.get(name, [])
    if not is_due:
        if runs or facts.effects[name]:
            yield "followed when not due", f"{name} ran, and what it follows had not gone through"
        return
    if not facts.effects[name]:
        yield "lost", f"{name} was due, and was not applied"
    for run in runs:
        if early := [each for each in run["missing"] if _went_through(facts, each)]:
            yield "followed when not due", f"{name} ran before {', '.join(early)}"
        if run["given"] != given:
            yield "untrue", f"{name} was given {run['given']!r}, and not {given!r}"


def _went_through(facts, name):
    record = facts.records.get(name)
    return record.state == "succeeded" if record else facts.effects[name] > 0


def _of_errback(facts, flow, states):
    """It writes down one name for an unknown outcome, which is not final, and one for the rest."""
    has_failed = bool(_ENDED_BADLY & set(states))
    is_unknown = "outcome_unknown" in states
    may_have_been_unknown = is_unknown or any(facts.cut_off[job.key] for job in flow.members)
    for name, must, may in [
        (flow.errback, has_failed, has_failed),
        # A chord waits for an unknown member.
        (f"{flow.errback}/unknown", is_unknown and flow.shape != "chord", may_have_been_unknown),
    ]:
        if must and not facts.effects[name]:
            yield "lost", f"{name} was due, and was not applied"
        elif facts.effects[name] and not may:
            yield "followed when not due", f"{name} ran, though its members are {dict(states)}"


def _of_caller(facts, flow, is_due, states):
    task_id = facts.flow_callers[flow.key]
    got = facts.got.get(task_id)
    if is_due:
        if got is None:
            yield "unanswered", f"get() of {flow.key} waits, though it has succeeded"
        elif got != ("SUCCESS", {"receipt": flow.awaited}):
            yield "untrue", f"{flow.key} has succeeded, and get() gives {got}"
    elif got and got[0] == "SUCCESS":
        yield "untrue", f"the members of {flow.key} are {dict(states)}, and get() gives {got}"
    elif got is None and (flow.shape != "chord" or _ENDED_BADLY & set(states)):
        yield "unanswered", f"get() of {flow.key} waits, though its members are {dict(states)}"
