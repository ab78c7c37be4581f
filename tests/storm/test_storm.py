"""A short storm keeps every promise, and its judge notices each kind of breach."""

import copy

import pytest

from storm.chaos.judge import PROMISES, judge
from storm.chaos.kinds import KINDS
from storm.chaos.loopback import Loopback
from storm.chaos.plan import plan
from storm.chaos.run import run_storm

pytestmark = pytest.mark.timeout(600)  # a starved machine stretches a storm


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    size = {"operations": 800, "faults": len(Loopback.fault_shares), "seconds": 10}
    return run_storm(Loopback(), tmp_path_factory.mktemp("storm"), seed=1, patience=120, **size)


def test_every_promise_holds_in_a_storm(outcome):
    assert outcome.promises_held, str(outcome)
    assert set(outcome.faults) == set(Loopback.fault_shares)
    assert {job.task for job in outcome.facts.jobs} == set(KINDS)
    assert len(outcome.facts.jobs) > 800  # a pair of deaths brings its own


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
]


@pytest.mark.parametrize(("promise", "forge"), FORGERIES)
def test_judge_notices_one_forged_fact(outcome, promise, forge):
    facts = copy.deepcopy(outcome.facts)
    forge(facts)
    assert len(judge(facts)[promise]) > len(outcome.breaches[promise])


def test_every_promise_has_a_forgery():
    assert {promise for promise, _ in FORGERIES} == set(PROMISES)
