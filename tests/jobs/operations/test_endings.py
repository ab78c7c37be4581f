import datetime as dt
from dataclasses import replace
from decimal import Decimal

import pytest

from onceproof import NotApplied, State
from onceproof.jobs.definitions.options import LONGEST_WAIT
from onceproof.jobs.definitions.policy import Effect, Policy, stored_policy
from onceproof.jobs.operations import endings
from onceproof.jobs.operations.endings import RetryRequested, after_attempt, classify
from onceproof.models.operations import Record

NOW = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
RETRY, UNKNOWN, FAILED = State.PENDING, State.OUTCOME_UNKNOWN, State.FAILED


def record(**fields):
    usual = {
        "state": State.RUNNING,
        "retries": 0,
        "in_doubt": False,
        "maybe_applied": False,
        "now": NOW,
    }
    return Record(**{**dict.fromkeys(Record._fields), **usual, **fields})


def ago(seconds):
    return NOW - dt.timedelta(seconds=seconds)


def ending(error):
    return classify(error, (ConnectionRefusedError,))


@pytest.mark.parametrize(
    ("error", "states", "ambiguous"),
    [
        (NotApplied("closed"), [RETRY, RETRY, RETRY, RETRY], False),
        (ConnectionRefusedError(), [RETRY, RETRY, RETRY, RETRY], False),
        (NotApplied("declined", retry=False), [FAILED, FAILED, FAILED, FAILED], False),
        (RetryRequested(TimeoutError(), 1), [UNKNOWN, RETRY, RETRY, RETRY], True),
        (RetryRequested(ConnectionRefusedError(), 1), [RETRY, RETRY, RETRY, RETRY], False),
        (RetryRequested(NotApplied("declined", retry=False), 1), [FAILED] * 4, False),
        (ValueError(), [UNKNOWN, UNKNOWN, FAILED, FAILED], True),
        (SystemExit(), [UNKNOWN, RETRY, RETRY, RETRY], True),
    ],
)
def test_each_ending_leads_where_its_effect_says(error, states, ambiguous):
    moves = [after_attempt(record(), Policy(effect), ending(error)) for effect in Effect]
    assert [move.state for move in moves] == states
    assert [move.in_doubt for move in moves] == [ambiguous, ambiguous, False, ambiguous]


@pytest.mark.parametrize(
    ("in_doubt", "key_window", "state"),
    [(False, 60, FAILED), (True, 60, UNKNOWN), (True, None, FAILED)],
)
def test_when_retries_run_out_doubt_and_the_window_decide(in_doubt, key_window, state):
    policy = Policy(Effect.IDEMPOTENT, key_window, max_retries=2)
    spent = record(retries=2, in_doubt=in_doubt)
    assert after_attempt(spent, policy, ending(NotApplied("closed"))).state is state


@pytest.mark.parametrize("effect", Effect)
@pytest.mark.parametrize(
    "error", [NotApplied("no"), ValueError(), SystemExit(), RetryRequested(None, 0)]
)
@pytest.mark.parametrize("in_doubt", [False, True])
def test_a_cancelled_attempt_is_never_retried_and_never_called_cancelled_in_doubt(
    effect, error, in_doubt
):
    asked = record(cancel_requested=True, in_doubt=in_doubt, maybe_applied=in_doubt)
    move = after_attempt(asked, Policy(effect), ending(error))
    reached = in_doubt or not (effect is Effect.TRANSACTIONAL or isinstance(error, NotApplied))
    if_reached = State.ABORTED if effect is Effect.STEPS else UNKNOWN
    assert move.state is (if_reached if reached else State.CANCELLED)


def test_delays_follow_celerys_options():
    def delay(policy, error, retries=0):
        return after_attempt(record(retries=retries), policy, ending(error)).delay

    policy = Policy(Effect.IDEMPOTENT, max_retries=None)
    assert delay(policy, NotApplied("closed")) == 180
    assert delay(policy, NotApplied("closed", countdown=7)) == 7
    assert delay(policy, SystemExit()) == 0
    assert delay(replace(policy, retry_delay=9), SystemExit()) == 9
    backoff = replace(policy, backoff=2, backoff_max=10, jitter=False)
    assert [delay(backoff, SystemExit(), n) for n in (0, 1, 2, 3, 5000)] == [2, 4, 8, 10, 10]
    assert 0 <= delay(replace(backoff, jitter=True), SystemExit(), 2) <= 8


@pytest.mark.parametrize(
    ("in_doubt", "age", "effect", "is_unsafe"),
    [
        (True, 59, Effect.IDEMPOTENT, False),
        (True, 61, Effect.IDEMPOTENT, True),
        (False, 61, Effect.IDEMPOTENT, False),
        (True, 1, Effect.AT_MOST_ONCE, True),
    ],
)
def test_a_repeat_is_unsafe_past_the_window_or_under_another_effect(
    in_doubt, age, effect, is_unsafe
):
    pending = record(in_doubt=in_doubt, window_from=ago(age))
    reason = endings.unsafe_to_repeat(pending, Policy(Effect.IDEMPOTENT, 60), Policy(effect, 60))
    assert (reason is not None) == is_unsafe


def test_not_applied_is_believed_only_after_the_settle_time():
    policy = Policy(reconciles=True, settle_time=60)

    def after(seconds):
        unknown = record(
            state=UNKNOWN, in_doubt=True, maybe_applied=True, unknown_since=ago(seconds)
        )
        return endings.after_not_applied(unknown, policy, ending(NotApplied("not there")))

    assert after(59.9) is None
    assert (after(60).state, after(60).in_doubt) == (RETRY, False)


def test_reconcile_is_asked_at_the_settle_time_and_then_less_often_for_an_hour():
    policy, times = Policy(reconciles=True, settle_time=60), [0]
    while (
        delay := endings.delay_before_asking_again(record(unknown_since=ago(times[-1])), policy)
    ) is not None:
        times.append(times[-1] + delay)
    assert times[:5] == [0, 60, 61, 62, 64]
    assert times[-1] == 3660
    assert len(times) < 30


def test_a_stored_policy_reads_back_the_same_and_ignores_what_it_does_not_know():
    policy = Policy(Effect.STEPS, None, max_retries=None, backoff=2.0)
    assert stored_policy(policy.text) == policy
    assert stored_policy('{"from_a_later_release": 1}') == Policy()


def test_no_error_can_keep_its_ending_from_being_stored():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    assert ending(Unprintable()).text == "Unprintable"
    text = ending(ValueError("\0\udc80 postgres://u:hunter2@db/x " + "x" * 10**6)).text
    assert len(text.encode()) < 3000
    assert "\0" not in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("countdown", "delay"),
    [
        ("2", 2),
        (dt.timedelta(minutes=1), 60),
        (Decimal("1.5"), 1.5),
        (-3, 0),
        (10**400, LONGEST_WAIT),
        (float("inf"), LONGEST_WAIT),
        (float("nan"), endings.CELERY_RETRY_DELAY),
        ("soon", endings.CELERY_RETRY_DELAY),
    ],
)
def test_any_countdown_gives_a_delay_that_can_be_scheduled(countdown, delay):
    failure = ending(NotApplied("busy", countdown=countdown))
    assert after_attempt(record(), Policy(), failure).delay == delay
