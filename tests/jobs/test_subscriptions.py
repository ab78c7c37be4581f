"""Workers' chores, called by hand under a clock that the test moves."""

import pytest
from celery import Celery

from onceproof import Onceproof
from support.commands import Commands

TTL = 600
DAY = 86_400


def notify(event):
    pass


class Fleet:
    def __init__(self, sandbox):
        self.sandbox, self.ahead, self.started = sandbox, 0, []
        self.sender = sandbox.load("apps.subscribers")

    def process(self, *, subscribes, name="shop", has_task=True):
        app = Celery(name, broker="memory://", set_as_current=False)
        once = Onceproof(
            app,
            database_url=self.sandbox.database_url,
            schema=self.sandbox.schema,
            lease_ttl=TTL,
        )
        if has_task:
            page = once.task(name="page", shared=False)(notify)
        if subscribes:
            once.events.subscribe("operation.succeeded", page)
        self.started.append(once._runtime)
        once.events.list()
        return once

    def worker(self, **code):
        chores = self.process(**code)._runtime.chores("a worker")
        chores = [chore for chore in chores if chore.name in ("subscriptions", "events")]
        self.run(chores, seconds=1)
        return chores

    def run(self, *workers, seconds):
        for step in (0, seconds / 2, seconds / 2):
            self.ahead += step
            self.sandbox.sql(
                "CREATE OR REPLACE FUNCTION {schema}.clock() RETURNS timestamptz LANGUAGE sql "
                f"STABLE AS $$ SELECT statement_timestamp() + interval '{self.ahead} s' $$"
            )
            for chores in workers:
                for chore in chores:
                    chore.run_once()

    @property
    def pages(self):
        return sorted(each.args[0]["key"] for each in self.sender.once.operations.list(task="page"))


@pytest.fixture
def fleet(sandbox):
    fleet = Fleet(sandbox)
    yield fleet
    for runtime in fleet.started:
        runtime.close()


@pytest.mark.parametrize("has_task", [True, False])
def test_taken_out_its_events_are_pruned_and_put_back_it_starts_from_now(fleet, has_task):
    fleet.worker(subscribes=True)
    without = fleet.worker(subscribes=False, has_task=has_task)
    fleet.sender.work("pruned")
    fleet.run(without, seconds=2 * TTL)
    Commands(fleet.sender)("prune --older-than 0s --yes")
    assert fleet.sender.once.events.list() == []

    fleet.sender.work("meanwhile")
    again = fleet.worker(subscribes=True)
    fleet.sender.work("after")
    fleet.run(again, seconds=1)
    assert fleet.pages == ["work:after"]


def test_it_lives_while_any_worker_has_it_and_across_that_workers_restart(fleet):
    holder, without = fleet.worker(subscribes=True), fleet.worker(subscribes=False)
    fleet.run(without, holder, seconds=10 * TTL)
    fleet.sender.work(1)
    fleet.run(without, seconds=TTL)
    fleet.worker(subscribes=True)
    assert fleet.pages == ["work:1"]


@pytest.mark.parametrize("left", ["nobody", "a worker with older code", "another app"])
def test_workers_that_are_down_for_days_lose_no_event(fleet, left):
    others = [fleet.worker(subscribes=False)] if left == "a worker with older code" else []
    fleet.worker(subscribes=True)
    others += [fleet.worker(subscribes=False, name="mail")] if left == "another app" else []
    fleet.sender.work(1)
    fleet.run(*others, seconds=3 * DAY)
    Commands(fleet.sender)("prune --older-than 0s --yes")
    fleet.worker(subscribes=True)
    assert fleet.pages == ["work:1"]


def test_one_that_was_rolled_back_ends_after_a_week(fleet):
    older = fleet.worker(subscribes=False)
    fleet.worker(subscribes=True)
    fleet.sender.work(1)
    fleet.run(older, seconds=16 * DAY)
    assert fleet.sandbox.sql("SELECT * FROM {schema}.subscriptions") == []


def test_sender_with_older_code_does_not_bring_it_back(fleet):
    fleet.worker(subscribes=True)
    without = fleet.worker(subscribes=False)
    fleet.run(without, seconds=2 * TTL)
    fleet.process(subscribes=True)
    fleet.sender.work(1)
    fleet.run(without, seconds=4 * TTL)
    assert fleet.pages == []
    assert fleet.sandbox.sql("SELECT * FROM {schema}.subscriptions") == []


def test_one_of_the_first_release_ends_only_once_nobody_serves_it(fleet):
    sql = fleet.sandbox.sql
    sql("INSERT INTO {schema}.subscriptions VALUES ('operation.succeeded', 'page', 0, true)")
    without = fleet.worker(subscribes=False)
    fleet.run(without, seconds=10 * TTL)
    fleet.sender.work(1)
    fleet.run(without, seconds=TTL)
    assert sql("SELECT count(*) FROM {schema}.subscriptions") == [(1,)]
    fleet.run(without, seconds=2 * TTL)
    assert sql("SELECT count(*) FROM {schema}.subscriptions") == [(0,)]
