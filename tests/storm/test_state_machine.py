"""The promises hold in every history that Hypothesis makes up, and fail when a guard is removed."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from onceproof.jobs.execution import claim, guard
from onceproof.jobs.execution.workflows import gate
from onceproof.jobs.execution.workflows.replay import Replay
from onceproof.jobs.flow import debounce, pacing
from onceproof.jobs.flow.releases import Releases
from onceproof.jobs.operations import endings, signals
from onceproof.jobs.outbox.holder import Holder
from onceproof.jobs.outbox.losses import Losses
from onceproof.jobs.outbox.windows import Windows
from onceproof.models import (
    operations,
    outbox_holdings,
    outbox_relay,
    outbox_writes,
    transitions,
    waits,
)
from onceproof.models.flow import debounced, gates, restores, starts
from onceproof.models.liveness.holders import ALIVE
from onceproof.models.outbox import SENT_LINE
from onceproof.models.postgres.statement import Statement
from storm.chaos.sabotage import without_order
from storm.deploy import NEW, OLD
from storm.machine import routine
from storm.machine.explore import explore
from storm.machine.routine import Calm
from storm.machine.rules import Machine, prepare
from storm.machine.timing import (
    KEY_WINDOW,
    LEASE_TTL,
    QUIET,
    RATE,
    RETRY_DELAY,
    SETTLE_TIME,
    TIME_OUT,
)
from storm.machine.wires import REFUSED
from storm.machine.world import WINDOW


@pytest.fixture(scope="module")
def new_world(module_sandbox):
    with ExitStack() as cleanup:
        yield prepare(module_sandbox, cleanup)


def test_promises_hold_in_any_history(new_world):
    explore(new_world, histories=50, start=0)


def test_promises_hold_in_any_history_of_workflows(new_world):
    explore(new_world, histories=8, start=0, tasks=["checkout", "booking", "listing"])


def test_no_message_is_copied_in_any_history_without_faults(new_world):
    explore(new_world, histories=12, start=0, machine=Calm)


def without(statement, check, instead, module=transitions):
    sql = getattr(module, statement)._sql
    assert check in sql, f"{statement} has changed, so this no longer takes its guard out"
    return module, statement, Statement(sql.replace(check, instead))


def no_fence():
    return without("_RECEIPT_IN_TRANSACTION", transitions.FENCE, "%(token)s::text IS NOT NULL")


def no_guard_on_the_claim():
    return without("_CLAIM_FIRST", transitions.UNTOUCHED, "state IN ('pending', 'running')")


def no_second_publish():
    return outbox_relay, "resend_abandoned", lambda *_: []


def no_settle_time():
    return endings, "seconds_unknown", lambda _: SETTLE_TIME


def no_key_window():
    return endings, "unsafe_to_repeat", lambda *_: None


def no_token_of_its_own():
    return guard, "own_token", lambda request: request


def no_locking_read():
    """And a clearing that does not look at the operation, since that would keep the message."""
    clear = Statement(outbox_writes._CLEAR._sql.replace("IN ('pending', 'running')", "IS NULL"))
    return operations, "_LOCKED", operations._BY_KEY, (outbox_writes, "_CLEAR", clear)


def no_wait_for_a_worker_that_fits():
    return claim, "misfit_of", lambda *_: None


def handed_on_after_its_effect(machine):
    machine.hand_to_a_second_process(pick=0, stop="called", next_stop=1, next_fate="finish")


def second_of_a_pair_to_die(machine):
    machine.send((0, "enqueue", []))
    machine.crash_in_a_pair(pick=0, stop="calling", other_stop="called", is_handed_on=True)


def looked_for_on_a_lagging_standby(machine):
    machine.meet_the_standby("worker", pick=0, stop="leased", detours=[True, True], lags=True)


def taken_by_a_new_worker(machine):
    machine.deploy(senders=NEW, workers=[NEW])
    machine.deliver_all()


def sent_ahead_of_the_workers(machine):
    machine.deploy(senders=NEW, workers=[OLD])
    machine.send((0, "enqueue", []))
    machine.deliver_all()


def overtaken(machine):
    machine.overtake(pick=0, stop="calling", absence=RETRY_DELAY, next_stop=1, next_fate="finish")


def delivered_twice(machine):
    machine.deliver_twice(pick=0, stop="calling", evicts=True, next_stop=1, next_fate="finish")


def flushed_once_published(machine):
    machine.run_loop("relay", stop=1, fate="finish")
    machine.upset_redis("flush", pick=0)


def retried_long_after_a_death(machine):
    machine.deliver_and_give_up(pick=0, stop="called", fate="kill", absence=2 * KEY_WINDOW)


def replay(new_world, task, history, kind=Machine):
    machine = kind(new_world, [task])
    try:
        machine.send((0, "enqueue", []))
        history(machine)
        machine.promises_hold()
        machine.come_to_rest()
    finally:
        machine.world.close()


@pytest.mark.parametrize(
    ("mutation", "task", "history", "complaint"),
    [
        (no_fence, "credit", overtaken, "applied twice"),
        (no_guard_on_the_claim, "mail", delivered_twice, "applied twice"),
        (no_second_publish, "mail", flushed_once_published, "stuck"),
        (no_settle_time, "wire", overtaken, "applied twice"),
        (no_key_window, "charge", retried_long_after_a_death, "applied twice"),
        (no_token_of_its_own, "mail", handed_on_after_its_effect, "applied twice"),
        (no_token_of_its_own, "mail", second_of_a_pair_to_die, "applied twice"),
        (no_locking_read, "mail_in_turn", looked_for_on_a_lagging_standby, "stuck"),
        (no_wait_for_a_worker_that_fits, "renamed_parameter", taken_by_a_new_worker, "no reason"),
        (no_wait_for_a_worker_that_fits, "new_parameter", sent_ahead_of_the_workers, "no reason"),
    ],
)
def test_a_promise_breaks_when_its_guard_is_taken_out(
    new_world, monkeypatch, mutation, task, history, complaint
):
    replay(new_world, task, history)
    owner, name, value, *others = mutation()
    for each in ((owner, name, value), *others):
        monkeypatch.setattr(*each)
    with pytest.raises(AssertionError, match=complaint):
        replay(new_world, task, history)


def no_reverse_order():
    return Replay, "in_order_of_starting", lambda replay: list(replay._steps)[::-1]


def no_undoing():
    return without("_KINDS_OF_STEPS", "state = 'succeeded'", "false", operations)


def no_last_look_for_a_signal():
    return waits, "any_has_come", lambda *_: False


def no_refusal_of_a_late_signal():
    return signals, "_MADE", (*signals._MADE, "late")


def no_sleeping():
    return without(
        "_REACH", f"(wakes_at <= {waits.NOW}) IS TRUE", "%(kind)s::text = 'sleep'", waits
    )


def no_passing_over():
    return gate.Gate, "_pass_errors", lambda _: None


def never_paid(machine):
    machine.deliver_all()


def signalled_before_the_suspension(machine):
    machine.world.relay().run_to()
    worker = machine.world.worker(machine.world.queue.letters.pop())
    while not machine.world.connection.execute(f"TABLE {machine.world.schema}.waits").rowcount:
        worker.run_to(1)
    machine.signal(0)


def signalled_in_time_and_run_late(machine):
    machine.deliver_all()
    machine.signal(0)
    machine.pass_time(2 * TIME_OUT)


def signalled_too_late(machine):
    machine.deliver_all()
    machine.pass_time(TIME_OUT)
    machine.signal(0)


def apologised_for(machine):
    machine.world.provider.misbehave("listing:0#publish", ["closed"])


@pytest.mark.parametrize(
    ("mutation", "task", "history", "complaint"),
    [
        (no_reverse_order, "checkout", never_paid, "out of turn"),
        (no_undoing, "checkout", never_paid, "still stand"),
        (
            no_last_look_for_a_signal,
            "booking",
            signalled_before_the_suspension,
            "stuck",
        ),
        (no_refusal_of_a_late_signal, "checkout", signalled_too_late, "was lost"),
        (no_sleeping, "checkout", signalled_in_time_and_run_late, "woke early"),
        (no_passing_over, "listing", apologised_for, "after its apology"),
    ],
)
def test_a_workflow_goes_wrong_when_its_guard_is_taken_out(
    new_world, monkeypatch, mutation, task, history, complaint
):
    monkeypatch.setattr(routine, "ROUNDS_TO_COME_TO_REST", 16)
    replay(new_world, task, history)
    monkeypatch.setattr(*mutation())
    with pytest.raises(AssertionError, match=complaint):
        replay(new_world, task, history)


def no_counting_of_starts():
    return starts, "take", lambda *_: starts.Start(1, 0.0)


def no_second_look_at_a_late_start():
    return pacing.Turn, "begin", lambda *_: None


def no_keeping_of_the_seat():
    return transitions, *without_order()


def no_wait_for_the_run_before():
    return debounce, "run_before", lambda *_: None


def no_merging_of_arguments():
    return debounced, "merge", lambda _, run, *__: run


def no_pause_in_the_claim():
    return without("_CLAIM_AS_SEEN", gates.IS_NOT_PAUSED, "%(task)s::text IS NOT NULL")


def no_lock():
    return without("_FATE", "FOR KEY SHARE", "", restores)


def no_probes():
    return Releases, "_probe", lambda *_: None


def no_free_retry():
    return endings, "is_free", lambda *_: False


def no_wait_when_throttled():
    honest = endings.classify
    return endings, "classify", lambda *it: replace(honest(*it), throttle=0.001)


def no_last_word():
    honest = endings.after_attempt
    return endings, "after_attempt", lambda *it: honest(*it[:2], replace(it[2], is_declined=False))


def send_more(machine, count):
    for _ in range(count):
        machine.send((0, "delay", []))


def in_a_burst(machine):
    send_more(machine, RATE[0])


def stalled_before_its_body(machine, fate="finish"):
    machine.deliver(pick=0, stop="claimed", fate="pause")
    machine.pass_time(RATE[1] + 1)
    send_more(machine, RATE[0])
    machine.deliver_all()
    machine.pass_time(1)
    machine.deliver_all()
    machine.world.living()[0].mishap = REFUSED if fate == REFUSED else None


def stalled_and_then_without_postgres(machine):
    stalled_before_its_body(machine, REFUSED)


def meeting(key, *script, others=0):
    def history(machine):
        machine.world.provider.misbehave(key, script)
        machine.deliver_all()
        send_more(machine, others)
        machine.deliver_all()

    return history


def called_during_its_run(machine):
    machine.pass_time(QUIET)
    machine.deliver(pick=0, stop="calling", fate="pause")
    send_more(machine, 1)
    machine.pass_time(QUIET)
    machine.deliver_all()


def paused_before_the_claim(machine):
    for stop in range(4, 10):
        machine.pause_a_task_midway(pick=0, stop=stop)
        machine.pause_or_resume(pick=0)
        machine.pass_time(1)
        machine.deliver_all()


def shown_a_standby_that_lacks_the_last_claim(machine):
    for stop in range(3, 7):
        machine.deliver_all()
        send_more(machine, 1)
        machine.meet_the_standby("worker", pick=0, stop=stop, detours=[True], lags=True)


@pytest.mark.parametrize(
    ("mutation", "task", "history", "complaint"),
    [
        (no_counting_of_starts, "text", in_a_burst, "was passed"),
        (no_second_look_at_a_late_start, "text", stalled_before_its_body, "was passed"),
        (no_second_look_at_a_late_start, "text", stalled_and_then_without_postgres, "was passed"),
        (no_keeping_of_the_seat, "hook", meeting("hook:0", "closed", others=1), "out of order"),
        (no_wait_for_the_run_before, "index", called_during_its_run, "too many bodies"),
        (no_merging_of_arguments, "index", in_a_burst, "not served"),
        (no_pause_in_the_claim, "mail_in_turn", paused_before_the_claim, "while paused"),
        (
            no_lock,
            "mail_in_turn",
            shown_a_standby_that_lacks_the_last_claim,
            "restored",
        ),
        (no_probes, "fetch", meeting("fetch:0", "request_lost", "request_lost"), "stuck"),
        (no_free_retry, "mail", meeting("mail:0", *["throttled"] * 3), "no reason"),
        (no_wait_when_throttled, "mail", meeting("mail:0", "throttled"), "while it was throttled"),
        (no_last_word, "charge", meeting("charge:0", "request_lost", "key_declined"), "declined"),
    ],
)
def test_flow_control_fails_when_its_guard_is_taken_out(
    new_world, monkeypatch, mutation, task, history, complaint
):
    monkeypatch.setattr(routine, "ROUNDS_TO_COME_TO_REST", 16)
    replay(new_world, task, history)
    monkeypatch.setattr(*mutation())
    with pytest.raises(AssertionError, match=complaint):
        replay(new_world, task, history)


def no_report_of_what_is_held():
    return outbox_holdings, "hold", lambda *_: set()


def no_wait_for_every_report():
    return without("_RESEND_ABANDONED", "min(reported_at)", "max(reported_at)", outbox_relay)


def no_lease_on_what_is_held():
    return without("_RESEND_ABANDONED", f"id {ALIVE})), false)", "holder)), false)", outbox_relay)


def no_letting_go():
    return outbox_holdings, "let_go", lambda *_: None


def no_lines():
    return without("_NOTE_OVERTAKEN", f"-> {SENT_LINE}", "-> 'celery 0'", outbox_relay)


def no_tickets():
    return Holder, "note_arrival", lambda *_: None


def no_markers():
    return Losses, "_needs_marker", lambda *_: False


def no_epoch():
    return outbox_relay, "note_broker_lost", lambda *_: None


def no_look_at_an_empty_queue():
    return outbox_relay, "note_queue_empty", lambda *_: None


def no_hand_back():
    return Holder, "hand_back", lambda *_: None


def no_windows():
    return Windows, "rooms", lambda _: outbox_relay.Rooms({}, WINDOW)


def left_in_a_reserve(machine):
    machine.prefetch(node=1, count=1)
    machine.look_for_losses(SETTLE_TIME)


def reported_late(machine):
    machine.report_late(node=1)


def passed_by_a_higher_priority(machine):
    machine.send((0, "delay", []), priority=5)
    machine.prefetch(node=0, count=1)
    machine.pass_time(RETRY_DELAY)
    machine.send((0, "delay", []))
    machine.prefetch(node=0, count=1)
    machine.look_for_losses(SETTLE_TIME)


def prefetched_before_a_stop(machine):
    machine.prefetch(node=1, count=1)
    machine.stop_node(1)


def behind_a_backlog(machine):
    for _ in range(2 * WINDOW):
        machine.send((0, "delay", []))
        machine.world.relay().run_to()


def prefetched_before_a_death(machine):
    left_in_a_reserve(machine)
    machine.kill_node(1)


def held_and_then_dropped(machine):
    machine.deliver(pick=0, stop="leased", fate="pause")
    machine.pass_time(LEASE_TTL)
    machine.resume(pick=0, stop=1, fate="kill")


def lost(machine):
    machine.upset_redis("message lost", pick=0)


def lost_among_others(machine):
    machine.share_the_queue(3)
    lost(machine)


def lost_while_as_many_others_wait(machine):
    machine.share_the_queue(1)
    lost(machine)


def flushed_among_others(machine):
    machine.share_the_queue(3)
    flushed_once_published(machine)


@pytest.mark.parametrize(
    ("mutation", "kind", "history", "complaint"),
    [
        (no_report_of_what_is_held, Calm, left_in_a_reserve, "copied"),
        (no_wait_for_every_report, Calm, reported_late, "copied"),
        (no_lines, Calm, passed_by_a_higher_priority, "copied"),
        (no_hand_back, Calm, prefetched_before_a_stop, "not handed back"),
        (no_windows, Calm, behind_a_backlog, "overflowed"),
        (no_lease_on_what_is_held, Machine, prefetched_before_a_death, "stuck"),
        (no_letting_go, Machine, held_and_then_dropped, "stuck"),
        (no_look_at_an_empty_queue, Machine, lost, "stuck"),
        (no_tickets, Machine, lost_among_others, "stuck"),
        (no_markers, Machine, lost_while_as_many_others_wait, "stuck"),
        (no_epoch, Machine, flushed_among_others, "stuck"),
    ],
)
def test_a_message_is_copied_or_lost_when_a_safeguard_of_the_relay_is_taken_out(
    new_world, monkeypatch, mutation, kind, history, complaint
):
    monkeypatch.setattr(routine, "ROUNDS_TO_COME_TO_REST", 16)
    replay(new_world, "mail", history, kind)
    monkeypatch.setattr(*mutation())
    with pytest.raises(AssertionError, match=complaint):
        replay(new_world, "mail", history, kind)


def asked_again_while_being_answered(machine):
    machine.world.provider.misbehave("mail:0", ["request_lost"])
    machine.deliver(pick=0, stop="stored", fate="pause")
    machine.promises_hold()
    machine.decide(pick=0, choice=-1, stop=1, fate="finish")


def given_up_between_two_steps(machine):
    machine.deliver_and_give_up(pick=0, stop="recorded", fate="freeze")


def refused_and_then_shown_the_past(machine):
    machine.world.provider.misbehave("mail:0", ["closed"])
    machine.meet_the_standby("worker", pick=0, stop="calling", detours=[True], lags=True)


def repeated_by_a_newer_sender(machine):
    machine.deploy(senders=NEW, workers=[OLD])
    machine.send_duplicate(pick=0, way="delay")
    machine.deliver_all()


@pytest.mark.parametrize(
    ("task", "history"),
    [
        ("renamed_parameter", repeated_by_a_newer_sender),
        ("mail", refused_and_then_shown_the_past),
        ("mail", asked_again_while_being_answered),
        ("careless", given_up_between_two_steps),
    ],
)
def test_promises_hold_in_a_narrow_race(new_world, task, history):
    replay(new_world, task, history)


@pytest.mark.parametrize("stop", range(5, 10))
def test_replay_misses_no_step_that_a_lagging_standby_lacks(new_world, stop):
    def history(machine):
        machine.deliver_all()
        machine.promises_hold()
        machine.cancel(pick=0, stop=1, fate="finish")
        machine.meet_the_standby("worker", pick=0, stop=stop, detours=[True], lags=True)

    replay(new_world, "booking", history)


def test_calls_for_an_overdue_run_put_no_more_copies_in_the_broker(new_world):
    def history(machine):
        machine.pass_time(10 * QUIET)
        for _ in range(5):
            machine.world.relay().run_to()
            machine.send((0, "enqueue", []))
        assert len(machine.world.queue.letters) == 1

    replay(new_world, "index", history)


def test_calls_that_are_turned_away_do_not_come_back_in_step_with_the_workers_polls(new_world):
    with closing(new_world()) as world:
        machine = Machine(lambda: world, ["renamed_parameter"])
        for _ in range(3):
            machine.send((0, "enqueue", []))
        taken_by_a_new_worker(machine)
        due = world.connection.execute(f"SELECT since FROM {world.schema}.outbox").fetchall()
    assert len({since.microsecond for (since,) in due}) > 1
