"""Each task's figures are counted from the event log, once, by Postgres's clock."""

import pytest

from onceproof import InvalidCall, NotApplied, current_operation
from onceproof.jobs.admin.summarising import summarise
from onceproof.models.postgres.statement import Statement
from onceproof.tasks.testing.clock import Clock
from onceproof.testing import drain, isolated


@pytest.fixture
def shop(sandbox):
    shop = sandbox.load("apps.shop")
    with isolated(shop.once):
        shop.clock = Clock(shop.once._runtime.database)
        yield shop


def trends(once, window="hour"):
    once._runtime.events.latest_cursor()
    while summarise(once._runtime.database):
        pass
    return {it.task.rpartition(".")[2]: it for it in once._runtime.overview.trends(window).tasks}


def test_each_ending_is_counted_once_and_steps_are_not(shop):
    for order, script in enumerate((["ok"], ["not_applied", "ok"], ["refused"], ["timeout"])):
        shop.mail.delay(order, script)
    shop.ship.delay(1)
    shop.once.enqueue_many([shop.bulk.s(n) for n in range(3)])
    drain()
    shop.mail.delay(0, ["ok"])  # a duplicate
    drain()
    trends(shop.once)
    for window, periods in (("hour", 60), ("day", 48)):
        found = trends(shop.once, window)
        mail = found["mail"].total
        assert (mail.succeeded, mail.failed, mail.unknown, mail.retried) == (2, 1, 1, 1)
        assert (found["ship"].total.succeeded, found["bulk"].total.succeeded) == (1, 3)
        throughput, failures, *_ = found["mail"].charts
        assert (len(throughput.values), sum(throughput.values)) == (periods, 2)
        assert (sum(failures.values), failures.summary) == (3, "1 failed, 1 unknown, 1 retried")


def test_waiting_counts_from_when_it_was_due_and_duration_is_of_attempts(shop):
    @shop.once.task(key="slow:{seconds}")
    def slow(seconds, tries=1):
        shop.clock.advance(seconds)
        if current_operation().attempt < tries:
            raise NotApplied("later", countdown=0)

    slow.apply_async((100,), countdown=1_000)
    shop.clock.advance(1_200)
    drain()
    slow.delay(400, tries=2)
    drain()
    total = trends(shop.once)["slow"].total
    assert (total.wait, total.longest_wait) == pytest.approx((100, 200), abs=30)
    assert (total.duration, total.longest_duration) == pytest.approx((300, 400), abs=30)


def test_old_periods_leave_the_charts_and_the_table(shop):
    shop.charge(1)
    assert trends(shop.once).keys() == {"charge"}
    shop.clock.advance(2 * 3_600)
    assert (trends(shop.once).keys(), trends(shop.once, "day").keys()) == (set(), {"charge"})
    shop.clock.advance(86_400)
    shop.mail(1)
    assert trends(shop.once, "day").keys() == {"mail"}
    stored = shop.once._runtime.database.run(Statement("SELECT task FROM {schema}.task_periods"))
    assert set(stored) == {(shop.mail.name,)}


def test_charts_say_when_nobody_has_counted_lately(shop):
    overview = shop.once._runtime.overview
    shop.charge(1)
    shop.clock.advance(630)
    assert "10 min are not counted" in overview.trends().caveat
    trends(shop.once)
    assert overview.trends().caveat is None
    with pytest.raises(InvalidCall, match="hour, day"):
        overview.trends("week")
