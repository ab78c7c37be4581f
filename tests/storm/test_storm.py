"""A short storm keeps every promise, and its judge notices each kind of breach."""

import copy
from collections import Counter

import pytest

from storm.chaos.facts import Start
from storm.chaos.flows import SHAPES
from storm.chaos.judge import PROMISES, judge
from storm.chaos.kinds import KINDS
from storm.chaos.loopback import Loopback
from storm.chaos.plan import plan
from storm.chaos.run import run_storm
from storm.workflows import TIMED_OUT

pytestmark = pytest.mark.timeout(600)  # a starved machine stretches a storm


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    size = {"operations": 700, "faults": len(Loopback.fault_shares), "seconds": 10}
    return run_storm(Loopback(), tmp_path_factory.mktemp("storm"), seed=1, patience=120, **size)


def test_every_promise_holds_in_a_storm(outcome):
    assert outcome.promises_held, str(outcome)
    assert set(outcome.faults) == set(Loopback.fault_shares)
    assert {job.task for job in outcome.facts.jobs} == set(KINDS)
    assert {flow.shape for flow in outcome.facts.flows} == set(SHAPES)
    assert any(name.endswith("#undo") for name in outcome.facts.effects)
    assert outcome.facts.repository.pushes
    assert all(start.delivered_at for start in outcome.facts.starts)
    assert len(outcome.facts.jobs) > 700  # flows and a pair of deaths bring their own


def test_seed_decides_the_plan():
    one, same, other = (plan(seed, 300, 20, Loopback.fault_shares) for seed in (1, 1, 2))
    assert one == same != other


def quiet_job(facts, task):
    """One that succeeded with nothing in its way."""
    return next(
        job.key
        for job in facts.jobs
        if job.task == task
        and facts.records[job.key].state == "succeeded"
        and not (job.mishap or facts.cut_off[job.key] or job.key in facts.cancelled)
    )


def rewrite(facts, task, *, is_applied=True, **changes):
    key = quiet_job(facts, task)
    facts.records[key] = facts.records[key]._replace(**changes)
    facts.effects[key] = int(is_applied)


def rewrite_todo(facts, *, is_honest, state):
    """Also makes it a run in which nothing was cut off."""
    key = next(todo.key for todo in facts.todos if todo.is_honest is is_honest)
    facts.todo_records[key] = facts.todo_records[key]._replace(state=state, run_id=None)


def crowd_a_concurrency_key(facts):
    entry = {"name": "took seat", "concurrency_key": "one", "limit": 1}
    facts.seat_traffic += [{**entry, "key": "first"}, {**entry, "key": "second"}]


def report_an_outage_as_the_outcome(facts):
    task_id = facts.records[quiet_job(facts, "mail")].task_id
    facts.answers[task_id].insert(0, ("FAILURE", "ConnectionError"))


def quiet_flow(facts, shape):
    """One that went through. It is also made one in which nothing was cut off."""
    flow = next(f for f in facts.flows if f.shape == shape and went_through(facts, f))
    for job in flow.members:
        del facts.cut_off[job.key]
    return flow


def went_through(facts, flow):
    has_succeeded = all(facts.records[job.key].state == "succeeded" for job in flow.members)
    return has_succeeded and not facts.effects[f"{flow.errback}/unknown"]


def last_follower(facts, shape):
    return quiet_flow(facts, shape).followers[-1]


def rewrite_following(facts, shape, **changes):
    facts.followings[last_follower(facts, shape)][0].update(changes)


def rewrite_member(facts, shape, state):
    key = quiet_flow(facts, shape).members[0].key
    facts.records[key] = facts.records[key]._replace(state=state)
    facts.effects[key] = 0
    facts.cancelled.add(key)


def fail_a_link_without_its_errback(facts):
    del facts.effects[last_follower(facts, "link")]
    rewrite_member(facts, "link", "failed")


def fire_before_a_member(facts):
    rewrite_following(facts, "group", missing=[quiet_flow(facts, "group").members[0].key])


def caller_of_a_flow(facts):
    flows = (f for f in facts.flows if f.members and went_through(facts, f))
    return next(facts.flow_callers[f.key] for f in flows if f.key in facts.flow_callers)


def caller_of_a_job(facts):
    return facts.records[quiet_job(facts, "mail")].task_id


def booked(facts):
    jobs = (job for job in facts.jobs if job.task == "booking")
    return next(job.key for job in jobs if facts.records[job.key].state == "succeeded")


def rewrite_booking(facts, state, *applied):
    key = booked(facts)
    facts.records[key] = facts.records[key]._replace(state=state)
    facts.called[key] = [f"{key}#{name}" for name in applied]
    facts.effects |= Counter(facts.called[key])


def forge_undoing(state, *applied):
    return "undone wrongly", lambda facts: rewrite_booking(facts, state, *applied)


def start_four_at_once(facts):
    key = next(job.key for job in facts.jobs if job.task == "text")
    facts.starts += [Start(key, 1.0, 1.9)] * 4


def start_during_a_pause(facts):
    task, since, until = facts.pauses[0]
    facts.starts.append(Start(f"{task}:0", *[(since + until) / 2] * 2))


def leave_a_decline_unknown(facts):
    key = next(job.key for job in facts.jobs if job.mishap == "key_declined")
    facts.records[key] = facts.records[key]._replace(**UNKNOWN)


def serve_an_old_call_again(facts):
    del facts.cut_off["index:0"]
    facts.served["index:0"].append(-1)


