"""A replay takes the path that the first run took, or stops."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from onceproof import InvalidCall, NotApplied, OperationFailed, current_operation
from onceproof.jobs.execution.workflows import replay
from onceproof.testing import drain

HOUR = 3_600


class Closed(OSError):
    def __init__(self, status, *, reason):
        super().__init__(f"{status}: {reason}")
        self.reason, self.response = reason, SimpleNamespace(status_code=status)


@pytest.fixture
def by_hand(once, provider):
    @once.task(key="checkout:{n}", effect="steps", autoretry_for=(Closed,))
    def checkout(n, catches="Exception", **ship):
        op = current_operation()
        op.step("charge", provider.charge)
        kinds = {kind.__name__: kind for kind in (Exception, Closed, NotApplied, OperationFailed)}
        try:
            op.step("ship", provider.ship, **ship)
        except kinds[catches]:
            op.step("refund", provider.refund)
            raise

    return checkout


def test_order_that_was_refunded_by_hand_is_shipped_by_no_retry(once, by_hand, provider, state):
    provider.fails["ship"] = [NotApplied("503")]
    by_hand.delay(1)
    drain()
    assert state("checkout:1") == "failed"
    with pytest.raises(InvalidCall, match="gone on without it"):
        once.operations.retry(once.operations.get("checkout:1#ship"))
    once.operations.retry(once.operations.get("checkout:1"))
    drain()
    assert (state("checkout:1"), provider.calls) == ("failed", ["charge", "ship", "refund"])


@pytest.mark.parametrize("effect", ["at_most_once", "idempotent"])
def test_order_that_may_have_shipped_is_not_refunded(by_hand, provider, state, settle, effect):
    provider.fails["ship"] = [Closed(503, reason="busy")]
    by_hand.delay(1, effect=effect)
    drain()
    assert (state("checkout:1"), provider.applied) == ("outcome_unknown", ["charge"])
    settle("checkout:1#ship", "applied")
    drain()
    assert (state("checkout:1"), provider.calls) == ("succeeded", ["charge", "ship"])


@pytest.mark.parametrize("catches", ["Closed", "NotApplied", "OperationFailed"])
def test_step_that_is_settled_as_not_applied_reaches_the_handler_that_refunds(
    by_hand, provider, state, settle, catches
):
    provider.fails["ship"] = [Closed(503, reason="busy")]
    by_hand.delay(1, catches)
    drain()
    settle("checkout:1#ship", "not_applied")
    drain()
    assert (state("checkout:1"), provider.applied) == ("failed", ["charge", "refund"])


def test_error_that_the_body_went_past_is_raised_again_as_it_was(once, provider):
    seen = []

    @once.task(key="fetch:{n}", effect="steps", not_applied_on=(Closed,))
    def fetch(n):
        op = current_operation()
        try:
            op.step("first choice", provider.first)
        except Closed as error:
            seen.append((type(error), str(error), error.reason, error.response.status_code))
        op.sleep("nap", HOUR)

    provider.fails["first"] = [Closed(404, reason="gone")]
    result = fetch.delay(1)
    drain()
    assert result.successful()
    assert (seen, provider.calls) == ([(Closed, "404: gone", "gone", 404)] * 2, ["first"])


def test_stored_error_holds_no_secret(once, provider):
    seen = []

    @once.task(key="fetch:{n}", effect="steps", not_applied_on=(Closed,))
    def fetch(n):
        try:
            current_operation().step("get", provider.get)
        except Closed as error:
            seen.append(f"{error} {vars(error)}")
        current_operation().sleep("nap", HOUR)

    provider.fails["get"] = [Closed(500, reason="https://shop:hunter2hunter2@api.example")]
    fetch.delay(1)
    drain()
    assert ["hunter2" in text for text in seen] == [True, False]


@pytest.mark.parametrize(("failures", "ends"), [(3, "charge-id"), (4, "gave up")])
def test_step_is_retried_by_itself_and_the_body_sees_only_the_last_error(
    once, provider, failures, ends
):
    @once.task(key="pay:{n}", effect="steps", max_retries=0)
    def pay(n):
        try:
            return current_operation().step(
                "charge",
                provider.charge,
                effect="transactional",
                autoretry_for=(TimeoutError,),
                max_retries=3,
                retry_backoff=100,
                retry_jitter=False,
            )
        except TimeoutError:
            return "gave up"

    provider.fails["charge"] = [TimeoutError() for _ in range(failures)]
    result = pay.delay(1)
    tries = []
    for seconds in (90, 20, 200, 400):
        drain(seconds=seconds)
        tries.append(len(provider.calls))
    assert (tries, result.get(5)) == ([1, 2, 3, 4], ends)


def test_conflict_in_a_transactional_step_never_reaches_the_body(once, by_hand, provider, state):
    provider.fails["ship"] = [type("Conflict", (Exception,), {"sqlstate": "40001"})()]
    by_hand.delay(1, effect="transactional")
    drain()
    assert (state("checkout:1"), provider.applied) == ("succeeded", ["charge", "ship"])


@pytest.fixture
def code():
    """The steps before the sleep. A test deploys by changing them."""
    return [("charge", {})]


@pytest.fixture
def deployed(once, provider, code):
    @once.task(key="pay:{n}", effect="steps")
    def pay(n):
        op = current_operation()
        for name, options in code:
            if isinstance(options, Exception):
                raise options
            op.step(name, getattr(provider, name), undo=provider.refund, **options)
        op.sleep("nap", HOUR)
        op.step("mail", provider.mail)

    pay.delay(1)
    drain(seconds=1)


@pytest.mark.usefixtures("deployed")
@pytest.mark.parametrize(
    ("broken", "mended", "applied"),
    [
        ([("pay", {})], [("pay", {"was": "charge"})], ["charge", "mail"]),
        (
            [("check", {}), ("charge", {})],
            [("check", {"added": True}), ("charge", {})],
            ["charge", "check", "mail"],
        ),
        ([("bug", NameError("x"))], [("charge", {})], ["charge", "mail"]),
    ],
)
def test_changed_code_runs_and_undoes_nothing_until_it_says_how(
    once, provider, code, state, broken, mended, applied
):
    code[:] = broken
    drain()
    failed = once.operations.get("pay:1")
    assert (failed.state, provider.applied) == ("failed", ["charge"])
    assert "'charge'" in failed.error
    code[:] = mended
    once.operations.retry(failed)
    drain()
    assert (state("pay:1"), provider.applied) == ("succeeded", applied)


@pytest.mark.usefixtures("deployed")
def test_stop_for_changed_code_gives_both_names_and_the_fix_and_cancel_still_undoes(
    once, provider, code, state
):
    code[:] = [("pay", {})]
    drain()
    assert all(
        it in once.operations.get("pay:1").error for it in ("'pay'", "was='charge'", "added")
    )
    code[:] = [("check", {"added": True}), ("pay", {"was": "charge"})]
    once.operations.cancel("pay:1")
    drain()
    assert (state("pay:1"), provider.applied) == ("aborted", ["charge", ("refund", "charge-id")])


@pytest.mark.usefixtures("deployed")
@pytest.mark.parametrize("decision", ["run_again", "not_applied"])
def test_undo_that_the_code_no_longer_gives_waits_for_a_person(
    once, provider, code, state, settle, decision
):
    code[:] = []
    once.operations.cancel("pay:1")
    drain()
    assert "no longer reaches its step 'charge'" in once.operations.get("pay:1").error
    with pytest.raises(InvalidCall, match="cannot succeed"):
        settle("pay:1", "applied")
    code[:] = [("charge", {})]
    settle("pay:1", decision)
    drain()
    assert (state("pay:1"), len(provider.applied)) == ("aborted", 1 + (decision == "run_again"))


def test_steps_on_other_threads_go_by_name_and_a_retry_repeats_the_one_that_failed(once, provider):
    @once.task(key="mail:{n}", effect="steps")
    def mail(n):
        op = current_operation()
        names = ["a", "b", "c"][:: 1 if op.attempt == 1 else -1]
        with ThreadPoolExecutor(1) as threads:
            sent = [threads.submit(op.step, name, getattr(provider, name)) for name in names]
        return sorted(each.result() for each in sent)

    provider.fails["a"] = [NotApplied("busy")]
    result = mail.delay(1)
    drain()
    assert (result.get(5), provider.applied) == (["a-id", "b-id", "c-id"], ["b", "c", "a"])


def test_branches_that_make_up_for_another_branchs_error_keep_it_from_running_again(
    once, provider, state
):
    @once.task(key="trip:{n}", effect="steps")
    async def trip(n):
        op = current_operation()
        try:
            await asyncio.gather(op.step_async("ship", provider.ship))
        except NotApplied:
            await asyncio.gather(op.step_async("refund", provider.refund))
            raise

    provider.fails["ship"] = [NotApplied("503")]
    trip.delay(1)
    drain()
    assert (state("trip:1"), provider.applied) == ("failed", ["refund"])


def test_replay_makes_no_statement_after_its_first_read(once, monkeypatch):
    statements = {}
    database = once._services.runtime.database
    run, read, ran = database.run, replay.Replay._read, []
    monkeypatch.setattr(database, "run", lambda *a, **k: ran.append(1) or run(*a, **k))
    monkeypatch.setattr(replay.Replay, "_read", lambda *a: read(*a) or ran.clear())

    @once.task(key="long:{n}", effect="steps")
    def long(n):
        op = current_operation()
        for number in range(n):
            op.step(f"step {number}", lambda _: None)
            op.sleep(f"pause {number}", 0)
        statements[n] = len(ran)
        op.sleep("nap", HOUR)

    for n in (2, 40):
        long.delay(n)
        drain()
    assert statements == {2: 0, 40: 0}


def test_replay_that_fails_short_of_a_finished_step_undoes_nothing(once, provider, state):
    @once.task(key="order:{n}", effect="steps")
    def order(n):
        op = current_operation()
        op.step("charge", provider.charge, undo=provider.refund)
        if op.attempt == 2:
            raise ConnectionError
        op.step("ship", provider.ship)
        op.sleep("nap", HOUR)

    order.delay(1)
    drain()
    assert (state("order:1"), provider.applied) == ("failed", ["charge", "ship"])
