"""Groups, with `drain()` for a worker."""

from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import psycopg2
import pytest
import sqlalchemy
from celery import Celery, chain

from onceproof import (
    Group,
    InvalidCall,
    InvalidKey,
    KeyConflict,
    NotApplied,
    Onceproof,
    State,
    current_operation,
)
from onceproof.testing import drain, isolated


class Office:
    def __init__(self, once):
        self.once, self.reports = once, []

        @once.task(name="send", key="send:{name}")
        def send(name, trouble=None):
            if trouble and current_operation().attempt == 1:
                raise NotApplied("no", retry=False) if trouble == "refused" else TimeoutError

        @once.task(name="report")
        def report(counts, note=None):
            self.reports.append(+Counter(counts))
            return counts["failed"]

        @once.task(name="file", key="file:{month}")
        def file(counts, month):
            self.reports.append(month)

        self.send, self.report, self.file = send, report, file

    def stored(self):
        schema = self.once._runtime.database.schema
        with psycopg.connect(self.once._runtime.settings.database_url) as connection:
            return [
                connection.execute(f"SELECT * FROM {schema}.{table} ORDER BY 1, 2").fetchall()
                for table in ("operations", "outbox", "joins", "join_members", "join_changes")
            ]


@pytest.fixture(scope="module")
def module_office(module_sandbox):
    url = module_sandbox.redis_url
    with Celery("office", broker=url, backend=url) as app:
        once = Onceproof(app, database_url=module_sandbox.database_url)
        office = Office(once)
        with isolated(once):
            yield office


@pytest.fixture
def office(module_office):
    drain()
    module_office.reports.clear()
    return module_office


@pytest.fixture
def once(office):
    return office.once


def test_then_runs_once_with_the_counts_after_a_later_call_has_closed_the_group(once, office):
    assert once.groups.get("a") is None
    once.enqueue_many([office.send.s("a1"), office.send.s("a2", "refused")], group="a")
    drain()
    once.enqueue_many([office.send.s("a3")], group="a")
    group = once.groups.get("a")
    assert isinstance(group, Group)
    assert (group.key, group.total, group.ended, group.closed) == ("a", 3, 2, False)
    assert group.counts == dict.fromkeys(State, 0) | {"succeeded": 1, "failed": 1, "pending": 1}

    assert once.enqueue_many([], group="a", then=office.report.s()) == []
    once.operations.cancel("send:a3", by="on-call")
    drain()

    assert office.reports == [{"succeeded": 1, "failed": 1, "cancelled": 1}]
    assert once.groups.get("a").then_key == "then:a"
    assert once.operations.get("then:a").result == 1


def test_operations_that_exist_or_have_ended_count_in_each_of_their_groups(once, office):
    once.enqueue(office.send.s("b1"))
    drain()
    once.enqueue(office.send.s("b2"))
    for group in ("b", "b too"):
        calls = [office.send.s("b1"), office.send.s("b2")]
        found = once.enqueue_many(calls, group=group, then=office.report.s())
        assert [each.created for each in found] == [False, False]
    drain()
    assert office.reports == [{"succeeded": 2}] * 2


@pytest.mark.parametrize("key", ["empty", "x" * 255, "it's 100% {schema} :x é"])
def test_a_group_with_no_member_ends_at_once(once, office, key):
    once.enqueue_many([], group=key, then=office.report.s())
    drain()
    assert (office.reports, once.groups.get(key).key) == ([{}], key)


def test_the_same_calls_may_be_repeated_before_and_after_the_end(once, office):
    for _ in range(2):
        for _ in range(2):
            once.enqueue_many([office.send.s("c1")], group="c")
            once.enqueue_many([office.send.s("c2")], group="c", then=office.report.s("note"))
        drain()
    once.enqueue_many([], group="c", then=office.report.s(note="note"))
    assert (office.reports, once.groups.get("c").total) == ([{"succeeded": 2}], 2)


def test_an_unknown_member_has_not_ended(once, office):
    once.enqueue_many([office.send.s("d", "timeout")], group="d", then=office.report.s())
    drain()
    assert (office.reports, once.groups.get("d").ended) == ([], 0)
    once.operations.resolve(once.operations.get("send:d"), "applied", by="on-call")
    drain()
    assert office.reports == [{"succeeded": 1}]


def test_a_retry_after_the_end_moves_the_counts_and_does_not_run_then_again(once, office):
    once.enqueue_many([office.send.s("e", "refused")], group="e", then=office.report.s())
    drain()
    once.operations.retry(once.operations.get("send:e"), by="on-call")
    assert once.groups.get("e").ended == 0
    drain()
    assert +Counter(once.groups.get("e").counts) == {"succeeded": 1}
    assert office.reports == [{"failed": 1}]


def test_a_retry_before_the_end_is_waited_for(once, office):
    once.enqueue_many([office.send.s("f", "refused")], group="f")
    drain()
    once.operations.retry(once.operations.get("send:f"), by="on-call")
    once.enqueue_many([], group="f", then=office.report.s())
    drain()
    assert office.reports == [{"succeeded": 1}]