UNKNOWN = {"state": "outcome_unknown", "maybe_applied": True}
FORGERIES = [
    ("applied twice", lambda f: f.effects.update([quiet_job(f, "charge")])),
    ("lost", lambda f: f.records.pop(quiet_job(f, "mail"))),
    ("lost", lambda f: rewrite(f, "credit", is_applied=False, state="failed")),
    ("lost", lambda f: rewrite_todo(f, is_honest=True, state="failed")),
    ("stuck", lambda f: rewrite(f, "mail", is_applied=False, state="pending")),
    ("stuck", lambda f: f.unsent.append(quiet_job(f, "mail"))),
    ("stuck", lambda f: rewrite_todo(f, is_honest=True, state="running")),
    ("untrue", lambda f: rewrite(f, "mail", is_applied=False)),
    ("untrue", lambda f: rewrite(f, "mail", state="cancelled")),
    ("untrue", lambda f: rewrite(f, "mail", result={"receipt": "someone else's"})),
    ("untrue", lambda f: f.effects.pop(quiet_job(f, "ship") + "#at_most_once")),
    ("untrue", lambda f: rewrite_todo(f, is_honest=False, state="done")),
    ("untrue", report_an_outage_as_the_outcome),
    ("untrue", lambda f: f.answers.update(duplicate=[("FAILURE", "KeyConflict")])),
    ("unanswered", lambda f: f.answers.pop(f.records[quiet_job(f, "bulk_charge")].task_id)),
    ("over a concurrency limit", crowd_a_concurrency_key),
    ("unknown despite reconcile", lambda f: rewrite(f, "wire", **UNKNOWN)),
    ("unknown though not cut off", lambda f: rewrite(f, "mail", **UNKNOWN)),
    ("unanswered", lambda f: f.got.pop(caller_of_a_job(f))),
    ("untrue", lambda f: f.got.update({caller_of_a_job(f): ("FAILURE", "WrongArguments")})),
    ("applied twice", lambda f: f.effects.update([last_follower(f, "chord")])),
    ("lost", lambda f: f.effects.pop(last_follower(f, "lone"))),
    ("lost", lambda f: f.effects.pop(last_follower(f, "replace"))),
    ("lost", lambda f: f.effects.pop(last_follower(f, "group"))),
    ("lost", fail_a_link_without_its_errback),
    ("followed when not due", lambda f: rewrite_member(f, "chord", "cancelled")),
    ("followed when not due", lambda f: rewrite_member(f, "group", "outcome_unknown")),
    ("followed when not due", lambda f: f.effects.update([quiet_flow(f, "chain").errback])),
    ("followed when not due", fire_before_a_member),
    ("untrue", lambda f: rewrite_following(f, "chord", given=[])),
    ("untrue", lambda f: rewrite_following(f, "group", given={"succeeded": 3})),
    ("untrue", lambda f: f.group_counts[quiet_flow(f, "group").key].update(pending=1)),
    ("untrue", lambda f: f.got.update({caller_of_a_flow(f): ("SUCCESS", None)})),
    ("unanswered", lambda f: f.got.pop(caller_of_a_flow(f))),
    ("lost", lambda f: rewrite(f, "ship", state="aborted")),
    ("applied twice", lambda f: f.effects.update([f"{booked(f)}#hotel#undo"] * 2)),
    forge_undoing("aborted", "hotel", "flight#undo", "hotel#undo"),
    forge_undoing("aborted", "hotel", "flight", "hotel#undo", "flight#undo"),
    forge_undoing("aborted", "hotel", "flight", "flight#undo"),
    forge_undoing("aborted", "hotel", "flight", "flight#undo", "bill", "hotel#undo"),
    forge_undoing("succeeded", "hotel", "flight", "bill", "flight#undo"),
    ("signal lost", lambda f: f.heard[booked(f)].add(TIMED_OUT)),
    ("signal lost", lambda f: f.signals[booked(f)].update(another=True)),
    ("signal lost", lambda f: f.signals[booked(f)].clear()),
    ("over a rate", start_four_at_once),
    ("started while paused", start_during_a_pause),
    ("out of order", lambda f: f.turn_of.update({"hook:0-0-3": -1})),
    ("out of order", serve_an_old_call_again),
    ("lost", lambda f: f.served.pop("index:0")),
    ("unanswered", lambda f: f.got.pop(next(iter(f.subject_callers)))),
    ("untrue", lambda f: f.got.update({next(iter(f.subject_callers)): ("SUCCESS", -1)})),
    ("untrue", leave_a_decline_unknown),
    (
        "over a concurrency limit",
        lambda f: f.landing_events.extend(("todo.running", k) for k in "abc"),
    ),
    ("landed twice", lambda f: f.repository.commits.update(["land:0"] * 2)),
    ("landed unverified", lambda f: f.repository.pushes.append(("f00d", {"honest-1"}, set()))),
    ("untrue", lambda f: f.repository.files.add("broken-3")),
    ("held for no restore", lambda f: f.holds.append(("mail", "restore"))),
]


@pytest.mark.parametrize(("promise", "forge"), FORGERIES)
def test_judge_notices_one_forged_fact(outcome, promise, forge):
    facts = copy.deepcopy(outcome.facts)
    forge(facts)
    assert len(judge(facts)[promise]) > len(outcome.breaches[promise])


def test_every_promise_has_a_forgery():
    assert {promise for promise, _ in FORGERIES} == set(PROMISES)