def test_then_keeps_its_own_key_its_options_and_its_followers(once, office):
    then = office.file.s("may").set(countdown=600, link=office.file.si({}, "june"))
    once.enqueue_many([office.send.s("g")], group="g", then=then)
    drain(seconds=60)
    assert (office.reports, once.groups.get("g").then_key) == ([], "file:may")
    drain()
    assert office.reports == ["may", "june"]


def test_an_immutable_then_gets_no_counts(once, office):
    once.enqueue_many([], group="h", then=office.report.si({"failed": 7}))
    drain()
    assert office.reports == [{"failed": 7}]


def test_then_may_have_an_expiry_in_either_form(once, office):
    for group, expires in [("i", 86_400), ("j", datetime.now(UTC) + timedelta(days=1))]:
        once.enqueue_many([], group=group, then=office.report.s().set(expires=expires))
    drain()
    assert office.reports == [{}, {}]


def test_then_whose_key_was_taken_meanwhile_is_logged_as_a_conflict(once, office):
    once.enqueue_many([office.send.s("k")], group="k", then=office.file.s("july"))
    once.enqueue(office.file.s({}, "july"))
    drain()
    assert (office.reports, once.groups.get("k").then_key) == (["july"], "file:july")
    assert "operation.conflict" in [event.type for event in once.events.list(key="file:july")]


def test_sender_needs_no_code_for_then(once, office, module_sandbox):
    settings = once._runtime.settings
    with Celery("sender", broker=module_sandbox.redis_url, set_as_current=False) as app:
        sender = Onceproof(app, database_url=settings.database_url, schema=settings.schema_name)
        with closing(sender._services):
            for _ in range(2):
                sender.enqueue_many([], group="l", then=app.signature("report", ["note"]))
    drain()
    assert office.reports == [{}]


SESSIONS = {
    "psycopg": psycopg.connect,
    "psycopg2": psycopg2.connect,
    "sqlalchemy": lambda url: sqlalchemy.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool
    ).connect(),
}


@pytest.mark.parametrize("kind", SESSIONS)
def test_a_group_commits_with_the_callers_transaction(once, office, module_sandbox, kind):
    with closing(SESSIONS[kind](module_sandbox.database_url)) as session:
        for ending in (session.rollback, session.commit):
            assert once.groups.get(kind) is None
            once.enqueue_many([office.send.s(kind)], session, group=kind, then=office.report.s())
            with pytest.raises(InvalidCall, match="closed"):
                once.enqueue_many([office.send.s("late")], session, group=kind)
            drain()
            assert office.reports == []
            ending()
    drain()
    assert (office.reports, once.operations.get("send:late")) == ([{"succeeded": 1}], None)


def test_a_closed_group_refuses_new_members_and_another_then(once, office):
    once.enqueue_many([office.send.s("m")], group="m", then=office.report.s(1))
    before = office.stored()
    for calls, then in [
        ([office.send.s("m"), office.send.s("new")], None),
        ([office.send.s("new")], office.report.s(1)),
        ([office.send.s("m")], office.report.s(2)),
        ([], office.file.s("august")),
    ]:
        with pytest.raises(InvalidCall, match="group 'm' is closed"):
            once.enqueue_many(calls, group="m", then=then)
    assert office.stored() == before


@pytest.mark.parametrize(
    ("key", "name"),
    [("", "''"), (" ", "' '"), ("a\0", r"'a\\x00'"), ("y" * 256, "'yyy"), (7, "This int")],
)
def test_a_malformed_key_is_refused_by_name(once, office, key, name):
    before = office.stored()
    with pytest.raises(InvalidKey, match=f"{name}.* cannot name a group"):
        once.enqueue_many([office.send.s("never")], group=key)
    with pytest.raises(InvalidKey, match="cannot name a group"):
        once.groups.get(key)
    assert office.stored() == before


def test_a_then_that_cannot_be_an_operation_is_refused_and_changes_nothing(once, office):
    @once.app.task(name="plain", shared=False)
    def plain(counts): ...

    @once.task(name="by_counts", key="n:{counts[failed]}")
    def by_counts(counts): ...

    @once.task(name="no_room")
    def no_room(): ...

    once.enqueue(office.file.s({}, "taken"))
    before = office.stored()
    for then, kind, why in [
        (office.report, InvalidCall, "the task itself"),
        (False, InvalidCall, "a bool"),
        (plain.s(), InvalidCall, "no guard"),
        (chain(office.report.s(), office.report.s()), InvalidCall, "not a chain"),
        (no_room.s(), InvalidCall, "no_room"),
        (office.report.s(object()), InvalidCall, "object"),
        (office.report.s().set(countdown="soon"), InvalidCall, "countdown"),
        (by_counts.s(), InvalidCall, "made from the counts"),
        (office.file.s("taken"), KeyConflict, "'file:taken', which exists"),
    ]:
        with pytest.raises(kind, match=f"group 'n'.*{why}"):
            once.enqueue_many([office.send.s("never")], group="n", then=then)
    with pytest.raises(InvalidCall, match="group="):
        once.enqueue_many([office.send.s("never")], then=office.report.s())
    assert office.stored() == before
